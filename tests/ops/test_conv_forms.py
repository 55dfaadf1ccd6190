"""Convs that take over the moves round them."""

import math

import numpy as np
import pytest

from models import attribute, integers, left, ops, optimized, parse, signed


def spelled(dims):
    return ",".join(map(str, dims))


def space_to_batch(blocks, window="", groups=1, batch=2, batch_first=False):
    """As TensorFlow spells a dilated Conv, but channels first."""
    lengths, count = [5, 7, 4][: len(blocks)], len(blocks)
    parted = [dim for pair in zip(lengths, blocks) for dim in pair]
    inner, outer = range(3, 2 * count + 2, 2), range(2, 2 * count + 2, 2)
    perm = [0, *inner, 1, *outer] if batch_first else [*inner, 0, 1, *outer]
    image = spelled(length * block for length, block in zip(lengths, blocks))
    kernel = [3, 2, 2][:count]
    keeps_size = "pad" in window
    results = [n if keeps_size else n - k + 1 for n, k in zip(lengths, kernel)]
    results = [(n + 1) // 2 for n in results] if "strides" in window else results
    shape = [-1, 12, *(dim for pair in zip(results, blocks) for dim in pair)]
    return parse(
        f"""(float[{batch},6,{image}] x) => (float[{spelled("?" * (count + 2))}] y) {{
            a = Reshape (x, parted)
            b = Transpose <perm = {perm}> (a)
            c = Reshape (b, batched)
            d = Conv <group = {groups} {window}> (c, w, bias)
            e = Relu (d)
            f = Reshape (e, unbatched)
            g = Transpose <perm = {np.argsort(perm).tolist()}> (f)
            y = Reshape (g, joined)
        }}""",
        w=signed(12, 6 // groups, *kernel),
        bias=signed(12),
        parted=integers(-1, 6, *parted),
        batched=integers(-1, 6, *lengths),
        unbatched=integers(*(shape[axis] for axis in perm)),
        joined=integers(-1, 12, *(n * block for n, block in zip(results, blocks))),
    )


@pytest.mark.parametrize(
    ("blocks", "keywords"),
    [
        ([3], {}),
        ([3], {"groups": 6, "batch": "n"}),
        ([3], {"window": ", pads = [2, 0]", "batch": 1}),
        ([2, 3], {"groups": 2, "batch_first": True, "batch": "n"}),
        ([2, 3], {"window": ', auto_pad = "SAME_LOWER"'}),
        ([1, 3], {"window": ", dilations = [1, 2], pads = [1, 0, 1, 2]"}),
        ([2, 3, 2], {}),
    ],
)
def test_a_space_to_batch_becomes_a_dilation(blocks, keywords):
    model = space_to_batch(blocks, **keywords)
    result = optimized(model, rewrite_ops=True)
    assert ops(result.model) == {"Conv": 1, "Relu": 1}
    assert left(model, rewrite_ops=True, skip_rewrite="batch-into-dilation") == 2


def test_a_strided_conv_takes_no_dilation():
    model = space_to_batch([3], window=", strides = [2]")
    assert attribute(optimized(model, rewrite_ops=True).model, "Conv", "dilations") is None


def pixel_shuffle(blocks, window="", groups=1, bias="", filters_last=False, length=5):
    count, area = len(blocks), math.prod(blocks)
    order = [*range(2, count + 2), 1] if filters_last else list(range(1, count + 2))
    sizes = [4, *blocks]
    places = [1 + order.index(axis) for axis in range(1, count + 2)]
    perm = [0, places[0], *(a for i in range(count) for a in (count + 2 + i, places[i + 1]))]
    rest = [7, 6][: count - 1]
    return parse(
        f"""(float[n,6,{spelled([length, *rest])}] x) => (float[{spelled("?" * (count + 2))}] y) {{
            a = Conv <group = {groups} {window}> (x, w {bias})
            b = Tanh (a)
            lengths = Shape <start = 2> (a)
            batch = Shape <end = 1> (a)
            parted = Concat <axis = 0> (batch, filters, lengths)
            c = Reshape (b, parted)
            d = Transpose <perm = {perm}> (c)
            grown = Mul (lengths, blocks)
            joined = Concat <axis = 0> (batch, four, grown)
            y = Reshape (d, joined)
        }}""",
        w=signed(4 * area, 6 // groups, *[3, 2, 2][:count]),
        bias=signed(4 * area),
        filters=integers(*(sizes[axis - 1] for axis in order)),
        blocks=integers(*blocks),
        four=integers(4),
    )


@pytest.mark.parametrize(
    ("blocks", "keywords"),
    [
        ([3], {"window": ", pads = [1, 1]"}),
        ([3], {"window": ", pads = [2, 0]", "bias": ", bias", "length": "t"}),
        ([3], {"filters_last": True, "bias": ", bias"}),
        ([3], {"groups": 2, "window": ', auto_pad = "SAME_UPPER"'}),
        ([2, 3], {"bias": ", bias", "window": ", pads = [0, 1, 2, 0]"}),
        ([1, 3], {"window": ", dilations = [2, 1]", "groups": 2}),
        ([2, 3, 2], {}),
    ],
)
def test_a_conv_and_a_pixel_shuffle_become_a_conv_transpose(blocks, keywords):
    model = pixel_shuffle(blocks, **keywords)
    after = ops(optimized(model, rewrite_ops=True).model)
    assert (after["ConvTranspose"], after["Conv"], after["Transpose"]) == (1, 0, 0)
    assert left(model, rewrite_ops=True, skip_rewrite="conv-transpose") == 1


@pytest.mark.parametrize(
    "keywords",
    [
        {"window": ", strides = [2]"},
        {"window": ", dilations = [2]", "length": 9},
        {"window": ", pads = [3, 0]"},
        {"groups": 2, "filters_last": True},
    ],
)
def test_other_convs_keep_their_pixel_shuffle(keywords):
    assert left(pixel_shuffle([3], **keywords), rewrite_ops=True) == 1


def test_a_channels_last_result_is_no_pixel_shuffle():
    text = "(float[n,3,4,5] x) => (float[n,2,3,6] y) { a = Conv (x, w) y = TO_LAST (a) }"
    assert ops(optimized(parse(text, w=(6, 3, 3, 3)), rewrite_ops=True).model)["Conv"] == 1


def test_a_square_shuffle_keeps_its_conv():
    after = ops(optimized(pixel_shuffle([2, 2]), rewrite_ops=True).model)
    assert (after["Conv"], after["DepthToSpace"], after["Transpose"]) == (1, 1, 0)


@pytest.mark.parametrize("anchors", [7, "t"])
@pytest.mark.parametrize("image", [[-1], [1, -1], [2, -1], [-1, 1], [1, 2, -1]])
def test_the_sides_of_a_box_join_the_batch(image, anchors):
    model = parse(
        f"""(float[n,2,3,{anchors}] x) => (float[n,2,?] y) {{
            a = Transpose <perm = [0, 2, 1, 3]> (x)
            b = Reshape (a, merged)
            c = Softmax <axis = 1> (b)
            d = Conv (c, w)
            y = Reshape (d, sides)
        }}""",
        merged=integers(0, 3, *image),
        sides=integers(0, 2, -1),
        w=signed(1, 3, *[1] * len(image)),
    )
    assert left(model) == 0

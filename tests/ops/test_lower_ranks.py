"""Layers past a rank limit that have a form within it."""

import pytest

from models import integers, optimized, parse, signed, tensors


def highest_rank(model, **keywords):
    return max(each.ndim for each in tensors(optimized(model, **keywords).model).values())


def volume(layers, batch="n", **weights):
    """Layers from `a` to `b` on a volume of 4 x 6 x 8, in a model whose interface is flat."""
    text = f"""(float[{batch},1152] x) => (float[?,?] y) {{
        a = Reshape (x, volume)
        {layers}
        c = Relu (b)
        y = Flatten (c)
    }}"""
    return parse(text, volume=integers(-1, 6, 4, 6, 8), **weights)


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((4, 6, 8), "group = 1"),  # the whole input
        ((4, 6, 8), "group = 3, strides = [4, 6, 8]"),
        ((2, 3, 2), "strides = [2, 3, 2]"),  # tubelets
        ((4, 3, 3), "pads = [0, 1, 1, 0, 1, 2]"),
        ((3, 1, 1), "pads = [2, 0, 0, 0, 0, 0]"),  # time only
        ((2, 1, 1), "group = 6, dilations = [2, 1, 1], strides = [2, 1, 1]"),
        ((3, 1, 1), 'group = 2, auto_pad = "SAME_UPPER"'),
        ((1, 3, 2), "strides = [1, 2, 1], pads = [0, 1, 0, 0, 1, 1]"),  # each frame
        ((3, 1, 2), "kernel_shape = [3, 1, 2]"),
        ((1, 1, 1), "group = 1"),
    ],
)
def test_a_conv_loses_an_axis_that_its_windows_tile(kernel, attributes, batch):
    groups = int(attributes[8]) if attributes.startswith("group") else 1
    layers = f"b = Conv <{attributes}> (a, w, bias)"
    model = volume(layers, batch, w=signed(6, 6 // groups, *kernel), bias=signed(6))
    assert highest_rank(model, max_rank=4) == 4


def test_a_conv_over_its_whole_input_loses_two_axes():
    assert highest_rank(volume("b = Conv (a, w)", w=signed(5, 6, 4, 6, 8)), max_rank=3) == 3


@pytest.mark.parametrize(
    "layers",
    [
        "b = MaxPool <kernel_shape = [1, 3, 3], strides = [1, 2, 2]> (a)",
        "b = AveragePool <kernel_shape = [2, 1, 1], pads = [1, 0, 0, 0, 0, 0]> (a)",
        "b = GlobalAveragePool (a)",
        "b = InstanceNormalization (a, v, v)",
        """frames = Conv <pads = [0, 1, 1, 0, 1, 1]> (a, flat)
        normal = BatchNormalization (frames, v, v, v, v)
        times = Conv <pads = [1, 0, 0, 1, 0, 0]> (normal, thin)
        b = Add (times, a)""",
    ],
)
def test_the_layers_of_a_video_model_run_at_rank_4(layers):
    model = volume(layers, v=(6,), flat=signed(6, 6, 1, 3, 3), thin=signed(6, 6, 3, 1, 1))
    assert highest_rank(model, max_rank=4) <= 4


@pytest.mark.parametrize(
    "layers", ["b = Conv (a, w)", "b = MaxPool <kernel_shape = [2, 2, 2], strides = [2, 2, 2]> (a)"]
)
def test_a_window_that_needs_three_axes_keeps_them(layers):
    assert highest_rank(volume(layers, w=signed(5, 6, 3, 3, 3)), max_rank=4) == 5


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("limit", [4, 5])
def test_a_broadcast_along_every_other_axis_is_lowered(limit, batch):
    """As in deformable attention: queries, heads, levels, points and coordinates."""
    model = parse(
        f"""(float[{batch},5,168] x, float[{batch},5,14] points) => (float[?,5,168] y) {{
            a = Reshape (x, parted)
            b = Reshape (points, spread)
            c = Add (b, a)
            y = Reshape (c, joined)
        }}""",
        parted=integers(-1, 5, 3, 7, 4, 2),
        spread=integers(-1, 5, 1, 7, 1, 2),
        joined=integers(-1, 5, 168),
    )
    assert highest_rank(model, max_rank=limit, distinct_dims=False) <= limit


def test_a_broadcast_that_fits_once_merged_gets_no_transpose():
    model = parse(
        """(float[1,5,168] x, float[1,5,7,2] points) => (float[1,5,168] y) {
            a = Reshape (x, parted)
            b = Unsqueeze (points, axes)
            c = Add (b, a)
            y = Reshape (c, joined)
        }""",
        parted=integers(1, 5, 3, 7, 4, 2),
        axes=integers(2, 4),
        joined=integers(1, 5, 168),
    )
    assert optimized(model, max_rank=5).report.after.transposes == 0
    assert highest_rank(model, max_rank=5) == 5


@pytest.mark.parametrize("keywords", [{"target": "webgpu"}, {"rewrite_ops": True, "max_rank": 4}])
@pytest.mark.parametrize("batch", [1, 2, "n"])
def test_a_group_norm_reduces_channels_last_data_at_rank_4(batch, keywords):
    model = parse(
        f"""(float[{batch},32,24,12] x) => (float[?,32,24,12] y) {{
            a = TO_FIRST (x)
            b = Reshape (a, groups)
            c = InstanceNormalization (b, scale, bias)
            shape = Shape (a)
            d = Reshape (c, shape)
            e = Mul (d, gain)
            y = TO_LAST (e)
        }}""",
        groups=integers(0, 3, -1),
        scale=(3,),
        bias=(3,),
        gain=(12, 1, 1),
    )
    assert optimized(model, **keywords).report.after.transposes == 0
    assert highest_rank(model, **keywords) == 4

"""Differences that a careless comparison would miss, and models that are hard to feed."""

import sys

import numpy as np
import pytest

from layoutopt import RunError, check, optimize
from models import integers, parse


@pytest.mark.parametrize(
    "large",
    [
        "gate = Greater(x, zero) y = Where(gate, masked, scores)",
        "boxes = Mul(x, pixels) y = Concat <axis = 1> (boxes, scores)",
    ],
    ids=["masked logits", "boxes beside scores"],
)
def test_large_values_do_not_set_the_tolerance_for_small_ones(large):
    def scored(gain):
        return parse(
            f"(float[2,4,30] x) => (float[2,?,30] y) {{ scores = Mul(x, gain) {large} }}",
            gain=np.float32(gain),
            zero=np.float32(0.3),
            masked=np.float32(-1e9),
            pixels=np.float32(640),
        )

    assert check(scored(0.1), scored(0.1 + 1e-8)).status == "equal"
    assert check(scored(0.1), scored(0.11)).status == "differs"


@pytest.mark.parametrize("sizes", [(6,), (1, 5), (2, 3, 1)])
def test_sequences_are_compared_item_by_item(sizes):
    def cut(*lengths):
        text = "(float[6,5] x) => (seq(float[?,5]) y) { y = SplitToSequence(x, lengths) }"
        return parse(text, lengths=integers(*lengths))

    assert check(cut(2, 4), cut(2, 4))
    assert check(cut(2, 4), cut(*sizes)).status == "differs"


def test_an_input_with_a_default_is_overridden_too():
    def scaled(inputs, factor):
        text = f"(float[2,3] x {inputs}) => (float[2,3] y) {{ y = Mul(x, {factor}) }}"
        return parse(text, gain=np.float32([1, 2, 3]), copy=np.float32([1, 2, 3]))

    model = scaled(", float[3] gain", "gain")
    assert check(model, model)
    assert check(model, scaled(", float[3] gain", "copy")).status == "differs"
    assert "'gain' can no longer be overridden" in check(model, scaled("", "gain")).warnings[0]


def test_check_tries_to_break_a_reliance_on_a_shared_name():
    def sized(by, then="y = Identity(wide)"):
        return parse(
            f"""(float[t,3] x, float[t,3] z) => (float[?,3] y)
            {{ s = Shape({by}) mean = ReduceMean(x) wide = Expand(mean, s) {then} }}"""
        )

    result = check(sized("z"), sized("x"))
    assert result.status == "differs"
    assert "disagree in the dims named 't'" in result.warnings[0]
    with pytest.raises(RunError, match=r"disagree in the dims named 't'.*--no-distinct-dims"):
        check(sized("z"), sized("z", "y = Reshape(wide, s) idle = Concat <axis = 1> (x, z)"))
    assert check(sized("z"), sized("x"), dim={"t": 5})
    assert check(sized("z"), sized("x"), distinct_dims=False)


@pytest.mark.skipif(sys.platform == "win32", reason="a crash would open a dialog")
def test_a_crash_of_the_runtime_is_survived_and_other_sizes_are_tried():
    """Some versions of onnxruntime die of a Scan over no frames, and the others refuse it."""
    model = parse(
        """(float[2,t,3] x) => (float[2,3] y, float[2,?,3] z) {
        frames = Slice(x, late, end, one) start = ReduceMax <keepdims = 0> (x, one)
        y, z = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            body = step (float[2,3] old, float[2,3] frame) => (float[2,3] new, float[2,3] out)
            { new = Max(old, frame) out = Sub(old, frame) }> (start, frames) }""",
        late=integers(10),
        end=integers(999),
        one=integers(1),
    )
    with pytest.raises(RunError, match="first model"):
        check(model, model, dim={"t": 4})
    result = check(model, model)
    assert result
    assert [shapes["x"][1] for shapes in result.input_shapes] == [32, 14]


def decoder():
    return parse(
        """(int64[n,new] ids, float[n,all] attention_mask, float[n,2,past,3] cache)
        => (float[n,2,new,all] scores, float[n,2,all,3] present) {
        e = Gather(table, ids) r = Reshape(e, heads) q = Transpose <perm = [0, 2, 1, 3]> (r)
        present = Concat <axis = 2> (cache, q) k = Transpose <perm = [0, 1, 3, 2]> (present)
        raw = MatMul(q, k) mask = Unsqueeze(attention_mask, middle) scores = Mul(raw, mask) }""",
        table=(11, 6),
        heads=integers(0, 0, 2, 3),
        middle=integers(1, 2),
    )


@pytest.mark.parametrize(
    "keywords", [{}, {"dim": {"new": 1}}, {"input_shape": {"cach*": (None, None, 0, None)}}]
)
def test_a_decoder_gets_a_mask_as_long_as_its_past_and_new_tokens(keywords):
    result = check(decoder(), optimize(decoder()).model, **keywords)
    assert result
    first, second = result.input_shapes[:2]
    for shapes in (first, second):
        assert shapes["attention_mask"][1] == shapes["ids"][1] + shapes["cache"][2]

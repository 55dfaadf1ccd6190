import numpy as np
import pytest

import layoutopt
from layoutopt.rules.traits import REWRITES
from models import left, needs_attention, ops, optimized, parse

INT = np.int64


def around(body, first="TO_LAST", last="TO_FIRST", shape="n,3,4,5", **keywords):
    text = f"(float[{shape}] x) => (float[?,?,?,?] y) {{ a = {first} (x) {body} y = {last} (b) }}"
    return parse(text, **keywords)


def channels_last(body, **keywords):
    return around(body, "TO_FIRST", "TO_LAST", "n,4,5,3", **keywords)


MODELS = {
    "matmul-to-conv": around("b = MatMul(a, k)", k=(3, 7)),
    "conv-to-matmul": channels_last("b = Conv(a, k, c)", k=(7, 3, 1, 1), c=(7,)),
    "swap-matmul": parse(
        """(float[n,4,3] p, float[n,5,4] q) => (float[n,5,3] y) {
        a = Transpose <perm = [0, 2, 1]> (p) b = Transpose <perm = [0, 2, 1]> (q)
        c = MatMul(a, b) y = Transpose <perm = [0, 2, 1]> (c) }"""
    ),
    "fold-heads": parse(
        """(float[n,t,6] x) => (float[n,3,t,4] y) {
        p = MatMul(x, k) q = Add(p, c) r = Reshape(q, s)
        y = Transpose <perm = [0, 2, 1, 3]> (r) }""",
        k=(6, 12),
        c=(12,),
        s=INT([0, 0, 3, 4]),
    ),
    "layer-norm": around("b = LayerNormalization(a, k, c)", k=(3,), c=(3,)),
    "batch-norm": channels_last(
        "b = BatchNormalization(a, k, c, m, v)", k=(3,), c=(3,), m=(3,), v=(3,)
    ),
    "instance-norm": channels_last("b = InstanceNormalization(a, k, c)", k=(3,), c=(3,)),
    "global-pool": channels_last("b = GlobalMaxPool(a)"),
    "softmax": around("b = Softmax <axis = 3> (a)", opset=11),
    "depth-to-space": parse(
        """(float[n,12,4,5] x) => (float[n,3,8,10] y) {
        a = Reshape(x, s) b = Transpose <perm = [0, 1, 4, 2, 5, 3]> (a) y = Reshape(b, r) }""",
        s=INT([0, 3, 2, 2, 4, 5]),
        r=INT([0, 3, 8, 10]),
    ),
    "first-conv": parse(
        """(float[n,h,w,3] x) => (float[n,7,?,?] y) {
        a = TO_FIRST (x) y = Conv <strides = [1, 2], pads = [1, 0, 0, 1]> (a, k) }""",
        k=(7, 3, 2, 3),
    ),
    "blocks-into-conv": parse(
        """(float[n,5,8,21] x) => (float[n,6,4,7] y) {
        a = Reshape(x, s) b = Transpose <perm = [0, 1, 3, 5, 2, 4]> (a) c = Reshape(b, r)
        y = Conv <pads = [1, 1, 1, 1]> (c, k) }""",
        s=INT([0, 5, 4, 2, 7, 3]),
        r=INT([0, 30, 4, 7]),
        k=(6, 30, 3, 3),
    ),
    "batch-into-dilation": parse(
        """(float[1,5,12] x) => (float[1,6,9] y) {
        a = Reshape(x, s) b = Transpose <perm = [2, 0, 1]> (a) c = Conv(b, k)
        d = Transpose <perm = [1, 2, 0]> (c) y = Reshape(d, r) }""",
        s=INT([5, 4, 3]),
        r=INT([1, 6, 9]),
        k=(6, 5, 2),
    ),
    "conv-transpose": parse(
        """(float[n,5,8] x) => (float[n,4,21] y) {
        a = Conv(x, k) b = Reshape(a, s) c = Transpose <perm = [0, 1, 3, 2]> (b)
        y = Reshape(c, r) }""",
        s=INT([0, 4, 3, 7]),
        r=INT([0, 4, 21]),
        k=(12, 5, 2),
    ),
    "attention": parse(
        """(float[2,5,3,4] p, float[2,7,3,4] q, float[2,7,3,6] r) => (float[2,5,3,6] y) {
        a = Transpose <perm = [0, 2, 1, 3]> (p) b = TO_LAST (q)
        c = Transpose <perm = [0, 2, 1, 3]> (r) s = MatMul(a, b) w = Softmax(s) m = MatMul(w, c)
        y = Transpose <perm = [0, 2, 1, 3]> (m) }""",
        opset=23,
        ir_version=11,
    ),
}


# These two remove nothing by themselves, and are tested with their patterns.
KINDS = [kind for kind in REWRITES if kind not in ("compress", "split-projection")]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[needs_attention] * (kind == "attention")) for kind in KINDS]
)
def test_each_kind_removes_what_the_default_cannot_and_can_be_switched_off(kind):
    model, others = MODELS[kind], set(REWRITES) - {kind}
    report = optimized(model, rewrite_ops=True, skip_rewrite=others).report
    assert report.after.transposes == 0
    assert {each.kind for each in report.rewritten} == {kind}
    default = optimized(model).report
    assert default.after.transposes > 0
    assert not default.rewritten
    skipped = optimized(model, rewrite_ops=True, skip_rewrite=kind).report
    assert kind not in {each.kind for each in skipped.rewritten}


def test_a_rewrite_that_removes_no_transpose_is_not_made():
    """Moved past the pool, the Transpose would be smaller, but it would still be there."""
    text = """(float[n,3,4,5] x) => (float[n,4,5,2] y) { a = TO_LAST (x) y = MatMul(a, k) }"""
    model = parse(text, k=(3, 2))
    assert optimized(model, rewrite_ops=True).model == model


def test_a_depth_to_space_dissolves_into_the_transposes_beside_it():
    text = """(float[n,4,5,12] x) => (float[n,8,10,3] y)
        { a = TO_FIRST (x) b = DepthToSpace <blocksize = 2> (a) y = TO_LAST (b) }"""
    result = optimized(parse(text), rewrite_ops=True)
    assert result.report.after.transposes == 1
    assert "DepthToSpace" not in ops(result.model)
    assert [each.op for each in result.report.rewritten] == ["DepthToSpace"]


def test_a_half_precision_norm_does_not_overflow():
    text = """(float16[n,3,4,5] x) => (float16[n,3,4,5] y)
        { big = Mul(x, gain) a = TO_LAST (big) b = LayerNormalization(a, k) y = TO_FIRST (b) }"""
    model = parse(text, gain=np.float16(2000), k=np.float16([1, 2, 3]))
    assert left(model, rewrite_ops=True, tolerance=1e-2) == 0


def test_a_quantized_layer_stays_one_node():
    body = """q = QuantizeLinear(a, s) d = DequantizeLinear(q, s) e = LayerNormalization(d, k)
        r = QuantizeLinear(e, s) b = DequantizeLinear(r, s)"""
    result = optimized(around(body, s=np.float32(0.05), k=(3,)), rewrite_ops=True)
    assert ops(result.model)["LayerNormalization"] == 1


def test_max_rank_forbids_a_higher_rank():
    text = """(float[n,5,7,6] x) => (float[n,35,6] y) {
        a = Transpose <perm = [0, 2, 1, 3]> (x) b = Reshape(a, s)
        c = Transpose <perm = [0, 1, 3, 2]> (b) y = Reshape(c, r) }"""
    model = parse(text, s=INT([0, 35, 2, 3]), r=INT([0, 35, 6]))
    assert left(model, target="fewest") == 1
    assert left(model, target="fewest", max_rank=4) == 2


def test_an_unknown_kind_is_refused_with_the_real_ones():
    with pytest.raises(layoutopt.OptionError, match=r"'heads'.*fold-heads"):
        layoutopt.optimize(MODELS["fold-heads"], rewrite_ops=True, skip_rewrite=["heads"])

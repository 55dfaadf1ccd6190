"""Small models on which a pattern or a rewrite could easily give a wrong or a worse result."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper

import layoutopt
from fuzz.case import Case
from fuzz.runtime import newest_opset
from layoutopt.target.loader import load_target
from models import integers, needs_attention, ops, optimized, parse, run, signed

HEADS = "Transpose <perm = [0, 2, 1, 3]>"


def attention(inputs, core, rank=4, opset=23, **weights):
    """`core` leads from the queries q, and from the keys k and values v, to the result o."""
    tokens = "float[n,t,3,4] x, float[n,s,3,4] keys, float[n,s,3,4] values"
    back = HEADS if rank == 4 else "Identity"
    return parse(
        f"""({tokens} {inputs}) => (float[{",".join("?" * rank)}] y)
        {{ q = {HEADS} (x) k = {HEADS} (keys) v = {HEADS} (values) {core} y = {back} (o) }}""",
        opset=opset,
        ir_version=11,
        **weights,
    )


SCORES = "kt = Transpose <perm = [0, 1, 3, 2]> (k) raw = MatMul(q, kt)"
MASKED = f"{SCORES} scores = Add(raw, mask) p = Softmax(scores) o = MatMul(p, v)"


def pinned(model, **sizes):
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return model


@needs_attention
@pytest.mark.parametrize("fixed", [{"n": 1, "b": 2}, {"n": 1}, {"n": 2, "b": 2, "t": 1}])
def test_a_mask_may_be_larger_than_the_scores(fixed):
    sizes = {"n": 1, "b": 2, "t": 1, "u": 5, "s": 7} | fixed
    model = pinned(attention(", float[b,1,u,s] mask", MASKED), **fixed)
    optimized(model, [sizes], rewrite_ops=True)


@needs_attention
def test_the_fill_of_a_masked_row_may_add_an_axis():
    core = (
        f"{SCORES} p = Softmax(raw) nan = IsNaN(p) safe = Where(nan, zero, p) o = MatMul(safe, v)"
    )
    model = pinned(attention("", core, rank=5, zero=np.zeros((1,) * 5, "f")), n=2)
    after = optimized(model, [{"t": 5, "s": 7}], rewrite_ops=True).model
    assert "Attention" not in ops(after)


@needs_attention
def test_past_keys_and_values_may_differ_in_length():
    core = f"""w = {HEADS} (others) all_k = Concat <axis = 2> (past_k, k)
        all_v = Concat <axis = 2> (past_v, w) o = Attention(q, all_k, all_v)"""
    inputs = ", float[n,3,6,4] past_k, float[n,3,8,4] past_v, float[n,5,3,4] others"
    model = pinned(attention(inputs, core), n=2, s=7)
    assert ops(optimized(model, [{"t": 9}]).model)["Concat"] == 2


@pytest.mark.skipif(newest_opset() < 25, reason="this onnxruntime has no windows in Attention")
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_window_is_not_moved_to_the_end_of_a_cache(side):
    core = f"""all_k = Concat <axis = 2> (past_k, k) all_v = Concat <axis = 2> (past_v, v)
        o = Attention <{side}_window_size = 1> (q, all_k, all_v)"""
    model = attention(", float[n,3,6,4] past_k, float[n,3,6,4] past_v", core, opset=25)
    assert ops(optimized(pinned(model, n=2, s=7), [{"t": 5}]).model)["Concat"] == 2


def test_a_norm_is_not_fused_only_to_be_decomposed_again():
    model = parse(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y) {
            mean = ReduceMean(x, one) centred = Sub(x, mean) square = Mul(centred, centred)
            variance = ReduceMean(square, one) padded = Add(variance, epsilon) root = Sqrt(padded)
            y = Div(centred, root) }""",
        one=np.array([1]),
        epsilon=np.float32(0.5),
    )
    assert optimized(model, target="webgpu", rewrite_ops=True).model == model


def test_a_loop_without_a_trip_keeps_the_declared_shape_of_its_result():
    """The body's result has sizes that inference cannot tell, but that are declared."""
    model = parse(
        """(float[2,3,4] x, int64[3] sizes, int64 trips) => (float[?,?,?,?] y) {
            stacked = Loop(trips, go) <body = body (int64 i, bool on)
                => (bool on, float[2,3,4] turned) {
                    shaped = Reshape(x, sizes) turned = Transpose <perm = [1, 2, 0]> (shaped) }>
            y = Transpose <perm = [0, 3, 1, 2]> (stacked) }""",
        go=np.array(True),
    )
    result = layoutopt.optimize(model)
    feeds = {"x": signed(2, 3, 4), "sizes": integers(4, 2, 3), "trips": np.array(0)}
    assert result.report.after.transposes < 2
    assert run(result.model, feeds)[0].shape == run(model, feeds)[0].shape == (0, 4, 2, 3)


def test_a_fixture_holds_four_bit_weights():
    nibbles = np.array([[1, -2, 3]], helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
    text = "() => (float[1,3] y) { y = DequantizeLinear(w, scale) }"
    case = Case(parse(text, opset=21, ir_version=10, w=nibbles, scale=np.float32(2)))
    assert run(Case.from_text(case.to_text("")).model, {})[0].tolist() == [[2, -4, 6]]


@needs_attention
def test_a_cache_that_is_measured_first_still_goes_into_the_op():
    core = """all_k = Concat <axis = 2> (past_k, k) all_v = Concat <axis = 2> (past_v, v)
        sizes = Shape <start = 2, end = 3> (all_k) row = ConstantOfShape(sizes)
        mask = Add(row, column) o = Attention(q, all_k, all_v, mask)"""
    model = attention(", float[n,3,p,4] past_k, float[n,3,p,4] past_v", core, column=(5, 1))
    after = optimized(pinned(model, n=2, t=5, s=7), [{"p": 6}, {"p": 0}]).model
    assert ops(after)["Transpose"] == 0


def test_a_kernel_op_that_is_lowered_in_rank_leaves_no_transposes_behind():
    model = parse(
        """(float[4,8,3] x) => (float[1,1,2] y) {
            p = Softmax <axis = 2> (x) turned = Transpose <perm = [2, 0, 1]> (p)
            cut = CenterCropPad(turned, sizes) a = Transpose <perm = [0, 2, 1]> (cut)
            y = Transpose <perm = [0, 2, 1]> (a) }""",
        sizes=integers(1, 1, 2),
    )
    target = replace(load_target("qnn"), kernel_ops=("Softmax",))
    report = optimized(model, target=target, max_rank=2).report
    assert report.after.transposes == report.target.after.transposes == 1

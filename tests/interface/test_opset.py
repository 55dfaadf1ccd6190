import numpy as np
import onnx
import pytest

from layoutopt import OptionError, optimize
from models import integers, left, ops, optimized, parse

SOFTMAX = """(float[n,3,4,5] x) => (float[n,3,4,5] y)
    { a = TO_LAST (x) b = Mul(a, k) c = Softmax <axis = 3> (b) y = TO_FIRST (c) }"""


def test_a_newer_opset_brings_newer_forms():
    model = parse(SOFTMAX, opset=11, ir_version=6, k=(3,))
    after = optimized(model, opset=18).model
    assert (left(model), left(model, opset=18)) == (2, 0)
    assert (after.opset_import[0].version, after.ir_version) == (18, 8)
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)


def test_weights_that_an_old_format_lists_as_inputs_stay_constants():
    model = parse(SOFTMAX.replace(" x)", " x, float[3] k)", 1), opset=8, ir_version=3, k=(3,))
    assert [info.name for info in optimized(model, opset=13).model.graph.input] == ["x"]


@pytest.mark.parametrize("external", [False, True])
def test_the_weights_of_a_file_come_through(tmp_path, external):
    text = "(float[n,300] x) => (float[n,70] y) { t = Transpose(k) y = MatMul(x, t) }"
    model, path = parse(text, opset=11, k=(70, 300)), tmp_path / "model.onnx"
    expected = optimized(model, opset=18).model
    onnx.save(model, path, save_as_external_data=external)
    optimize(path, opset=18).save(tmp_path / "raised.onnx")
    (want,), (got,) = (m.graph.initializer for m in (expected, onnx.load(tmp_path / "raised.onnx")))
    assert got.raw_data == want.raw_data


def test_raising_the_opset_is_a_change_even_if_no_transpose_goes():
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Relu(x) }", opset=13)
    assert [optimize(model, opset=opset).report.changed for opset in (13, 14)] == [False, True]


@pytest.mark.parametrize("opset", [17, 999, "19", True])
def test_an_opset_out_of_reach_is_refused(opset):
    with pytest.raises(OptionError, match="between the model's, 18, and"):
        optimize(parse(SOFTMAX, k=(3,)), opset=opset)


@pytest.mark.parametrize(("axis", "flattens"), [(2, 0), (1, 1)])
def test_a_softmax_over_the_last_axis_stays_whole_though_onnx_misses_its_rank(axis, flattens):
    model = parse(
        f"""(float[n,12] x) => (float[n,3,4] y) {{ s = Shape(x) b = Gather(s, first)
        all = Concat <axis = 0> (b, rest) r = Reshape(x, all) y = Softmax <axis = {axis}> (r) }}""",
        opset=11,
        first=integers(0),
        rest=integers(3, 4),
    )
    assert ops(optimized(model, opset=18).model)["Flatten"] == flattens


@pytest.mark.parametrize(("scale", "converts"), [(0.6, False), (0.5, True), (1.5, True)])
def test_a_resize_that_would_round_the_other_way_is_refused(scale, converts):
    text = "(float[2,3,4,10] x) => (float[2,3,4,?] y) { y = Resize(x, scales) }"
    model = parse(text, opset=10, scales=np.float32([1, 1, 1, scale]))
    if converts:
        assert optimized(model, opset=13).model.opset_import[0].version == 13
    else:
        with pytest.raises(OptionError, match="other pixels"):
            optimize(model, opset=13)


def test_an_opset_at_which_onnxruntime_lacks_an_op_is_refused():
    model = parse("(float[2,3,4,5] x) => (float[2,3,1,1] y) { y = GlobalLpPool(x) }", opset=13)
    assert optimized(model, opset=18).report.changed
    with pytest.raises(OptionError, match="GlobalLpPool"):
        optimize(model, opset=22)


def test_a_flattened_softmax_still_takes_an_empty_tensor():
    model = parse("(float[3,n] x) => (float[3,n] y) { y = Softmax <axis = 0> (x) }", opset=12)
    assert ops(optimized(model, ({"n": 2}, {"n": 0}), opset=18).model)["Flatten"] == 1


def test_an_input_that_is_an_output_too_keeps_its_declaration():
    model = parse("(float[n,3] x) => (float[?,?] x, float[n,3] y) { y = Relu(x) }", opset=17)
    raised = optimize(model, opset=18).model.graph
    assert (raised.input, raised.output) == (model.graph.input, model.graph.output)

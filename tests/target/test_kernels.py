"""For channels-last kernels, Transposes are written where the consumer cancels them."""

import numpy as np
import pytest

import layoutopt
from layoutopt.target.loader import builtin_names
from models import SIZES, ops, optimized, parse
from target.npu import grouped_block, npu


def test_the_files_count_rises_and_the_executed_one_falls(tmp_path):
    result = optimized(grouped_block(), target=npu(tmp_path))
    report = result.report
    assert (report.before.transposes, report.after.transposes) == (0, 2)
    assert (report.target.before.transposes, report.target.after.transposes) == (4, 2)
    assert (report.target.after.cancelled, report.transposes_run) == (2, 2)
    assert "cancels 2 of the file's" in str(report)
    assert layoutopt.count_transposes(result.model, npu(tmp_path)) == 2
    nodes = [node for node in result.model.graph.node if node.op_type != "Constant"]
    assert [node.op_type for node in (*nodes[:3], *nodes[-2:])] == [
        *("Conv", "Erf", "Transpose", "Transpose", "Conv")
    ]


def test_a_model_that_the_consumer_turns_well_by_itself_is_left_alone(tmp_path):
    model = parse(
        """(float[n,3,h,w] x) => (float[n,7,?,?] y)
        { a = Conv(x, k) b = Relu(a) y = MaxPool <kernel_shape = [2, 3]> (b) }""",
        k=(7, 3, 1, 1),
    )
    result = optimized(model, target=npu(tmp_path))
    assert result.model == model
    assert result.report.transposes_run == 2
    assert result.report.hints[0].startswith("--channels-last x y would")
    turned = layoutopt.optimize(model, target=npu(tmp_path), channels_last=["x", "y"])
    assert (turned.report.transposes_run, turned.report.hints) == (0, ())
    assert layoutopt.check(model, turned.model)


@pytest.mark.parametrize("rewrite_ops", [False, True])
@pytest.mark.parametrize("target", builtin_names())
def test_each_target_keeps_the_interface_and_the_opset(target, rewrite_ops):
    model = parse(
        """(float[2,5,7,3] x) => (float[2,35,4] y) {
        a = TO_FIRST (x) b = Conv(a, k) c = TO_LAST (b) d = Relu(c) e = TO_FIRST (d)
        f = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (e)
        s = Constant <value_ints = [2, 6, 35]> () g = Reshape(f, s)
        h = Transpose <perm = [0, 2, 1]> (g) i = LayerNormalization(h, gain) y = MatMul(i, m) }""",
        k=(6, 3, 1, 1),
        gain=(6,),
        m=(6, 4),
    )
    result = optimized(model, SIZES[:1], target=target, rewrite_ops=rewrite_ops)
    after, run = result.model, result.report.target
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)
    assert after.opset_import == model.opset_import
    assert run.after.bytes_transposed <= run.before.bytes_transposed
    assert ops(after)["Transpose"] <= 2 + run.after.cancelled


def test_quantized_groups_that_the_consumer_turns_by_itself_stay_whole():
    def group(name, data):
        return f"{name}_q = QuantizeLinear({data}, s, z) {name} = DequantizeLinear({name}_q, s, z)"

    text = f"""(float[1,8,10,14] x) => (float[1,8,10,14] y) {{
        a = Conv(x, k) {group("b", "a")} c = Sigmoid(b) {group("d", "c")}
        e = TO_LAST (d) {group("f", "e")} g = Softmax(f) {group("h", "g")}
        i = TO_FIRST (h) {group("j", "i")} y = Conv(j, k) }}"""
    model = parse(text, k=(8, 8, 1, 1), s=np.float32(0.1), z=np.uint8(128))
    assert optimized(model, target="tflite").model == model

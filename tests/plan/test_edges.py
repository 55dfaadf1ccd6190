"""No mode costs a model an integer kernel or a fusion, as onnxruntime itself counts them."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from models import codes, integers, kernels, left, ops, optimized, parse, tensors

GRID = {"s": np.float32(0.05), "z": np.uint8(120)}
MODES = [{}, {"target": "fewest"}, {"target": "onnxruntime"}, {"rewrite_ops": True}]
SWAP = "Transpose <perm = [0, 2, 1]>"
FLOAT_PRODUCTS = ("Conv", "FusedConv", "FusedMatMul", "Gemm", "MatMul")


def rounded(name, source):
    return f"{name}_q = QuantizeLinear({source}, s, z) {name} = DequantizeLinear({name}_q, s, z)"


def four_bit_projection():
    model = parse(
        f"""(float[n,64,t] x) => (float[n,6,t] y) {{ a = {SWAP} (x)
        d = DequantizeLinear <axis = 0, block_size = 16> (k, scales)
        b = MatMul(a, d) y = {SWAP} (b) }}""",
        opset=21,
        ir_version=10,
        scales=np.full((4, 6), 0.01, "f"),
    )
    packed = codes(64 * 3).tobytes()
    model.graph.initializer.append(helper.make_tensor("k", TensorProto.INT4, (64, 6), packed, True))
    return model


QUANTIZED = {
    "a weight that is transposed and only reshaped": parse(
        f"""(float[2,6,4,5] x) => (float[2,7,4,5] y) {{ {rounded("a", "x")}
        d = DequantizeLinear <axis = 0> (k, scales, zeros) w = TO_FIRST (d)
        b = Conv(a, w) {rounded("y", "b")} }}""",
        k=codes(7, 1, 1, 6),
        scales=np.linspace(0.001, 0.002, 7, dtype="f"),
        zeros=np.zeros(7, np.int8),
        **GRID,
    ),
    "a scale for each column": parse(
        f"""(float[n,6,t] x) => (float[n,7,t] y) {{ a = {SWAP} (x) {rounded("b", "a")}
        d = DequantizeLinear <axis = 1> (k, scales, zeros) c = MatMul(b, d) {rounded("e", "c")}
        y = {SWAP} (e) }}""",
        k=codes(6, 7),
        scales=np.linspace(0.001, 0.002, 7, dtype="f"),
        zeros=np.zeros(7, np.int8),
        **GRID,
    ),
    "four bits": four_bit_projection(),
    "dynamic quantization": parse(
        f"""(float[2,6,5] x) => (float[2,5,7] y) {{ a = {SWAP} (x)
        q, scale, zero = DynamicQuantizeLinear(a) p = MatMulInteger(q, k, zero, none)
        f = Cast <to = 1> (p) both = Mul(scale, step) y = Mul(f, both) }}""",
        k=codes(6, 7),
        none=np.int8(0),
        step=np.float32(0.01),
    ),
}


@pytest.mark.parametrize("keywords", MODES, ids=str)
@pytest.mark.parametrize("name", QUANTIZED)
def test_an_integer_product_stays_one(name, keywords):
    model = QUANTIZED[name]
    after = optimized(model, tolerance=0.051, **keywords).model
    old, new = kernels(model), kernels(after)
    assert new.keys().isdisjoint(FLOAT_PRODUCTS)
    assert new["DynamicQuantizeMatMul"] == old["DynamicQuantizeMatMul"]


def test_a_transpose_that_stays_runs_on_the_integers():
    model = parse(
        f"""(float[2,4,5,6] x) => (float[2,4,5,7] y) {{ a = TO_FIRST (x) {rounded("b", "a")}
        d = DequantizeLinear(k, s) c = Conv(b, d) {rounded("e", "c")} y = TO_LAST (e) }}""",
        k=codes(7, 6, 1, 1),
        **GRID,
    )
    after = optimized(model).model
    values = tensors(after)
    moved = [values[node.output[0]] for node in after.graph.node if node.op_type == "Transpose"]
    assert [each.dtype for each in moved] == [np.uint8] * 2
    assert kernels(after)["QLinearConv"] == 1


@pytest.mark.parametrize(
    ("target", "moves"), [("portable", False), ("onnxruntime", False), ("fewest", True)]
)
def test_a_transpose_that_its_matmul_absorbs_is_not_moved_to_save_bytes(target, moves):
    model = parse(
        """(float[1,12,5,7] q, float[1,3,6,7] k) => (float[1,12,5,6] y) {
        u = Unsqueeze(k, two) wide = Expand(u, groups) keys = Reshape(wide, heads)
        turned = Transpose <perm = [0, 1, 3, 2]> (keys) y = MatMul(q, turned) }""",
        two=integers(2),
        groups=integers(4, 1, 1),
        heads=integers(1, 12, 6, 7),
    )
    assert kernels(model)["Transpose"] == 0
    assert optimized(model, target=target).report.changed == moves


def test_so_is_one_around_which_pytorch_merges_the_batch_axes():
    model = parse(
        """(float[1,12,5,7] q, float[1,3,6,7] k) => (float[1,12,5,6] y) {
        u = Unsqueeze(k, two) wide = Expand(u, groups) keys = Reshape(wide, flat)
        turned = Transpose <perm = [0, 2, 1]> (keys) kt = Reshape(turned, heads)
        y = MatMul(q, kt) }""",
        two=integers(2),
        groups=integers(4, 1, 1),
        flat=integers(12, 6, 7),
        heads=integers(1, 12, 7, 6),
    )
    assert optimized(model, target="fewest").report.changed
    assert not optimized(model).report.changed


def test_a_new_conv_holds_its_bias_and_a_decomposed_norm_squares_with_pow():
    model = parse(
        """(float[n,3,4,5] x) => (float[n,7,4,5] y) { a = TO_LAST (x)
        b = LayerNormalization(a, g) c = MatMul(b, k) d = Add(c, bias) y = TO_FIRST (d) }""",
        g=(3,),
        k=(3, 7),
        bias=(7,),
    )
    after = optimized(model, rewrite_ops=True).model
    assert (after.graph.node[-1].op_type, len(after.graph.node[-1].input)) == ("Conv", 3)
    assert (ops(after)["Pow"], ops(after)["Transpose"]) == (1, 0)


def test_transposes_that_grow_with_a_length_are_not_traded_for_one_that_grows_with_its_square():
    model = parse(
        f"""(float[2,t,40] p, float[2,40,t] q) => (float[2,t,t] y) {{
        a = {SWAP} (q) b = {SWAP} (p) scores = MatMul(a, b) y = Trilu(scores) }}"""
    )
    assert left(model, rewrite_ops=True) == 2
    assert left(model, rewrite_ops=True, input_shape={"p": (2, 5, 40)}, sizes=[{"t": 5}]) == 1

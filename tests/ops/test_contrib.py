"""The ops that onnxruntime's quantizer and optimizer write: their shapes, and their layouts."""

import numpy as np
import pytest
from onnx import helper

import layoutopt
from layoutopt.files.load import load
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from models import MICROSOFT, SIZES, codes, feeds_for, ops, parse, run, signed, tensors

WEIGHTS = {
    "s": np.float32(0.05),
    "z": np.uint8(100),
    "zi": np.int8(0),
    "g": (32,),
    "b96": (96,),
    "w96": signed(32, 96),
    "wi": codes(32, 6),
    "wi96": codes(32, 96),
    "nibbles": codes(6, 2, 8, dtype=np.uint8),
    "steps": (12,),
    "table": signed(9, 32),
    "gates": codes(2, 32, 28),
    "again": codes(2, 7, 28),
    "s2": (2,),
    "z2": np.int8([0, 0]),
    "cos": (9, 4),
    "lengths": np.int32([4, 4]),
    "total": np.int32(5),
}
Q = "q = QuantizeLinear(x, s, z)"
ROW_BY_ROW = [
    "y = ms.MatMulNBits <K = 32, N = 6, bits = 4, block_size = 16> (x, nibbles, steps)",
    "y = ms.DynamicQuantizeMatMul(x, wi, s, zi)",
    f"{Q} y = ms.MatMulIntegerToFloat(q, wi, s, s, z, zi)",
    "y = ms.SkipLayerNormalization(x, x, g, g)",
    "y = ms.SkipSimplifiedLayerNormalization(x, x, g)",
    "y = SimplifiedLayerNormalization(x, g)",
    "y = ms.BiasGelu(x, g)",
    "y = ms.FastGelu(x, g)",
    "y = ms.Gelu(x)",
    f"{Q} r = ms.QLinearAdd(q, s, z, q, s, z, s, z) y = DequantizeLinear(r, s, z)",
    f"{Q} r = ms.QLinearSigmoid(q, s, z, s, z) y = DequantizeLinear(r, s, z)",
    f"{Q} r = ms.QLinearConcat <axis = 2> (s, z, q, s, z, q, s, z) y = DequantizeLinear(r, s, z)",
    f"{Q} r = ms.QLinearSoftmax <axis = 2, opset = 13> (q, s, z, s, z) y = Cast <to = 1> (r)",
]
IDS = "f = Abs(x) m = ReduceMax <axes = [2], keepdims = 0> (f) ids = Cast <to = 6> (m)"
OTHERS = [
    "y = ms.FusedMatMul <transA = 1> (x, x)",
    "y = ms.FusedMatMul <transB = 1> (x, x)",
    "y = ms.Attention <num_heads = 4> (x, w96, b96)",
    "y = ms.Attention <num_heads = 4, qkv_hidden_sizes = [24, 24, 48]> (x, w96, b96)",
    f"{Q} y = ms.QAttention <num_heads = 4> (q, wi96, b96, s, s)",
    "v = Concat <axis = 2> (x, x) y = ms.MultiHeadAttention <num_heads = 4> (x, x, v)",
    """p = Concat <axis = 2> (x, x) y, k, v = ms.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2> (p, "", "", "", "", lengths, total)""",
    f"""{IDS} all = Cast <to = 7> (ids)
        y = ms.RotaryEmbedding <num_heads = 4> (x, all, cos, cos)""",
    f'{IDS} y, count = ms.EmbedLayerNormalization(ids, "", table, table, "", g, g)',
    """y, h = ms.DynamicQuantizeLSTM <hidden_size = 7, direction = "bidirectional">
        (x, gates, again, "", "", "", "", "", s2, z2, s2, z2)""",
    f"{Q} f = Flatten <axis = 2> (q) y = ms.QGemm(f, s, z, wi, s, zi)",
    f"{Q} y = ms.QLinearAveragePool <kernel_shape = [3], strides = [2]> (q, s, z, s, z)",
    f"{Q} y = ms.QLinearGlobalAveragePool <channels_last = 0> (q, s, z, s, z)",
    f"{Q} y = ms.QLinearGlobalAveragePool <channels_last = 1> (q, s, z, s, z)",
]


def build(interface, body):
    words = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    weights = {name: weight for name, weight in WEIGHTS.items() if name in words}
    text = f"{interface} {{ {body.replace('ms.', 'com.microsoft.')} }}"
    return parse(text, opset=17, imports=MICROSOFT, **weights)


def op_of(body):
    return body.split("ms.")[-1].removeprefix("y = ").split("(")[0].split()[0]


@pytest.mark.parametrize("body", ROW_BY_ROW + OTHERS, ids=op_of)
def test_the_shape_and_type_are_those_that_onnxruntime_gives(body):
    model = build("(float[2,5,32] x) => (float[2,5,32] same)", f"{body} same = Neg(x)")
    imported, real = import_model(load(model)), tensors(model)["y"]
    infer_shapes(imported)
    (value,) = (value for value in imported.graph.values() if value.name == "y")
    assert value.shape == real.shape
    assert helper.tensor_dtype_to_np_dtype(value.dtype) == real.dtype


@pytest.mark.parametrize("body", ROW_BY_ROW, ids=op_of)
def test_the_leading_axes_go_in_any_order(body):
    swap = "Transpose <perm = [1, 0, 2]>"
    model = build(
        "(float[t,n,32] given) => (float[t,n,?] result)",
        f"x = {swap} (given) {body} result = {swap} (y)",
    )
    after, feeds = layoutopt.optimize(model, target="fewest").model, feeds_for(model, SIZES[0])
    assert "Transpose" not in ops(after)
    np.testing.assert_allclose(run(after, feeds), run(model, feeds), rtol=1e-4, atol=1e-4)


def test_nothing_rests_on_a_size_of_the_statistics_that_onnxruntime_infers_wrongly():
    model = parse(
        """(float[n,t,6,4] x) => (float[?,?,?,?] y) {
        normalized, spread = SimplifiedLayerNormalization <axis = 2> (x, g)
        y = Transpose <perm = [0, 2, 3, 1]> (spread) }""",
        g=(6, 4),
    )
    after, feeds = layoutopt.optimize(model).model, feeds_for(model, SIZES[0])
    np.testing.assert_array_equal(run(after, feeds), run(model, feeds))

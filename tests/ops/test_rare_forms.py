"""Legal but uncommon ways to write a layer, which must not hold a Transpose in place."""

import itertools

import numpy as np
import pytest

from models import left, ops, optimized, parse

MICROSOFT = ', "com.microsoft" : 1'
GRID = {"s": np.float32(0.02), "z": np.uint8(0)}
BYTES = np.random.default_rng(0).integers(-9, 9, (60, 7)).astype(np.int8)


def quantized(body, rank, shape="n,3,4,5", **weights):
    """`body` takes the integers `q` to the integers `r`."""
    text = f"""(float[{shape}] x) => (uint8[{",".join("?" * rank)}] r) {{
        q = QuantizeLinear(x, s, z) {body}
    }}"""
    return parse(text, imports=MICROSOFT, **GRID, **weights)


@pytest.mark.parametrize(
    "product",
    [
        "r = QLinearMatMul(f, s, z, k, scales, zeros, s, z)",
        "r = com.microsoft.QGemm(f, s, z, k, scales, zeros, , s, z)",
    ],
)
def test_integer_weights_with_a_scale_for_each_column_absorb_a_transpose(product):
    body, codes = f"a = TO_LAST(q) f = Flatten(a) {product}", (BYTES + 9).astype(np.uint8)
    assert left(quantized(body, 2, k=codes, scales=(7,), zeros=np.full(7, 9, np.uint8))) == 0


def test_columns_with_their_own_scales_are_not_shuffled():
    body = """m = QLinearMatMul(q, s, z, k, scales, zeros, s, z)
        u = Reshape(m, dims) r = Transpose <perm = [0, 2, 1]> (u)"""
    weights = {"k": BYTES[:5, :6], "scales": (6,), "zeros": np.zeros(6, np.int8)}
    assert left(quantized(body, 3, "n,5", dims=np.array([0, 2, 3]), **weights)) == 1


@pytest.mark.parametrize(
    ("before", "layer", "after"),
    [
        ("TO_FIRST", "QLinearAveragePool <kernel_shape = [2, 3]>", "TO_LAST"),
        ("TO_LAST", "QLinearAveragePool <kernel_shape = [2, 3], channels_last = 1>", "TO_FIRST"),
        ("TO_FIRST", "QLinearGlobalAveragePool", "TO_LAST"),
        ("TO_LAST", "QLinearGlobalAveragePool <channels_last = 1>", "TO_FIRST"),
        ("TO_LAST", "QLinearSoftmax <axis = -1, opset = 13>", "TO_FIRST"),
    ],
)
def test_integer_pools_and_softmax_follow_the_layout(before, layer, after):
    body = f"a = {before}(q) b = com.microsoft.{layer}(a, s, z, s, z) r = {after}(b)"
    assert left(quantized(body, 4)) == 0


@pytest.mark.parametrize(("operands", "size"), [("a, k", 5), ("k, a", 4)])
def test_a_product_with_a_vector_carries_its_batch_axes(operands, size):
    text = f"""(float[n,3,4,5] x) => (float[?,?,?] y) {{
        a = Transpose <perm = [1, 0, 2, 3]> (x)
        b = MatMul({operands})
        y = Transpose <perm = [1, 0, 2]> (b)
    }}"""
    assert left(parse(text, k=(size,))) == 0


def test_a_vector_of_weights_absorbs_a_transpose():
    text = "(float[n,3,4,5] x) => (float[n] y) { a = TO_LAST(x) f = Flatten(a) y = MatMul(f, k) }"
    assert left(parse(text, k=(60,))) == 0


@pytest.mark.parametrize(
    "body",
    [
        "b = LeakyRelu <alpha: float = @gain> (a)",
        "k = Constant <value_float: float = @gain> () b = Mul(a, k)",
    ],
)
def test_a_number_that_the_caller_sets_does_not_fix_a_layout(body):
    text = f"""(float[n,3,h,w] x) => (float[n,3,h,w] y) {{ y = local.f <gain = 0.3> (x) }}
    <domain: "local", opset_import: ["" : 18]>
    f <gain> (p) => (q) {{ a = TO_LAST(p) {body} q = TO_FIRST(b) }}"""
    assert left(parse(text, imports=', "local" : 1')) == 0


@pytest.mark.parametrize(
    ("before", "after", "size"), [("TO_FIRST", "TO_LAST", 6), ("TO_LAST", "TO_FIRST", 5)]
)
def test_a_batch_norm_with_computed_statistics_is_spelled_out(before, after, size):
    text = f"""(float[n,4,5,6] x, float[{size}] mean) => (float[n,4,5,6] y) {{
        variance = Exp(mean)
        a = {before}(x) b = BatchNormalization(a, k, c, mean, variance) y = {after}(b)
    }}"""
    model = parse(text, k=(size,), c=(size,))
    assert left(model, rewrite_ops=True) == 0


MASKS = {
    "scatter": ("m = ScatterND(k, i, u)", {"k": (4, 5), "i": np.array([[1], [-1]]), "u": (2, 5)}),
    "triangle": ("m = Trilu <upper = 0> (k, i)", {"k": (4, 5), "i": np.array(1)}),
    "pad": (
        "p = Pad(k, i, u) m = Reshape(p, dims)",
        {"k": (17,), "i": np.array([1, 2]), "u": (), "dims": np.array([4, 5])},
    ),
    "range": (
        "p = Range(i, k, u) m = Reshape(p, dims)",
        {"i": np.float32(41), "k": np.float32(2), "u": np.float32(-2), "dims": np.array([4, 5])},
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_transpose_of_a_computed_mask_folds(name):
    body, weights = MASKS[name]
    text = f"(float[n,5,4] x) => (float[n,5,4] y) {{ {body} t = Transpose(m) y = Add(x, t) }}"
    assert left(parse(text, **weights)) == 0


def test_four_bit_integers_are_never_reshaped():
    text = """(float[2,1,4,6] x) => (float[2,4,6,1] y) {
        q = QuantizeLinear <output_dtype = 22> (x, s) a = TO_LAST(q) y = DequantizeLinear(a, s)
    }"""
    assert "Reshape" not in ops(optimized(parse(text, 21, 10, s=np.float32(0.2))).model)


@pytest.mark.parametrize("axis", [1, -3])
def test_a_scan_along_an_inner_axis_passes_a_layout(axis):
    text = f"""(float[n,t,3,4] x) => (float[n,t,3,4] y) {{
        a = Transpose <perm = [2, 1, 3, 0]> (x)
        b = Scan <
            num_scan_inputs = 1, scan_input_axes = [{axis}], scan_output_axes = [{axis}],
            body = step (float[3,4,n] p) => (float[3,4,n] q) {{ q = Softmax <axis = 1> (p) }}
        > (a)
        y = Transpose <perm = [3, 1, 0, 2]> (b)
    }}"""
    assert left(parse(text)) == 0


@pytest.mark.parametrize(("operands", "size"), [("a, k", 4), ("k, a", 5)])
def test_a_product_with_a_vector_swaps_only_on_request(operands, size):
    text = f"""(float[n,4,5] x) => (float[?,?] y) {{
        a = Transpose <perm = [0, 2, 1]> (x) y = MatMul({operands})
    }}"""
    model = parse(text, k=(size,))
    assert (left(model), left(model, rewrite_ops=True)) == (1, 0)


@pytest.mark.parametrize("rewrite_ops", [False, True])
def test_a_batch_norm_between_flatten_and_a_dense_layer_is_shuffled_too(rewrite_ops):
    text = """(float[n,3,4,5] x) => (float[n,7] y) {
        a = TO_LAST(x) f = Flatten(a) b = BatchNormalization(f, p, q, r, s) y = MatMul(b, k)
    }"""
    model = parse(text, k=(60, 7), **dict.fromkeys("pqrs", (60,)))
    result = optimized(model, rewrite_ops=rewrite_ops).model
    assert set(ops(result)) == {"Reshape", "BatchNormalization", "MatMul"}


@pytest.mark.parametrize(
    ("shape", "perm"),
    [("n,5,3", [0, 2, 1]), ("2,t,3", [0, 2, 1]), ("n,h,w,3", [0, 3, 1, 2]), ("5,2,3", [1, 2, 0])],
)
def test_a_batch_norm_takes_points_as_its_batch(shape, perm):
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        a = Transpose <perm = {perm}> (x)
        b = BatchNormalization (a, scale, bias, mean, variance)
        y = Transpose <perm = {np.argsort(perm).tolist()}> (b)
    }}"""
    model = parse(text, scale=(3,), bias=(3,), mean=(3,), variance=(3,))
    result = optimized(model, target="fewest").model
    assert (ops(result)["BatchNormalization"], ops(result)["Transpose"]) == (1, 0)
    assert left(model) == 2


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)))
def test_transposes_go_into_the_flags_of_a_fused_matmul(flags):
    """Whatever flags it has, the first factor is stored rows first, and the second transposed."""
    undone = [[0, 1, 2, 3], [0, 1, 3, 2]], [[2, 0, 1, 3], [3, 0, 1, 2]]
    first = [[1, 2, 0, 3][axis] for axis in undone[flags[0]][flags[1]]]
    second = [[0, 1, 3, 2][axis] for axis in undone[flags[2]][flags[3]]]
    setting = "transBatchA = {}, transA = {}, transBatchB = {}, transB = {}".format(*flags)
    text = f"""(float[4,2,3,5] x, float[2,3,6,5] z) => (float[2,3,4,6] y) {{
        a = Transpose <perm = {first}> (x)
        b = Transpose <perm = {second}> (z)
        y = com.microsoft.FusedMatMul <alpha = 0.5, {setting}> (a, b)
    }}"""
    assert left(parse(text, imports=MICROSOFT)) == 0

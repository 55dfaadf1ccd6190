"""What each rule gains. The fuzzer shows that rules are right; these show that they are used."""

import numpy as np
import pytest

from models import left, ops, optimized, parse

INT = np.int64

# Each reads a[n,4,5,3] and writes b, which is channels-last too.
BETWEEN_A_PAIR = {
    "clip": ("b = Clip(a, low, high)", {"low": np.float32(0), "high": np.float32(1)}),
    "broadcast vector": ("b = Sub(k, a)", {"k": (3,)}),
    "broadcast matrix": ("b = Div(a, k)", {"k": (5, 3)}),
    "where": ("c = Less(a, k) b = Where(c, a, k)", {"k": (4, 1, 3)}),
    "cast like": ("c = Cast <to = 11> (a) b = CastLike(c, a)", {}),
    "concat": ("b = Concat <axis = -1> (a, a)", {}),
    "split": ("c, b = Split <axis = 2> (a, sizes)", {"sizes": INT([2, 3])}),
    "slice": ("b = Slice(a, s, e)", {"s": INT([0, 1, 2]), "e": INT([99, 3, 5])}),
    "pad": ('b = Pad <mode = "edge"> (a, p)', {"p": INT([0, 1, 2, 0, 0, 3, 0, 0])}),
    "tile": ("b = Tile(a, r)", {"r": INT([1, 2, 1, 3])}),
    "expand": ("c = ReduceMax(a, x2) b = Expand(c, s)", {"x2": INT([2]), "s": INT([7, 1])}),
    "resize": ('b = Resize <mode = "linear"> (a, "", s)', {"s": np.float32([1, 2, 3, 1])}),
    "reduce": ("b = ReduceLogSumExp(a, axes)", {"axes": INT([1, -1])}),
    "argmax": ("c = ArgMax <axis = 2> (a) b = Cast <to = 1> (c)", {}),
    "softmax": ("b = LogSoftmax(a)", {}),
    "top k": ("b, i = TopK <axis = 2> (a, k)", {"k": INT([2])}),
    "cumsum": ("b = CumSum(a, axis)", {"axis": INT(2)}),
    "lp norm": ("b = LpNormalization <axis = 1> (a)", {}),
    "gather": ("b = Gather <axis = 2> (a, i)", {"i": INT([4, 0])}),
    "gather elements": ("i = ArgMin <axis = 1> (a) b = GatherElements <axis = 1> (a, i)", {}),
    "scatter": ("i = ArgMin <axis = 3> (a) u = Cast <to = 1> (i) "
                "b = ScatterElements <axis = 3> (a, i, u)", {}),
    "one hot": ("i = ArgMin <axis = 3, keepdims = 0> (a) b = OneHot(i, d, v)",
                {"d": INT(3), "v": np.float32([0, 1])}),
    "per-axis quantization": ("q = QuantizeLinear <axis = 3> (a, s, z) "
                              "b = DequantizeLinear <axis = 3> (q, s, z)",
                              {"s": (3,), "z": np.int8([0, 1, 2])}),
    "constant of shape": ("s = Shape(a) c = ConstantOfShape <value = float[1] {2}> (s) "
                          "b = Mul(a, c)", {}),
    "contrib": ("b = com.microsoft.QuickGelu(a)", {}),
}  # fmt: skip


@pytest.mark.parametrize("name", BETWEEN_A_PAIR)
def test_a_pair_cancels(name):
    body, weights = BETWEEN_A_PAIR[name]
    text = f"(float[n,3,4,5] x) => (float[?,?,?,?] y) {{ a = TO_LAST (x) {body} y = TO_FIRST (b) }}"
    assert left(parse(text, imports=', "com.microsoft" : 1', **weights)) == 0


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("b = LayerNormalization(a, k)", {"k": (6,)}),
        ("b = Trilu(a)", {}),
        ("b = MatMul(a, k)", {"k": (6, 7)}),
        ("b = MatMul(a, k)", {"k": (4, 1, 6, 7)}),
    ],
)
def test_leading_axes_go_in_any_order(body, weights):
    text = f"""(float[n,3,4,5,6] x) => (float[?,?,?,?,?] y) {{
        a = Transpose <perm = [1, 2, 0, 3, 4]> (x) {body}
        y = Transpose <perm = [2, 0, 1, 3, 4]> (b) }}"""
    assert left(parse(text, **weights), target="fewest") == 0


@pytest.mark.parametrize("op", ["MatMul", "Gemm"])
def test_gemm_reads_its_factors_transposed(op):
    text = f"""(float[3,2] p, float[4,3] q) => (float[2,4] y)
        {{ a = Transpose(p) b = Transpose(q) y = {op}(a, b) }}"""
    assert ops(optimized(parse(text)).model) == {"Gemm": 1}


def test_blocked_quantization_takes_its_scales_along():
    text = """(float[5,6] x) => (float[5,6] y) {
        d = DequantizeLinear <axis = 0, block_size = 3> (q, s) t = Transpose(d) y = Add(x, t) }"""
    codes = np.arange(30, dtype=np.int8).reshape(6, 5)
    assert left(parse(text, opset=21, ir_version=10, q=codes, s=(2, 5))) == 0


def test_size_one_axes_move_past_dynamic_dims_without_shape_arithmetic():
    text = "(float[n,h,w,1] x) => (float[n,1,h,w] y) { y = TO_FIRST (x) }"
    assert ops(optimized(parse(text)).model) == {"Squeeze": 1, "Unsqueeze": 1}


def test_a_quantized_group_stays_whole():
    text = """(float[n,4,5,3] x) => (float[n,2,4,5] y) {
        t = TO_FIRST (x) q = QuantizeLinear(t, s) d = DequantizeLinear(q, s)
        c = Conv(d, k) r = QuantizeLinear(c, s) y = DequantizeLinear(r, s) }"""
    result = optimized(parse(text, s=np.float32(0.05), k=(2, 3, 1, 1)))
    assert [node.op_type[:3] for node in result.model.graph.node] == [
        *("Qua", "Tra", "Deq", "Con", "Qua", "Deq")
    ]


def test_readers_of_one_dequantized_weight_each_get_their_layout():
    text = """(float[3,4] p, float[4,3] r) => (float[3,4] y, float[4,3] z) {
        d = DequantizeLinear <axis = 0> (q, s) t = Transpose(d) y = Add(p, d) z = Add(r, t) }"""
    model = parse(text, q=np.arange(12, dtype=np.int8).reshape(3, 4), s=(3,))
    assert ops(optimized(model).model) == {"DequantizeLinear": 2, "Add": 2}


@pytest.mark.parametrize(("rows", "kept"), [(5, 0), (500, 1)])
def test_only_a_small_constant_is_stored_twice(rows, kept):
    text = f"""(float[{rows},70] p, float[70,{rows}] r) => (float[?,?] y, float[?,?] z)
        {{ t = Transpose(k) y = Add(p, k) z = Add(r, t) }}"""
    result = optimized(parse(text, k=(rows, 70)))
    assert (result.report.after.transposes, len(result.model.graph.initializer)) == (kept, 2 - kept)


def test_a_large_weight_is_permuted_behind_a_split():
    text = """(float[70,250] x) => (float[70,250] y) {
        a, b = Split <axis = 0, num_outputs = 2> (k) s = Transpose(a) t = Transpose(b)
        m = Mul(x, s) y = Add(m, t) }"""
    result = optimized(parse(text, k=(500, 70)))
    assert (result.report.after.transposes, len(result.model.graph.initializer)) == (0, 1)


def test_fewer_transposes_are_refused_if_they_move_more_bytes():
    text = """(float[2,3,1] p, float[2,3,1] q, float[3,2,1] r) => (float[?,?,?] y) {
        a = Transpose <perm = [1, 0, 2]> (p) b = Transpose <perm = [1, 0, 2]> (q)
        wide = Mul(a, k) y = Add(wide, b) }"""
    assert left(parse(text, k=(1,))) == 1
    assert left(parse(text, k=(50,))) == 2


def test_no_transpose_moves_into_a_loop():
    text = """(float[2,3,4] p, float[2,3,4] q) => (float[?,?,?,?] y) {
        a = Transpose <perm = [1, 2, 0]> (p) b = Transpose <perm = [1, 2, 0]> (q)
        y = Loop(trips, "") <body = step (int64 i, bool c) => (bool d, float[?,?,?] out)
            { d = Identity(c) s = Add(a, b) out = MaxPool <kernel_shape = [2]> (s) }> }"""
    graph = optimized(parse(text, trips=INT(3))).model.graph
    assert "Transpose" not in [node.op_type for node in graph.node[-1].attribute[0].g.node]


def test_a_function_has_one_layout_for_all_its_callers():
    text = """(float[n,3,4,5] x, float[n,6,7,2] z) => (float[n,3,4,5] y, float[n,6,7,2] v) {
        a = TO_LAST (x) b = local.Blur(a) y = TO_FIRST (b)
        c = TO_LAST (z) d = local.Blur(c) v = TO_FIRST (d) }
        <domain: "local", opset_import: ["" : 18]> Blur (p) => (q) {
        e = TO_FIRST (p) f = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (e)
        q = TO_LAST (f) }"""
    assert left(parse(text, imports=', "local" : 1')) == 0


@pytest.mark.parametrize("name", ["?", "None", "size"])
def test_dims_that_share_a_doubtful_name_are_not_taken_as_equal(name):
    """Were they equal, the Reshape would keep its axes, and the pair would cancel."""
    text = """(float[h,w,3] x) => (float[?,?,?] y) {
        s = Shape(x) a = Transpose <perm = [1, 0, 2]> (x) b = Reshape(a, s)
        y = Transpose <perm = [1, 0, 2]> (b) }"""
    model = parse(text)
    for dim in model.graph.input[0].type.tensor_type.shape.dim[:2]:
        dim.dim_param = name
    assert left(model, sizes=[{name: 4}]) == 2


def test_a_large_weight_is_not_stored_twice_for_the_sake_of_its_shape():
    text = """(float[70,500] x) => (float[70,500] y, int64[2] s)
        { s = Shape(k) t = Transpose(k) m = Add(x, t) y = CastLike(m, k) }"""
    result = optimized(parse(text, k=(500, 70)))
    assert result.report.after.transposes == 0
    assert result.model.ByteSize() < 1.1 * 500 * 70 * 4


def test_a_transpose_of_fixed_size_is_not_traded_for_one_of_unknown_size():
    model = parse(
        "(float[t,4] x) => (float[4,3] y) { g = Gather(x, i) y = Transpose(g) }", i=INT([3, 0, 2])
    )
    assert optimized(model).model == model

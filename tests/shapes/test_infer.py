"""What shape inference may assume: only what holds at every size at which the model runs."""

import tracemalloc

import numpy as np
import pytest

import layoutopt
from models import integers, left, ops, optimized, parse

WINDOW = "AveragePool <kernel_shape = [1, 6]> (a)"
NEEDS_SIX_COLUMNS = {
    "branch": f"""If (wide) <
        then_branch = yes () => (float[?,?,?,?] p) {{ p = {WINDOW} }},
        else_branch = no () => (float[?,?,?,?] q) {{ q = Neg(a) }}>""",
    "loop": f"""Loop ("", wide, a) <body = step (int64 i, bool[1] c, float[?,?,?,?] old)
        => (bool[1] d, float[?,?,?,?] new) {{ d = Not(c) new = {WINDOW} }}>""",
    "product in a branch": """If (wide) <
        then_branch = yes () => (float[?,?,?,?] p) { p = MatMul(a, k) },
        else_branch = no () => (float[?,?,?,?] q) { q = Neg(a) }>""",
}


@pytest.mark.parametrize("name", NEEDS_SIX_COLUMNS)
def test_a_fact_of_a_body_that_may_not_run_stays_in_it(name):
    model = parse(
        f"""(float[2,4,w,3] x) => (float[?,?,?,?] y, float[?,?,?,?] z, int64[1] cut) {{
            a = TO_FIRST (x) width = Shape <start = 3> (a) wide = GreaterOrEqual(width, six)
            z = {NEEDS_SIX_COLUMNS[name]}
            spare = Sub(width, five) cut = Max(spare, zero) b = Slice(a, cut, six, three)
            y = TO_LAST (b) }}""",
        three=integers(3),
        six=integers(6),
        k=(6, 7),
        zero=integers(0),
        five=integers(5),
    )
    assert left(model, sizes=[{"w": 3}, {"w": 6}]) <= 1


def test_a_window_may_be_larger_than_a_dynamic_input():
    """Rounding toward zero gives such a pool one column, where rounding down would give none."""
    model = parse(
        """(float[2,4,w,5] x) => (float[?,?,?,?] y, int64[1] columns, int64[1] third) {
            a = TO_FIRST (x) b = TO_LAST (a) c = TO_FIRST (b)
            width = Shape <start = 3> (c) third = Div(width, three)
            p = MaxPool <kernel_shape = [1, 3], strides = [1, 3]> (c)
            q = TO_LAST (p) columns = Shape <start = 2, end = 3> (q) y = TO_FIRST (q) }""",
        three=integers(3),
    )
    assert left(model, sizes=[{"w": 2}, {"w": 7}]) == 1


def test_a_size_is_read_from_its_own_input_though_another_shares_its_name():
    model = parse(
        """(float[2,h,w,3] small, float[2,h,w,3] large) => (float[?,?,?,?] y, int64[4] s) {
            a = TO_FIRST (small) b = TO_FIRST (large) s = Shape(a) size = Shape(b)
            mean = ReduceMean(a, space) wide = Expand(mean, size) y = TO_LAST (wide) }""",
        space=integers(2, 3),
    )
    result = optimized(model)
    assert (result.report.after.transposes, result.report.warnings) == (0, ())
    rng = np.random.default_rng(0)
    unequal = {"small": rng.random((2, 4, 5, 3), "f"), "large": rng.random((2, 7, 6, 3), "f")}
    assert layoutopt.check(model, result.model, inputs=unequal)


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("keywords", [{}, {"rewrite_ops": True}])
@pytest.mark.parametrize(
    "body",
    [
        "a = TO_FIRST (x) y = Relu(a)",
        "a = Transpose <perm = [0, 3, 2, 1]> (x) b = Softmax(a) y = TO_FIRST (b)",
        "a = TO_FIRST (x) b = Concat <axis = 2> (a, a) c = Flatten <axis = 2> (b) y = Neg(c)",
    ],
)
def test_any_dim_may_be_empty(body, keywords, opset):
    """As after a detector that finds nothing. A 0 in a Reshape's target would copy another dim."""
    result = "float[?,?]" if "Flatten" in body else "float[?,?,?,?]"
    model = parse(f"(float[n,h,w,1] x) => ({result} y) {{ {body} }}", opset=opset)
    sizes = [{"n": 2, "h": 3, "w": 4} | {name: 0} for name in "nhw"]
    assert left(model, sizes=sizes, **keywords) < ops(model)["Transpose"]


def test_a_product_over_what_may_be_empty_does_not_become_a_conv_that_refuses_it():
    model = parse(
        """(float[2,3,h,5] x) => (float[2,7,?,5] y) { top = ReduceMax <keepdims = 0> (x, others)
        found = Greater(top, least) rows = Compress <axis = 2> (x, found)
        a = TO_LAST (rows) b = MatMul(a, k) y = TO_FIRST (b) }""",
        others=integers(0, 1, 3),
        least=np.float32(9),
        k=(3, 7),
    )
    assert left(model, rewrite_ops=True) == 0


def beside_a_pair(lines, inputs="", outputs="", **weights):
    return parse(
        f"""(float[2,3,4,5] x {inputs}) => (float[2,3,4,5] y {outputs})
        {{ a = TO_LAST (x) b = Relu(a) y = TO_FIRST (b) {lines} }}""",
        **weights,
    )


def test_a_size_that_grows_without_bound_is_simply_unknown():
    """Multiplied out, the last of these sizes would have about 2**60 terms."""
    lines = "s0 = Shape(v) " + " ".join(
        f"p{i} = Add(s{i}, one) s{i + 1} = Mul(p{i}, s{i})" for i in range(60)
    )
    model = beside_a_pair(lines, ", float[t] v", ", int64[1] s60", one=integers(1))
    assert left(model, sizes=[{"t": 0}]) == 0


def test_folding_has_a_budget_for_the_whole_model(monkeypatch):
    monkeypatch.setattr("layoutopt.shapes.values._MAX_TOTAL_BYTES", 1 << 20)
    count, size = 300, 15_000
    lines = "s0 = ConstantOfShape(size) " + " ".join(f"s{i + 1} = Neg(s{i})" for i in range(count))
    model = beside_a_pair(lines, outputs=f", float[?] s{count}", size=integers(size))
    tracemalloc.start()
    try:
        result = layoutopt.optimize(model)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.report.after.transposes == 0
    assert peak < count * size * 4 / 2


@pytest.mark.parametrize("shape", [(0, 3_000_000_000), (1,) * 66])
def test_a_constant_that_numpy_cannot_handle_is_left_alone(shape):
    model = beside_a_pair(
        "cut = Slice(odd, zero, far, one) s = Shape(cut)",
        outputs=", int64[?] s",
        zero=integers(0),
        one=integers(1),
        far=integers(2**40),
    )
    model.graph.initializer.add(name="odd", data_type=1, dims=shape, float_data=[1] * min(shape))
    assert left(model) == 0


def test_a_constant_that_is_broadcast_at_run_time_is_not_stored():
    blocks = " ".join(
        f"""a{i} = TO_FIRST (x{i}) s{i} = Shape(a{i}) k{i} = Expand(g{i}, s{i})
        b{i} = Mul(a{i}, k{i}) x{i + 1} = TO_LAST (b{i})"""
        for i in range(8)
    )
    model = parse(
        f"(float[n,h,w,60] x0) => (float[n,h,w,70] y) {{ {blocks} y = MatMul(x8, k) }}",
        k=(60, 70),
        **{f"g{i}": (60, 1, 1) for i in range(8)},
    )
    result = layoutopt.optimize(model, input_shape={"x0": (1, 4, 6, 60)})
    assert result.report.after.transposes == 0
    assert result.model.ByteSize() < 1.05 * model.ByteSize()
    assert layoutopt.check(model, result.model)


def test_an_if_with_a_static_condition_hides_no_shape():
    """TorchScript leaves one in each `tile`. Its branches differ in length."""
    model = parse(
        """(float[n,3,4,5] x) => (float[n,9,8,5] y) {
            a = TO_LAST (x) s = Shape(a) rank = Size(s) four = Constant <value = int64 {4}> ()
            same = Equal(rank, four)
            repeats = If (same) <
                then_branch = yes () => (int64[?] p) { p = Identity(ones) },
                else_branch = no () => (int64[?] q) { q = Concat <axis = 0> (ones, ones) }>
            b = Tile(a, repeats) y = TO_FIRST (b) }""",
        ones=integers(1, 2, 1, 3),
    )
    assert left(model) == 0


def test_bytes_saved_in_one_region_pay_for_a_removal_in_another():
    merge = """p = Transpose <perm = [1, 2, 0]> (u) q = Transpose <perm = [1, 2, 0]> (v)
        z = Mul(p, q)"""
    inputs = "float[2,1,7] u, float[2,3,1] v"
    assert left(parse(f"({inputs}) => (float[3,7,2] z) {{ {merge} }}")) == 2
    report = optimized(beside_a_pair(merge, f", {inputs}", ", float[3,7,2] z")).report
    assert (report.after.transposes, report.proven) == (1, True)
    assert report.after.bytes_transposed < report.before.bytes_transposed

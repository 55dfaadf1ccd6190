"""The two layers that `explain` names, and its reasons."""

from pathlib import Path

import pytest

import layoutopt
from tools.explain.models import TO_FIRST, TO_LAST, between_pools, build, looped, pooled

EXPORTS = sorted(Path(__file__).parents[3].glob("fixtures/exports/*.onnx"))


def pins(explanation):
    return [(each.before.name, each.after.name) for each in explanation.transposes]


def test_the_walk_passes_free_layers_and_the_largest_comes_first():
    large, small = layoutopt.explain(pooled()).transposes
    assert (large.shape, large.perm, large.bytes) == ((2, 8, 10, 3), (0, 3, 1, 2), 1920)
    assert (large.before.kind, large.before.name, large.after.op) == ("input", "x", "MaxPool")
    assert (small.before.op, small.after.kind, small.after.name) == ("MaxPool", "output", "y")
    assert small.bytes == 480


@pytest.mark.parametrize(
    ("middle", "opset", "op", "reason"),
    [
        ("b = LayerNormalization(a, w)", 18, "LayerNormalization", "normalized axes last"),
        ("b = MatMul(a, square)", 18, "MatMul", "matrix axes last"),
        ("b = Softmax <axis = 3> (a)", 11, "Softmax", "before opset 13"),
        ("b = my.Odd(a)", 18, "my.Odd", "there is no rule for my.Odd"),
        ("b = RandomNormalLike(a)", 18, "RandomNormalLike", "storage order"),
    ],
)
def test_a_bound_layer_pins_both_its_transposes(middle, opset, op, reason):
    explanation = layoutopt.explain(between_pools(middle, opset, w=(3,), square=(3, 3)))
    assert sorted(pins(explanation)) == [("b", "y"), ("before", "b")]
    for each in explanation.transposes:
        pin = each.before if each.before.name == "b" else each.after
        assert pin.op == op
        assert reason in pin.reason


def test_a_matmul_that_only_sees_its_batch_axes_move_is_no_pin():
    model = build(
        """g (float[2,3,5,7] x) => (float[3,2,5,4] y) {
        t = Transpose <perm = [1, 0, 2, 3]> (x)
        product = MatMul(t, w)
        y = Relu(product) }""",
        w=(7, 4),
    )
    assert pins(layoutopt.explain(model, target="fewest")) == [("x", "y")]


def test_a_reshape_that_cuts_across_moved_axes_is_a_pin():
    model = build(f"""g (float[2,3,5,7] x) => (float[3,70] y) {{
        t = {TO_LAST}(x)
        shape = Constant <value_ints = [3, 70]> ()
        y = Reshape(t, shape) }}""")
    (left,) = layoutopt.explain(model).transposes
    assert left.after.op == "Reshape"
    assert "across the axes that move" in left.after.reason


def test_a_layer_that_reads_both_layouts_is_a_pin():
    model = build("""g (float[4,4] x) => (float[4,4] y) {
        t = Transpose(x)
        y = Sub(x, t) }""")
    (left,) = layoutopt.explain(model).transposes
    assert left.before.name == "x"
    assert left.after.name == "y"


def test_a_large_tied_weight_is_a_pin():
    model = build(
        """g (float[300,200] a, float[200,300] b) => (float[300,200] y, float[200,300] z) {
        y = Add(a, w)
        t = Transpose(w)
        z = Add(b, t) }""",
        w=(300, 200),
    )
    (left,) = layoutopt.explain(model).transposes
    assert (left.before.kind, left.before.name) == ("weight", "w")
    assert "twice" in left.before.reason


def test_the_walk_passes_a_quantized_group():
    model = build(f"""g (int8[2,5,7,3] x) => (float[2,3,5,7] y) <float s = {{0.1}}> {{
        real = DequantizeLinear(x, s)
        sum = Add(real, real)
        whole = QuantizeLinear(sum, s)
        t = {TO_FIRST}(whole)
        again = DequantizeLinear(t, s)
        y = MaxPool <kernel_shape = [1, 1]> (again) }}""")
    assert pins(layoutopt.explain(model)) == [("x", "y")]


def test_a_quantized_layer_is_not_rewritten():
    middle = """q = QuantizeLinear(a, s)
        real = DequantizeLinear(q, s)
        n = LayerNormalization(real, w)
        whole = QuantizeLinear(n, s)
        b = DequantizeLinear(whole, s)"""
    explanation = layoutopt.explain(between_pools(middle, w=(3,), s=()), rewrite_ops=True)
    assert sorted(pins(explanation)) == [("before", "n"), ("n", "y")]
    assert "quantized group stays whole" in explanation.transposes[0].after.reason


def test_an_excluded_transpose_says_so():
    explanation = layoutopt.explain(between_pools("b = Relu(a)"), exclude_op="Transpose")
    assert len(explanation.transposes) == 2
    assert all("--exclude-op" in each.note for each in explanation.transposes)


def test_bodies_and_functions_are_named():
    explanation = layoutopt.explain(looped())
    found = {each.scope: pair for each, pair in zip(explanation.transposes, pins(explanation))}
    assert found == {"the then_branch of If 'y'": ("n", "p"), "function my.Turn": ("x", "z")}


def test_a_model_that_is_left_alone_says_why():
    model = pooled()
    model.opset_import[0].version = 999
    explanation = layoutopt.explain(model)
    assert not explanation.proven
    assert ["opset 999" in each.note for each in explanation.transposes] == [True, True]
    assert "not proven to be the least" in str(explanation)


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
@pytest.mark.parametrize("rewrite_ops", [False, True])
def test_real_exports_have_a_cause_for_each_transpose(path, rewrite_ops):
    result = layoutopt.optimize(path, rewrite_ops=rewrite_ops)
    explanation = layoutopt.explain(path, rewrite_ops=rewrite_ops)
    assert len(explanation.transposes) == result.report.after.transposes
    assert sum(e.bytes for e in explanation.transposes) == result.report.after.bytes_transposed
    written = result.model.SerializeToString()
    for each in explanation.transposes:
        assert each.note is None
        assert each.before != each.after
        assert all(name.encode() in written for name in (each.name, each.before.name))

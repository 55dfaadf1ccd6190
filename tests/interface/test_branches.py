"""A branch that does not fit its data must not keep a result from loading."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from interface.networks import noise, parse, run
from layoutopt import OptionError, count_transposes, optimize

SQUEEZE = "u = Squeeze(flat, zero) p = Unsqueeze(u, zero)"
PRODUCT = "t = Transpose<perm=[1,2,0]>(flat) u = MatMul(t, single) p = Transpose<perm=[2,0,1]>(u)"
OLD_SQUEEZE = "u = Squeeze<axes=[0]>(flat) p = Unsqueeze<axes=[0]>(u)"

PLACES = {
    "graph": "y = CHOICE",
    "branch": """y = If(yes) <then_branch = a () => (float[] o) { o = CHOICE },
        else_branch = b () => (float[] other) { other = Abs(flat) }>""",
    "loop": """y = Loop(two, yes) <body = trip (int64 i, bool on) => (bool again, float[] o)
        { again = Identity(on) o = CHOICE }>""",
    "scan": """y = Scan <num_scan_inputs = 1,
        body = step (int64 e) => (float[] o) { o = CHOICE }> (rest)""",
}


def guarded(batch, branch=SQUEEZE, place="graph", condition="Equal(rows, one)", opset=18):
    """`branch` fits only a batch of 1, and Abs hides the batch from onnx's inference."""
    choice = f"""If(c) <then_branch = first () => (float[] p) {{ {branch} }},
        else_branch = second () => (float[] q) <float[1] k = {{3}}> {{ q = Mul(flat, k) }}>"""
    return parse(
        f"""(float[{batch},3,4,5] x, bool yes) => (float[?,3,4,5] z, float[] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] rest = {{12, 5}},
        int64 two = {{2}}> {{
        last = Transpose<perm=[0,2,3,1]>(x) r = Relu(last) z = Transpose<perm=[0,3,1,2]>(r)
        size = Shape(last) rows = Gather(size, zero) lead = Abs(rows)
        target = Concat<axis=0>(lead, rest) flat = Reshape(z, target) c = {condition}
        {PLACES[place].replace("CHOICE", choice)} }}""",
        opset,
        single=(1, 1),
    )


def assert_same(model, result, batch, **keywords):
    feeds = {"x": noise(batch, 3, 4, 5), "yes": np.array(True)}
    for optimizes in (False, True):
        for want, got in zip(run(model, **feeds), run(result.model, optimizes, **feeds)):
            assert got.shape == want.shape
            assert_allclose(got, want, rtol=1e-6)
    assert result.report.after.transposes == count_transposes(result.model)
    assert not optimize(result.model, **keywords).report.changed


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("branch", [SQUEEZE, PRODUCT])
@pytest.mark.parametrize("batch", [0, 1, 2])
def test_pinned_sizes_leave_the_branch_that_they_choose(place, branch, batch):
    model = guarded("n", branch, place)
    result = optimize(model, dim={"n": batch})
    assert_same(model, result, batch, dim={"n": batch})
    assert not result.report.warnings


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("branch", [SQUEEZE, PRODUCT])
def test_folding_a_shape_exposes_no_dead_branch(place, branch):
    model = guarded(2, branch, place)
    result = optimize(model)
    assert_same(model, result, 2)
    assert count_transposes(result.model) == 0


@pytest.mark.parametrize("branch", [OLD_SQUEEZE, "p = Concat<axis=0>(flat, flat)"])
@pytest.mark.parametrize(("batch", "flags"), [("n", {"dim": {"n": 2}}), (2, {})])
def test_before_opset_11_no_branches_of_two_shapes_are_left(branch, batch, flags):
    model = guarded(batch, branch, opset=10, condition="Less(rows_real, half)")
    extra = parse("() => () { rows_real = Cast<to=1>(rows) half = Constant<value=float{1.5}>() }")
    for node in extra.graph.node:
        model.graph.node.insert(5, node)
    assert_same(model, optimize(model, **flags), 2, **flags)


@pytest.mark.parametrize("place", PLACES)
def test_a_branch_that_a_caller_chooses_must_fit(place):
    with pytest.raises(OptionError, match="Squeeze node 'u' cannot run at the sizes given"):
        optimize(guarded("n", place=place, condition="Not(yes)"), dim={"n": 2})
    model = guarded(2, place=place, condition="Not(yes)")
    result = optimize(model)
    assert result.model == model
    assert "does not fit its data" in result.report.warnings[0]


def test_an_excluded_if_is_not_inlined():
    assert optimize(guarded(2), exclude_op="If").model == guarded(2)


def calling(calls):
    model = parse(
        f"""(float[n,3,4,5] x, bool yes) => (float[] y) {{ {calls} }}
        <domain: "my", opset_import: ["" : 18]> F (a) => (b) {{
        zero = Constant<value_ints=[0]>() one = Constant<value_ints=[1]>()
        size = Shape(a) rows = Gather(size, zero) c = Equal(rows, one) b = If(c) <
        then_branch = first () => (float[] p) {{ u = Squeeze(a, zero) p = Unsqueeze(u, zero) }},
        else_branch = second () => (float[] q) <float[1] k = {{3}}> {{ q = Mul(a, k) }}> }}"""
    )
    model.opset_import.add(domain="my", version=1)
    return model


def test_a_dead_branch_goes_from_a_function():
    model = calling("y = my.F(x)")
    assert_same(model, optimize(model, dim={"n": 2}), 2, dim={"n": 2})


def test_a_branch_that_fits_only_some_calls_is_refused():
    model = calling("a = my.F(x) b = ReduceMax(a) y = my.F(b)")
    with pytest.raises(OptionError, match="Squeeze node 'u' cannot run"):
        optimize(model, dim={"n": 2})


def test_a_branch_may_give_a_tensor_twice_or_a_constant_and_share_names_with_another():
    model = parse(
        """(float[n,3,4,5] x, bool yes) => (float[] a, float[] b, float[] k, float[] y)
        <int64[1] zero = {0}, int64[1] one = {1}> {
        size = Shape(x) rows = Gather(size, zero) c = Equal(rows, one) a, b, k = If(c) <
        then_branch = first () => (float[] p, float[] q, float[] r)
            { p = Squeeze(x, zero) q = Neg(x) r = Abs(x) },
        else_branch = second () => (float[] s, float[] s2, float[] w)
            { inner = Exp(x) s = Neg(inner) s2 = Identity(s) w = Constant<value=float[1]{7}>() }>
        y = If(yes) <then_branch = third () => (float[] v) { inner = Abs(a) v = Sqrt(inner) },
        else_branch = fourth () => (float[] z) { z = Neg(b) }> }"""
    )
    assert_same(model, optimize(model, dim={"n": 2}), 2, dim={"n": 2})

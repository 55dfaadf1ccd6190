import onnx
import pytest
from numpy.testing import assert_allclose

from interface.networks import dims, noise, parse, run
from layoutopt import OptionError, count_transposes, optimize


def two_inputs():
    return parse("(float[n,t,3] x, float[n,1,?] b) => (float[n,t,3] y) { y = Add(x, b) }")


def test_a_pinned_name_is_pinned_everywhere():
    model = two_inputs()
    graph = optimize(model, input_shape={"x": (2, 5, 3)}).model.graph
    assert list(map(dims, [*graph.input, *graph.output])) == [[2, 5, 3], [2, 1, 0], [2, 5, 3]]
    assert model == two_inputs()


def test_an_input_of_unknown_rank_takes_any_shape():
    model = parse("(float[] x) => (float[] y) { y = Relu(x) }")
    assert dims(optimize(model, input_shape={"x": (2, 5)}).model.graph.input[0]) == [2, 5]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1,)}, "no input 'z'; it has 'x', 'b'"),
        ({"x": (2, 5)}, "its rank is 3"),
        ({"x": (2, 5, 4)}, "axis 2 is fixed at 3"),
        ({"x": (2, -1, 3)}, "must hold sizes"),
    ],
)
def test_shapes_that_do_not_fit(shapes, message):
    with pytest.raises(OptionError, match=message):
        optimize(two_inputs(), input_shape=shapes)


def test_frozen_initializers_are_constants():
    model = parse(
        """(float[2,3,4] x, float[4,2,3] w) => (float[2,3,4] y) {
            t = Transpose<perm=[1,2,0]>(w)
            y = Mul(x, t)
        }""",
        w=(4, 2, 3),
    )
    frozen, x = optimize(model, freeze_initializers=True).model, noise(2, 3, 4)
    assert (count_transposes(optimize(model).model), count_transposes(frozen)) == (1, 0)
    assert [info.name for info in frozen.graph.input] == ["x"]
    assert_allclose(run(frozen, x=x)[0], run(model, x=x)[0])


def cached():
    return parse(
        """(float[n,t,3] x, float[n,p,3] past_0, float[n,p,3] past_1) => (float[n,t,3] y)
        { y = Concat <axis = 1> (past_0, past_1, x) }"""
    )


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"dim": {"n": 2, "p": 0}}, [[2, "t", 3], [2, 0, 3], [2, 0, 3]]),
        ({"input_shape": {"past*": (None, 7, None)}}, [["n", "t", 3], ["n", 7, 3], ["n", 7, 3]]),
        (
            {"input_shape": {"past_1": (2, 4, 3), "past*": (2, 7, 3)}, "dim": {"t": 5}},
            [[2, 5, 3], [2, 7, 3], [2, 4, 3]],
        ),
    ],
)
def test_dims_are_pinned_by_name_and_by_glob(keywords, expected):
    assert list(map(dims, optimize(cached(), **keywords).model.graph.input)) == expected


def test_an_output_that_only_shares_a_name_gets_its_real_size():
    after = optimize(cached(), dim={"n": 2, "t": 5, "p": 4}).model
    assert dims(after.graph.output[0]) == [2, 13, 3]
    onnx.checker.check_model(after, full_check=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dim": {"batch": 1}}, "no dim 'batch'; it has 'n', 't', 'p'"),
        ({"dim": {"n": -1}}, "each name to a size"),
        ({"dim": ["n"]}, "each name to a size"),
        ({"input_shape": {"cache*": (1, 2, 3)}}, r"no input 'cache\*'"),
    ],
)
def test_names_and_globs_that_do_not_fit(keywords, message):
    with pytest.raises(OptionError, match=message):
        optimize(cached(), **keywords)


def test_sizes_at_which_the_model_cannot_run_get_a_warning():
    report = optimize(two_inputs(), dim={"n": 2}, input_shape={"b": [5, 1, 3]}).report
    assert report.warnings == ("the model cannot run at the sizes given",)


@pytest.mark.parametrize(("size", "fits"), [(2, True), (5, False)])
def test_sizes_that_a_branch_cannot_take_get_a_warning(size, fits):
    """The original runs at any size while that branch is not taken. Pinned, it does not load."""
    model = parse(
        """(float[n,3] x, bool c) => (float[n,3] y) { y = If(c) <
        then_branch = any_size () => (float[n,3] r) { r = Relu(x) },
        else_branch = two_rows () => (float[n,3] s) {
            k = Constant <value = float[2,3] {1, 2, 3, 4, 5, 6}> () s = Add(x, k) }> }"""
    )
    warnings = optimize(model, dim={"n": size}).report.warnings
    assert ["a branch or body does not fit" in each for each in warnings] == [True] * (not fits)


@pytest.mark.parametrize("size", [1, 2])
def test_a_branch_that_the_sizes_rule_out_need_not_fit_them(size):
    """PyTorch writes this for `squeeze(0)`."""
    model = parse(
        """(float[n,3,5] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}> {
        shape = Shape(x) rows = Gather(shape, zero) single = Equal(rows, one)
        y = If(single) <
        then_branch = squeezed () => (float[3,5] r) { r = Squeeze(x, zero) },
        else_branch = whole () => (float[n,3,5] s) { s = Neg(x) }> }"""
    )
    result, x = optimize(model, dim={"n": size}), noise(size, 3, 5)
    assert run(result.model, x=x)[0].tolist() == run(model, x=x)[0].tolist()
    assert not result.report.warnings


def test_the_report_counts_nothing_in_a_branch_that_was_emptied():
    model = parse(
        """(float[n,3,5] x) => (float[] y) <int64[1] zero = {0}, bool single = {0}> {
        y = If(single) <
        then_branch = squeezed () => (float[5,3] t) { r = Squeeze(x, zero) t = Transpose(r) },
        else_branch = whole () => (float[n,3,5] s) { s = Neg(x) }> }"""
    )
    result = optimize(model, dim={"n": 2})
    assert (result.report.before.transposes, result.report.after.transposes) == (1, 0)
    assert count_transposes(result.model) == 0

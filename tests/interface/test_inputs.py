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


def test_sizes_at_which_the_model_cannot_run_are_refused():
    with pytest.raises(OptionError, match="Add node 'y' cannot run at the sizes given"):
        optimize(two_inputs(), dim={"n": 2}, input_shape={"b": [5, 1, 3]})


def test_a_size_that_an_inputs_default_does_not_have_is_refused():
    model = parse("(float[n,2] x, float[n,2] w) => (float[n,2] y) { y = Add(x, w) }", w=(1, 2))
    with pytest.raises(OptionError, match="would not load"):
        optimize(model, dim={"n": 3})


def test_a_dim_of_minus_one_is_no_size():
    model = parse(
        """(float[-1,3] x, float[-1,3] b) => (float[-1,3] y) <float[-1,3] r, float[-1,3] s>
        { r = Relu(x) s = Neg(b) y = Add(r, s) }"""
    )
    after, x = optimize(model, input_shape={"x": (4, 3)}).model, noise(4, 3)
    assert [info.name for info in after.graph.value_info] == ["s"]
    assert_allclose(run(after, x=x, b=x)[0], run(model, x=x, b=x)[0])


@pytest.mark.parametrize("flags", [{"dim": {"n": 2}}, {"permute": {"x": (1, 2, 0)}}, {"opset": 19}])
def test_a_flag_is_refused_for_a_model_that_must_stay_as_it_is(flags):
    model = two_inputs()
    model.training_info.add()
    with pytest.raises(OptionError, match="training steps"):
        optimize(model, **flags)

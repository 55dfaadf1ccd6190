import sys

import numpy as np
import onnx
import pytest

from interface.networks import keras_style, noise, parse
from layoutopt import ModelError, OptionError, RunError, check, optimize


def with_attribute(model, op, name, setting):
    """A copy with one attribute of the first `op` changed, and the tensor which that writes."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    node = next(node for node in copy.graph.node if node.op_type == op)
    next(a for a in node.attribute if a.name == name).CopyFrom(
        onnx.helper.make_attribute(name, setting)
    )
    return copy, node.output[0]


def unary(body, result="float[4,5]", **weights):
    return parse(f"(float[4,5] x) => ({result} y) {{ {body} }}", **weights)


def scaled(factor, dtype="float"):
    weight = np.array(factor, np.float32 if dtype == "float" else dtype)
    return parse(f"({dtype}[4,5] x) => ({dtype}[4,5] y) {{ y = Mul(x, k) }}", k=weight)


def test_equal_models_pass_at_two_sizes():
    model = keras_style()
    result = check(model, optimize(model).model)
    assert result
    assert (result.status, result.runtime, result.first_difference) == (
        "equal",
        "onnxruntime",
        None,
    )
    assert result.input_shapes == ({"x": (1, 192, 256, 3)}, {"x": (2, 96, 64, 3)})
    assert model == keras_style()


def test_the_errors_are_the_worst_of_their_kind():
    x = np.arange(1, 21, dtype=np.float32).reshape(4, 5)
    (output,) = check(scaled(1), scaled(1.5), inputs={"x": x}).outputs
    assert (output.status, output.max_abs_error, output.max_rel_error) == ("differs", 10, 0.5)


def test_the_seed_decides_the_inputs():
    first, again, other = (check(scaled(1), scaled(2), seed=seed) for seed in (3, 3, 4))
    assert first == again != other


@pytest.mark.parametrize("keywords", [{}, {"permute": {"x": (2, 0, 3, 1)}}])
def test_a_wrong_axis_is_traced_to_its_tensor_in_another_layout(keywords):
    model = parse(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y) {
            a = Transpose<perm=[0,2,3,1]>(x)
            b = Abs(a)
            c = Softmax<axis=3>(b)
            d = Sqrt(c)
            y = Transpose<perm=[0,3,1,2]>(d)
        }"""
    )
    right = optimize(model, **keywords).model
    (softmax,) = (node for node in right.graph.node if node.op_type == "Softmax")
    wrong, tensor = with_attribute(right, "Softmax", "axis", (softmax.attribute[0].i + 1) % 4)
    found = check(model, wrong).first_difference
    assert tensor != "c"
    assert (found.name, found.original, found.op) == (tensor, "c", "Softmax")
    assert check(wrong, model).first_difference.name == "c"


def test_a_wrong_perm_between_equal_sizes_is_traced():
    wrong, tensor = with_attribute(keras_style(), "Transpose", "perm", [0, 3, 2, 1])
    result = check(keras_style(), wrong, input_shape={"x": (1, 6, 6, 3)})
    assert result.first_difference.name == tensor


def test_a_fault_that_only_a_batch_shows():
    right = parse("(float[n,5] x) => (float[n,5] y) { y = Softmax<axis=1>(x) }")
    wrong = parse(
        """(float[n,5] x) => (float[n,5] y) {
            e = Exp(x)
            total = ReduceSum(e)
            y = Div(e, total)
        }"""
    )
    assert check(right, wrong, input_shape={"x": (1, 5)})
    assert check(right, wrong).status == "differs"


def test_a_changed_interface_is_followed_in_both_directions():
    model = keras_style()
    first = optimize(model, channels_first=True).model
    other = optimize(first, permute={"x": (2, 0, 3, 1)}).model
    assert (
        check(model, first) and check(first, model) and check(first, other) and check(model, other)
    )
    assert check(model, first, inputs={"x": noise(2, 6, 7, 3)})


def test_a_damaged_record_is_an_error():
    model = keras_style()
    model.metadata_props.add(key="layoutopt.interface", value='{"x": [0, 0]}')
    with pytest.raises(ModelError, match="does not map names to perms"):
        check(keras_style(), model)


def test_dims_that_the_second_model_pins_are_used():
    pinned = optimize(keras_style(), input_shape={"x": (2, 6, 7, 3)}, channels_first=True).model
    result = check(keras_style(), pinned)
    assert result
    assert result.input_shapes == ({"x": (2, 6, 7, 3)},)


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (unary("y = Transpose(x)", "float[5,4]"), "it is float32[5,4], not float32[4,5]"),
        (unary("y = Cast<to=11>(x)", "double[4,5]"), "it is float64"),
        (unary("r = Sqrt(x) y = Mul(r, r)"), "NaNs"),
        (parse("(float[4,5] x) => (float[4,5] z) { z = Identity(x) }"), "no output of that name"),
    ],
)
def test_other_ways_to_differ(wrong, reason):
    result = check(unary("y = Identity(x)"), wrong)
    assert result.status == "differs"
    assert reason in result.outputs[0].reason


@pytest.mark.parametrize(
    ("model", "keywords", "reason"),
    [
        (scaled(np.nan), {}, "all NaN"),
        (scaled(0), {}, "constant"),
        (unary("y = Identity(w)", w=(4, 5)), {}, "constant"),
        (scaled(1e-9), {}, "too small"),
        (scaled(1), {"atol": 10}, "too small"),
        (scaled(1), {"inputs": {"x": np.zeros((4, 5))}}, "constant"),
    ],
)
def test_a_check_that_could_not_fail_does_not_pass(model, keywords, reason):
    result = check(model, model, **keywords)
    assert not result
    assert result.status == "inconclusive"
    assert reason in str(result)


def test_one_blind_output_among_others_is_a_warning():
    model = parse("(float[4,5] x) => (float[4,5] y, int64[2] s) { y = Neg(x) s = Shape(x) }")
    result = check(model, model)
    assert result
    assert "output 's' proves nothing" in str(result)


def test_positive_inputs_are_tried_where_signed_ones_give_nan():
    model = unary("l = Log(x) y = MatMul(l, w)", w=(5, 5))
    assert check(model, model)


def test_default_tolerances_follow_the_scale_and_the_precision():
    assert check(scaled(1e-4), scaled(1.01e-4)).status == "differs"
    assert check(scaled(1e4), scaled(1.00001e4))
    assert check(scaled(1, "float16"), scaled(1.002, "float16"))
    assert check(scaled(1, "float16"), scaled(1.02, "float16")).status == "differs"


def test_the_callers_tolerances_win():
    assert check(scaled(1), scaled(1.01), rtol=0.02)
    assert check(scaled(1), scaled(1.01), atol=0.02)
    assert check(scaled(1), scaled(1.000001), rtol=0, atol=0).status == "differs"


def test_integers_strings_and_sequences_are_compared():
    for result, body in [
        ("int64[]", "y = ArgMax<axis=0>({})"),
        ("string[4,5]", "y = Cast<to=8>({})"),
        ("seq(float[])", "y = SplitToSequence({})"),
    ]:
        right, wrong = (unary("n = Neg(x) " + body.format(name), result) for name in "xn")
        assert (check(right, right).status, check(right, wrong).status) == ("equal", "differs")


def test_without_onnxruntime_the_reference_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    wrong, tensor = with_attribute(keras_style(), "Softmax", "axis", 2)
    small = {"input_shape": {"x": (2, 4, 5, 3)}}
    result = check(keras_style(), optimize(keras_style()).model, **small)
    assert result
    assert "onnx.reference" in str(result)
    assert check(keras_style(), wrong, **small).first_difference.name == tensor


def test_a_model_that_cannot_run_is_named():
    with pytest.raises(RunError, match="could not run the second model"):
        check(scaled(1), unary("y = Nonesuch(x)"))
    with pytest.raises(RunError, match=r"could not run the first model.*--inputs"):
        check(parse("(float[n] x) => (y) { y = Gather(x, far) }", far=np.array(10**9)), scaled(1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rtol": -1}, "rtol must be"),
        ({"atol": float("nan")}, "atol must be"),
        ({"seed": -1}, "seed"),
        ({"input_shape": {"z": (1,)}}, "it has 'x'"),
        ({"inputs": {}}, "lack an array named 'x'"),
        ({"inputs": {"x": noise(4, 5), "z": 1}}, "no input 'z'"),
        ({"inputs": {"x": noise(5, 4)}}, "axis 0 is fixed at 4"),
        ({"inputs": {"x": np.full((4, 5), "a")}}, "takes float32"),
        ({"inputs": {"x": noise(4, 5)}, "input_shape": {"x": (4, 5)}}, "cannot be used with"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(OptionError, match=message):
        check(scaled(1), scaled(1), **keywords)

"""The flags that made a model change nothing when they are given again."""

import itertools

import onnx
import pytest
from numpy.testing import assert_allclose

from interface.networks import dims, keras_style, noise, run
from layoutopt import OptionError, optimize
from layoutopt.cli.main import main

PINS = [
    {},
    {"dim": {"n": 2}},
    {"input_shape": {"x": (2, 6, 7, 3)}},
    {"input_shape": {"x": (None, None, 7, None)}, "dim": {"n": 2}},
]
LAYOUTS = [
    {},
    {"channels_first": True},
    {"channels_first": ["x"]},
    {"permute": {"x": (0, 3, 1, 2)}},
]
OTHERS = [{}, {"opset": 20, "freeze_initializers": True}]


@pytest.mark.parametrize("parts", [*itertools.product(PINS, LAYOUTS, OTHERS)], ids=str)
def test_a_second_run_changes_nothing(parts):
    model, flags = keras_style(), {name: each for part in parts for name, each in part.items()}
    model.graph.input.append(onnx.helper.make_tensor_value_info("gain", 1, [3]))
    once = optimize(model, **flags)
    twice = optimize(once.model, **flags)
    assert (once.report.changed, twice.report.changed) == (True, False)
    assert twice.model == once.model


def test_the_gate_passes_on_a_fresh_result(tmp_path):
    path, result = tmp_path / "model.onnx", str(tmp_path / "result.onnx")
    onnx.save(keras_style(), path)
    flags = ["--dim", "n=2", "--input-shape", "x:_,6,7,3", "--permute", "x:0,3,1,2"]
    assert main([str(path), "-o", result, *flags]) == 0
    assert main([result, "--fail-if-improvable", "--report", f"{result}.html", *flags]) == 0
    assert main([str(tmp_path), "--fail-if-improvable", *flags]) == 1
    path.unlink()
    assert main([str(tmp_path), "--fail-if-improvable", *flags]) == 0


def test_a_perm_is_not_applied_twice_in_a_row_and_others_still_compose():
    model, x = keras_style(), noise(2, 6, 7, 3)
    once = optimize(model, permute={"x": (0, 3, 1, 2)}).model
    assert "--permute" in optimize(once, permute={"x": (0, 3, 1, 2)}).report.warnings[0]
    undone = optimize(once, permute={"x": (0, 2, 3, 1)}).model
    again = optimize(undone, permute={"x": (0, 3, 1, 2)}).model
    assert_allclose(run(undone, x=x)[0], run(model, x=x)[0], atol=1e-5)
    assert dims(again.graph.input[0]) == ["n", 3, "h", "w"]


def test_other_flags_refer_to_the_model_as_it_is():
    once = optimize(keras_style(), dim={"n": 2}, channels_first=True).model
    with pytest.raises(OptionError, match="no dim 'n'"):
        optimize(once, dim={"n": 3})
    pinned = optimize(once, input_shape={"x": (2, 3, 6, 7)}).model
    assert dims(pinned.graph.input[0]) == [2, 3, 6, 7]


def test_a_dim_that_was_made_dynamic_again_is_pinned_again():
    once = optimize(keras_style(), dim={"n": 2}).model
    once.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert dims(optimize(once, dim={"n": 2}).model.graph.input[0])[0] == 2

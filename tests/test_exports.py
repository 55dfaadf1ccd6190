"""Real converter output, made by fixtures/exports/make.py."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import layoutopt

EXPORTS = Path(__file__).parent.parent / "fixtures" / "exports"

# Input shapes, then the most Transposes left by default and with rewrite_ops.
CASES = {
    "keras_convlstm": ([(2, 7, 6, 10, 3), (1, 2, 6, 10, 3)], 2, 1),
    "tf2onnx_raw": ([(2, 12, 20, 3), (7, 12, 20, 3)], 2, 1),
    "tflite_int8": ([(1, 12, 20, 3)], 2, 2),
    "torch_dynamo": ([(2, 3, 12, 20)], 2, 0),
    "torchscript_dynamic": ([(2, 3, 12, 20), (7, 3, 18, 8)], 2, 0),
}

pytestmark = [
    pytest.mark.parametrize("name", CASES),
    pytest.mark.parametrize("rewrite_ops", [False, True], ids=["default", "rewrite_ops"]),
]


@pytest.fixture
def original(name):
    return onnx.load(EXPORTS / f"{name}.onnx")


@pytest.fixture
def optimized(original, rewrite_ops):
    return layoutopt.optimize(original, rewrite_ops=rewrite_ops).model


def run(model, x):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {model.graph.input[0].name: x})


def test_outputs_are_equal(name, original, optimized):
    tolerance = 0.02 if "int8" in name else 1e-5  # one int8 step is 0.004 of the range
    for shape in CASES[name][0]:
        x = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        for want, got in zip(run(original, x), run(optimized, x), strict=True):
            assert np.ptp(want) > 0.01
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.ptp(want))


def test_transposes_left(name, rewrite_ops, original, optimized):
    _, by_default, rewritten = CASES[name]
    most = rewritten if rewrite_ops else by_default
    assert layoutopt.count_transposes(optimized) <= most < layoutopt.count_transposes(original)


def test_result_is_valid_and_keeps_the_interface(original, optimized):
    onnx.checker.check_model(optimized, full_check=True)
    assert optimized.graph.input == original.graph.input
    assert optimized.graph.output == original.graph.output
    assert optimized.opset_import == original.opset_import


def test_second_run_changes_nothing(rewrite_ops, optimized):
    again = layoutopt.optimize(optimized, rewrite_ops=rewrite_ops).model
    assert again.SerializeToString() == optimized.SerializeToString()

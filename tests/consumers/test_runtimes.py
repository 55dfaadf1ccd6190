"""Wherever a real runtime handles a model, it gives onnxruntime's numbers for the result too."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest

import layoutopt
from consumer import CONSUMERS, consume, pinned
from hazards import HAZARDS, tempted
from models import feeds_for, run

EXPORTS = Path(__file__).parents[2] / "fixtures" / "exports"
FIXTURES = {path.stem: path for path in sorted(EXPORTS.glob("*.onnx"))}
MODULES = {"opencv": ["cv2"], "mnn": ["_mnncengine"], "ncnn": ["ncnn", "pnnx"], "tract": ["tract"]}

# What each runtime fails on before layoutopt has touched it.
QUANTIZED = ["tflite_int8", "group-integer-reshapes", "shield-quantized-gemm"]
UNSUPPORTED = {
    "opencv": ["keras_convlstm", "tflite_int8"],
    "mnn": [*QUANTIZED, "keep-recurrent-transpose"],
    "ncnn": [*QUANTIZED, "keras_convlstm", "tf2onnx_raw"],
    "tract": ["keras_convlstm", "group-integer-reshapes"],
}

# Forms for each way to go wrong: other numbers, and a crash or an error.
FAULTS = [
    ("opencv", "nearest-resize-channels-last", "wrong numbers"),
    ("opencv", "shield-quantized-gemm", "opencv failed"),
    ("mnn", "gemm-transposes-first", "wrong numbers"),
    ("mnn", "linear-enlarge-channels-last", "mnn "),
    ("ncnn", "prelu-channels-last", "wrong numbers"),
    ("ncnn", "high-rank-transpose", "could not load"),
]


@cache
def sample(name):
    """The model at fixed sizes, its inputs, and its outputs in onnxruntime."""
    model = onnx.load(FIXTURES[name]) if name in FIXTURES else HAZARDS[name].model
    dims = model.graph.input[0].type.tensor_type.shape.dim
    feeds = feeds_for(model, {dim.dim_param: size for dim, size in zip(dims, (1, 4, 12, 20))})
    return pinned(model, feeds), feeds, run(model, feeds)


@cache
def result(name, target):
    return layoutopt.optimize(sample(name)[0], target=target).model.SerializeToString()


@cache
def fault(runtime, name, content):
    if missing := [module for module in MODULES[runtime] if not find_spec(module)]:
        pytest.skip(f"needs {missing[0]}")
    _, feeds, expected = sample(name)
    return consume(runtime, onnx.load_from_string(content), feeds, expected, timeout=60).fault


@pytest.mark.parametrize(
    ("runtime", "name"),
    [
        (runtime, name)
        for runtime in MODULES
        for name in (*FIXTURES, *HAZARDS)
        if name not in UNSUPPORTED[runtime]
    ],
)
def test_the_default_and_the_runtimes_own_target_give_the_same_numbers(runtime, name):
    assert fault(runtime, name, result(name, None)) == ""
    assert fault(runtime, name, result(name, CONSUMERS[runtime].target)) == ""


@pytest.mark.parametrize(("runtime", "trait", "symptom"), FAULTS)
def test_a_forbidden_form_would_have_been_caught(runtime, trait, symptom):
    assert symptom in fault(runtime, trait, tempted(trait).SerializeToString())

"""Hands a model to a real runtime or compiler, and judges its numbers against onnxruntime's."""

import atexit
import tempfile
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx

from layoutopt.files.load import Loaded
from layoutopt.runtimes.catalog import RUNTIMES, About
from layoutopt.runtimes.process import Refusal
from layoutopt.runtimes.runtime import Job, Runtime, pin

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = {"litert": "tflite", "litert-gpu": "tflite"}
ENVIRONMENTS |= {name: name for name in ("qnn", "rknn", "coreml")}
"""The folders that `install` makes. All other runtimes share the one named "runtimes"."""


class Consumer(NamedTuple):
    title: str
    target: str
    figure: str
    """The one that is compared. Lower is better."""
    meaning: str


CONSUMERS = {
    "qnn": Consumer("Qualcomm", "qnn", "traffic_bytes", "on-chip traffic"),
    "rknn": Consumer("Rockchip", "rknn", "traffic_bytes", "traffic"),
    "litert": Consumer("onnx2tf", "tflite", "layout_bytes", "bytes transposed"),
    "webgpu": Consumer("WebGPU", "webgpu", "layout_bytes", "bytes transposed"),
    "mnn": Consumer("MNN", "mnn", "layout_bytes", "bytes copied"),
    "ncnn": Consumer("ncnn", "ncnn", "layout_bytes", "bytes permuted"),
    "opencv": Consumer("OpenCV", "opencv", "layout_ops", "layout layers"),
    "tract": Consumer("tract", "portable", "layout_ops", "axis moves"),
}
"""By the names of their runtimes."""
NPUS = ("qnn", "rknn")
"""These only compile, so their figures are estimates and their numbers are not checked."""


@dataclass
class Outcome:
    figures: dict = field(default_factory=dict)
    fault: str = ""
    """Empty if the consumer took the model and, where it runs it, gave the expected numbers."""


def consume(name, model, feeds, expected, home=None, timeout=1200):
    """What a consumer makes of a model that should give `expected` for `feeds`.

    `home` is the folder that `install` filled. Without it, the consumer must be installed here.
    """
    runtime = opened(name, home)
    expected = dict(zip((value.name for value in model.graph.output), expected, strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(Path(scratch, "model.onnx"), feeds, timeout)
        onnx.save(pinned(model, feeds), job.model)
        try:
            results = runtime.run(job, like=expected) if "run" in runtime.abilities else {}
            figures = _figures(runtime.inspect(job))
        except Refusal as refusal:
            return Outcome(fault=str(refusal))
    # One flipped rounding step spreads through a quantized model.
    tolerance = 0.1 if any("Quantize" in node.op_type for node in model.graph.node) else 2e-3
    wrong = [name for name, got in results.items() if not _agree(got, expected[name], tolerance)]
    return Outcome(figures, f"wrong numbers in {wrong[0]}" if wrong else "")


def pinned(model, feeds):
    """A copy whose inputs have the sizes of `feeds`, as the converters and compilers need."""
    return pin(Loaded(deepcopy(model)), feeds).proto


def environment(runtime, home):
    """The interpreter that has a runtime, and the variables that it needs there."""
    variables = {}
    if runtime == "tract":
        variables["PYTHONPATH"] = str(HERE)
    if home and "gpu" in runtime:
        variables["VK_ICD_FILENAMES"] = str(next(home.glob("lavapipe/share/vulkan/icd.d/*.json")))
        variables["LD_LIBRARY_PATH"] = str(home / "lavapipe/lib")
    return home and home / ENVIRONMENTS.get(runtime, "runtimes") / "bin/python", variables


@cache
def opened(name, home):
    """A runtime that stays open until this process exits. tract's driver is in this folder."""
    python, variables = environment(name, home)
    tract = About("tract_driver:Tract", "portable", ("run", "kernels"), "tract", converts=True)
    with mock.patch.dict(RUNTIMES, tract=tract):
        runtime = Runtime(name, python=python, env=variables)
    atexit.register(runtime.close)
    return runtime


def _figures(found):
    if found.estimates:
        return {**found.estimates, "partitions": found.partitions, "on_cpu": list(found.refused)}
    if not found.kernels:
        return {}
    moves = [*(found.transposes or ()), *found.reorders]
    sizes = [kernel.bytes for kernel in moves]
    return {"layout_ops": len(moves)} | ({} if None in sizes else {"layout_bytes": sum(sizes)})


def _agree(got, want, tolerance):
    got, want = got.astype(float), want.astype(float)
    slack = tolerance * np.abs(want).max(initial=0)
    return got.shape == want.shape and np.allclose(got, want, rtol=0, atol=slack)

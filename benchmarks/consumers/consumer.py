"""Hands a model to a real runtime or compiler, in a process of its own since they may crash."""

import atexit
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import drivers

HERE = Path(__file__).resolve().parent


class Consumer(NamedTuple):
    title: str
    environment: str
    """Its folder among those that `install` makes."""
    target: str
    figure: str
    """The one that is compared. Lower is better."""
    meaning: str


CONSUMERS = {
    "qnn": Consumer("Qualcomm", "qnn", "qnn", "traffic_bytes", "on-chip traffic"),
    "rknn": Consumer("Rockchip", "rknn", "rknn", "traffic_bytes", "traffic"),
    "onnx2tf": Consumer("onnx2tf", "tflite", "tflite", "layout_bytes", "bytes transposed"),
    "webgpu": Consumer("WebGPU", "runtimes", "webgpu", "layout_bytes", "bytes transposed"),
    "mnn": Consumer("MNN", "runtimes", "mnn", "layout_bytes", "bytes copied"),
    "ncnn": Consumer("ncnn", "runtimes", "ncnn", "layout_bytes", "bytes permuted"),
    "opencv": Consumer("OpenCV", "runtimes", "opencv", "layout_ops", "layout layers"),
    "tract": Consumer("tract", "runtimes", "portable", "layout_ops", "axis moves"),
}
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
    outputs = [value.name for value in model.graph.output]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        onnx.save(pinned(model, feeds), folder / drivers.MODEL)
        np.savez(folder / drivers.INPUTS, *feeds.values())
        job = {"inputs": list(feeds), "outputs": outputs, "timeout": timeout}
        (folder / drivers.JOB).write_text(json.dumps(job))
        if fault := _run_job(_driver(name, home), folder):
            return Outcome(fault=fault)
        figures = json.loads((folder / drivers.FIGURES).read_text())
        if name in NPUS:
            return Outcome(figures)
        with np.load(folder / drivers.OUTPUTS) as saved:
            results = list(saved.values())
    # One flipped rounding step spreads through a quantized model.
    tolerance = 0.1 if any("Quantize" in node.op_type for node in model.graph.node) else 2e-3
    for output, got, want in zip(outputs, results, expected, strict=True):
        may_be_turned = name == "onnx2tf" and got.ndim > 2  # it makes outputs channels-last too
        readings = [got, np.moveaxis(got, -1, 1)] if may_be_turned else [got]
        if not any(_agree(each, want, tolerance) for each in readings):
            return Outcome(figures, f"wrong numbers in {output}")
    return Outcome(figures)


def pinned(model, feeds):
    """A copy whose inputs have the sizes of `feeds`, as the converters and compilers need."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph, sizes = copy.graph, {}
    for value in graph.input:
        for dim, size in zip(_dims(value), np.shape(feeds.get(value.name))):
            if dim.dim_param:
                sizes[dim.dim_param] = size
            dim.dim_value = size
    for value in (*graph.value_info, *graph.output):
        for dim in _dims(value):
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return copy


def _dims(value):
    return value.type.tensor_type.shape.dim


@cache
def _driver(name, home):
    """The process that serves a consumer, until this one exits."""
    python = home / CONSUMERS[name].environment / "bin/python" if home else Path(sys.executable)
    variables = os.environ | {
        "OMP_NUM_THREADS": "1",  # threads do not survive a fork
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": str(HERE),
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",  # onnx2tf calls other programs
    }
    if name == "webgpu":
        variables["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        if home and (vulkan := next(home.glob("lavapipe/share/vulkan/icd.d/*.json"), None)):
            variables["VK_ICD_FILENAMES"] = str(vulkan)
            variables["LD_LIBRARY_PATH"] = str(home / "lavapipe/lib")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([python, "-m", "drivers", name], cwd=HERE, env=variables, **pipes)
    atexit.register(process.communicate)
    return process


def _run_job(driver, folder):
    """Returns what went wrong, if anything did."""
    print(folder, file=driver.stdin, flush=True)
    if not (answer := driver.stdout.readline()):
        raise RuntimeError(f"{driver.args[0]} cannot import {driver.args[-1]}; is it installed?")
    if (code := int(answer)) <= 0:
        return {0: "", -signal.SIGALRM: "timed out"}.get(code, f"crashed with signal {-code}")
    printed = (folder / drivers.LOG).read_text(errors="replace")
    errors = re.findall(r"^[\w.]*(?:[Ee]rror|Exception|Fail)\w*: .*", printed, re.MULTILINE)
    return errors[-1][:200] if errors else f"exit code {code}"


def _agree(got, want, tolerance):
    got, want = (np.squeeze(each).astype(float) for each in (got, want))  # runtimes drop dims of 1
    slack = tolerance * np.abs(want).max(initial=0)
    return got.shape == want.shape and np.allclose(got, want, rtol=0, atol=slack)

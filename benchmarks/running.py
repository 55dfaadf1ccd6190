"""Run a model to see what it computes and moves, without any of layoutopt's own code."""

import json
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import common  # noqa: F401 (turns telemetry off, so it comes before onnxruntime)

# isort: split
import onnxruntime as ort

ort.set_default_logger_severity(4)
ort.disable_telemetry_events()

DYNAMIC_SIZE = 128


@dataclass
class Observation:
    outputs: list
    transposes: int
    bytes_moved: int
    tolerance: float
    """The error that reordered sums can cause, as a share of an output's range."""


def feeds_for(path):
    """The inputs in NAME.npz, or else seeded random ones with a batch of 1."""
    if (saved := path.with_suffix(".npz")).exists():
        return dict(np.load(saved))
    graph = onnx.load(path, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    rng = np.random.default_rng(0)
    feeds = {}
    for value in graph.input:
        if value.name in weights:
            continue
        tensor = value.type.tensor_type
        shape = [
            dim.dim_value if dim.dim_value > 0 else DYNAMIC_SIZE if axis else 1
            for axis, dim in enumerate(tensor.shape.dim)
        ]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = rng.uniform(-1, 1, shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[value.name] = np.asarray(data, dtype)
    return feeds


def open_session(path, level, **settings):
    """A single-threaded onnxruntime session. `level` is such as "DISABLE_ALL"."""
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    options.intra_op_num_threads = 1
    for name, value in settings.items():
        setattr(options, name, value)
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def count_ops(model):
    counts = Counter()
    pending = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            counts[node.op_type] += 1
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return counts


def observe(path, feeds):
    """Run the file as written. Bytes come from the profiler, so a loop's count on every turn."""
    with tempfile.TemporaryDirectory() as scratch:
        session = open_session(
            path, "DISABLE_ALL", enable_profiling=True, profile_file_prefix=f"{scratch}/profile"
        )
        outputs = session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event.get("args", {}) for event in events]
    moved = sum(int(k.get("output_size", 0)) for k in kernels if k.get("op_name") == "Transpose")
    model = onnx.load(path, load_external_data=False)
    ops = count_ops(model)
    # One flipped rounding step spreads through a quantized or half-precision model.
    coarse = any("Quantize" in op for op in ops) or any(
        tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer
    )
    return Observation(outputs, ops["Transpose"], moved, 0.1 if coarse else 1e-3)


def verify(original, optimized):
    """Raise ValueError unless two observations have equal outputs."""
    for index, (want, got) in enumerate(zip(original.outputs, optimized.outputs, strict=True)):
        if (want.dtype, want.shape) != (got.dtype, got.shape):
            raise ValueError(f"output {index} changed its type or shape")
        want, got = want.astype(np.float64), got.astype(np.float64)
        finite = want[np.isfinite(want)]
        spread = (np.ptp(finite) or np.abs(finite).max()) if finite.size else 0
        if not np.allclose(got, want, rtol=0, atol=original.tolerance * spread, equal_nan=True):
            error = np.abs(got - want).max()
            raise ValueError(f"output {index} differs by {error:.2g}, on a range of {spread:.2g}")

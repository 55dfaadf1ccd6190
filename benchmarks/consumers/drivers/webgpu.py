"""onnxruntime's WebGPU provider. Its profile shows the Transposes that ran, its own included."""

import json
from pathlib import Path

import onnxruntime as ort
import onnxruntime_ep_webgpu as provider

from drivers import layout_work
from drivers.plugin import open_session


def run(feeds, output_names):
    name, options = provider.get_ep_name(), ort.SessionOptions()
    options.enable_profiling = True
    session = open_session(name, provider.get_library_path(), options, {})
    outputs = session.run(output_names, feeds)
    profile = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event["args"] for event in profile if "provider" in event.get("args", {})]
    if name not in {kernel["provider"] for kernel in kernels}:
        raise RuntimeError("the whole model ran on the CPU")
    transposes = [kernel for kernel in kernels if kernel["op_name"] == "Transpose"]
    return outputs, layout_work([int(kernel["output_size"]) for kernel in transposes])

"""Qualcomm's compiler, for a Snapdragon 8 Gen 3 in float16. Nothing is run.

The traffic is the compiler's own account of its program, so it leaves out the ops on the CPU.
"""

import re
from pathlib import Path

import onnx
import onnxruntime as ort
import onnxruntime_qnn as provider

from drivers.plugin import open_session

COMPILED = "compiled.onnx"
SETTINGS = {
    "backend_path": provider.get_qnn_htp_path(),
    "htp_arch": "75",
    "soc_model": "57",
    "enable_htp_fp16_precision": "1",
    "htp_graph_finalization_optimization_mode": "3",
    "offload_graph_io_quantization": "0",
    # Tracing leaves a schematic of each partition, with every kernel's traffic.
    "profiling_file_path": "trace.csv",
    "profiling_level": "optrace",
}


def run(feeds, output_names):
    options = ort.SessionOptions()
    for key, value in {"ep.context_enable": "1", "ep.context_file_path": COMPILED}.items():
        options.add_session_config_entry(key, value)
    open_session(provider.EP_NAME, provider.get_library_path(), options, SETTINGS)
    kernels = [row for path in Path().glob("*_schematic.bin") for row in traffic(path)]
    if not kernels:
        raise RuntimeError("no part of the model was compiled for the NPU")
    ops = [node.op_type for node in onnx.load(COMPILED).graph.node]
    memory_read, memory_written, chip_read, chip_written = map(sum, zip(*kernels))
    return None, {
        "traffic_bytes": chip_read + chip_written,
        "memory_bytes": memory_read + memory_written,
        "partitions": ops.count("EPContext"),
        "on_cpu": [op for op in ops if op != "EPContext"],
    }


def traffic(schematic):
    """For each kernel of the final program: bytes read and written off the chip, then on it."""
    final = schematic.read_bytes().split(b"graph_after_optimization", 1)[1]
    rows = re.findall(rb'"opid" : 0x\w+' + rb"\D+(\d+)" * 4, final)
    return [[int(count) for count in row] for row in rows]

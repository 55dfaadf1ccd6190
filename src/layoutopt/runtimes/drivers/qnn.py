"""Qualcomm's compiler, for a Snapdragon 8 Gen 3 in float16. Nothing is run."""

import json
import math
import re
from pathlib import Path

import onnx
import onnxruntime as ort
import onnxruntime_qnn as plugin

from layoutopt.runtimes.drivers import Driver, Inspection, Kernel
from layoutopt.runtimes.drivers.ort import plugin_session

ort.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())

_SETTINGS = {
    "backend_path": plugin.get_qnn_htp_path(),
    "htp_arch": "75",
    "soc_model": "57",
    "enable_htp_fp16_precision": "1",
    "htp_graph_finalization_optimization_mode": "3",
    "offload_graph_io_quantization": "0",
    # For each partition, these leave the graph that QNN was given and a schematic of its program.
    "dump_json_qnn_graph": "1",
    "json_qnn_graph_dir": ".",
    "profiling_file_path": "trace.csv",
    "profiling_level": "optrace",
}
_MOVES = r"(?i)(0x\w+): \{\s*'operation':'[^']*(?:transpose|reshape|forceformat)"


class Qnn(Driver):
    version = plugin.__version__

    def load(self) -> None:
        options = ort.SessionOptions()
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", "compiled.onnx")
        plugin_session(plugin.EP_NAME, self.path, options, _SETTINGS)
        if not Path("compiled.onnx").exists():
            raise RuntimeError("no part of the model was compiled for the NPU")

    def inspect(self) -> Inspection:
        kernels = []
        for path in Path().glob("QNN*[0-9].json"):
            graph = json.loads(path.read_bytes())["graph"]
            for name, node in graph["nodes"].items():
                tensor = graph["tensors"][node["output_names"][0]]
                bits = int(f"{tensor['data_type']:04x}"[2:])  # such as 0x0232 for float32
                kernels.append(Kernel(node["type"], name, math.prod(tensor["dims"]) * bits // 8))
        found = Inspection.of(kernels, "Transpose")
        found.refused = [node.op_type for node in onnx.load("compiled.onnx").graph.node]
        found.partitions = found.refused.count("EPContext")
        found.refused = [op for op in found.refused if op != "EPContext"]
        found.cpu_ops = len(found.refused)
        found.estimates = totals = {"traffic_bytes": 0, "layout_bytes": 0, "ddr_bytes": 0}
        for path in Path().glob("*_schematic.bin"):
            program = path.read_text(errors="replace").split("graph_after_optimization", 1)[1]
            moves = set(re.findall(_MOVES, program))
            for op, *counts in re.findall(r'"opid" : (0x\w+)' + 4 * r"\D+(\d+)", program):
                ddr_read, ddr_written, read, written = map(int, counts)
                totals["ddr_bytes"] += ddr_read + ddr_written
                totals["traffic_bytes"] += read + written
                totals["layout_bytes"] += read + written if op in moves else 0
        return found

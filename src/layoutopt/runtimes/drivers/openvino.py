"""OpenVINO on the CPU, in float32."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from layoutopt.runtimes.drivers import Arrays, Driver, Inspection, Kernel

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then sends none
openvino = import_module("openvino")


class OpenVino(Driver):
    version = openvino.__version__.split("-")[0]

    def load(self) -> None:
        self.request = self._compiled(profiles=False).create_infer_request()

    def _compiled(self, profiles: bool) -> Any:
        config = {"INFERENCE_NUM_THREADS": self.threads, "INFERENCE_PRECISION_HINT": "f32"}
        return openvino.Core().compile_model(self.path, "CPU", config | {"PERF_COUNT": profiles})

    def run(self, feeds: Arrays) -> Any:
        """OpenVINO 2026.5 renames inputs, but keeps their order."""
        return self.request.infer(list(feeds.values())).to_tuple()

    def inspect(self) -> Inspection:
        compiled = self._compiled(profiles=True)
        request, totals = compiled.create_infer_request(), []
        for runs in range(1, 15):  # a counter holds the mean so far, which one slow run spoils
            request.infer(list(self.feeds.values()))
            totals.append([runs * row.real_time.total_seconds() for row in request.profiling_info])
        seconds = np.quantile(np.diff(totals, axis=0), 0.2, axis=0).clip(0)
        ops = {op.friendly_name for op in compiled.get_runtime_model().get_ops()}
        kernels = [
            Kernel(row.node_type, row.node_name, cost=1000 * float(taken))
            for row, taken in zip(request.profiling_info, seconds)
            # A kernel that takes less than a microsecond is said not to have run.
            if row.status == row.Status.EXECUTED
            or (row.node_type == "Transpose" and row.node_name in ops)
        ]
        return Inspection.of(kernels, "Transpose", "Reorder")

"""onnxruntime, on the CPU or with any provider that it was built with."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from layoutopt.runtimes.drivers import Arrays, Driver, Inspection, Kernel

ort.disable_telemetry_events()
ort.set_default_logger_severity(3)  # some kernels warn past the session's own logger

_CPU = "CPUExecutionProvider"
_NOT_KERNELS = ("If", "Loop", "Scan", "MemcpyFromHost", "MemcpyToHost")


class OnnxRuntime(Driver):
    version = ort.__version__

    def load(self) -> None:
        options = self.options()
        if self.mode == "as written":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_mem_reuse = False  # it takes dims of one name to be equal
        if self.mode == "precise":  # else fused kernels quantize floats, and saturate on some x64
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self.session = self.open(options)
        except (errors.Fail, errors.RuntimeException):
            if self.mode != "precise":  # which fails on a zero point that weights share
                raise
            options.add_session_config_entry("session.x64quantprecision", "0")
            self.session = self.open(options, disabled_optimizers=["QDQSelectorActionTransformer"])

    def options(self) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, self.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    def open(self, options: Any, **keywords: Any) -> Any:
        model: str | bytes = self.path
        if self.data_folder:
            model = Path(self.path).read_bytes()
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, self.data_folder)
        name, settings = _provider(self.provider or "CPU")
        providers = [(name, settings)]
        session = ort.InferenceSession(model, options, providers, enable_fallback=False, **keywords)
        if name not in session.get_providers():
            raise RuntimeError(f"{name} did not start; are its libraries and a device there?")
        return session

    def run(self, feeds: Arrays) -> Any:
        """The outputs come back to the CPU, so this waits until a device has finished."""
        return self.session.run(self.outputs, feeds)

    def inspect(self) -> Inspection:
        """Takes each kernel's fastest run. A device works ahead, so its kernels have no time."""
        options, runs = self.options(), 1 if self.provider else 8
        options.enable_profiling = True
        session, by_node = self.open(options), defaultdict(list)
        for _ in range(runs):
            session.run(self.outputs, self.feeds)
        for event in json.loads(Path(session.end_profiling()).read_text(encoding="utf-8")):
            if "provider" in (about := event.get("args", {})):
                by_node[event["name"].removesuffix("_kernel_time"), about["op_name"]].append(event)
        kernels, places = [], []
        for (name, op), events in by_node.items():
            ms = None if self.provider else min(event["dur"] for event in events) / 1000
            for event in events[::runs] if op not in _NOT_KERNELS else ():  # a loop repeats some
                kernels.append(Kernel(op, name, int(event["args"]["output_size"]), ms))
                places.append((op, event["args"]["provider"] == _CPU))
        found = Inspection.of(kernels, "Transpose", "ReorderInput", "ReorderOutput")
        return found.place(places) if self.provider else found


def _provider(text: str) -> tuple[str, dict[str, str]]:
    """Reads a name and its settings, such as ``CUDA`` or ``CUDA,prefer_nhwc=1``."""
    name, *settings = text.split(",")
    known = [each.removesuffix("ExecutionProvider") for each in ort.get_available_providers()]
    for each in known:
        if each.lower() == name.lower().removesuffix("executionprovider"):
            if each in ("CUDA", "Tensorrt"):
                ort.preload_dlls()  # finds the libraries that pip installed
            return f"{each}ExecutionProvider", dict(one.partition("=")[::2] for one in settings)
    raise RuntimeError(f"it has no provider {name!r}, only {', '.join(known)}")


def plugin_session(name: str, path: str, options: Any, settings: dict[str, str]) -> Any:
    """A session on a provider that was registered as a library of its own."""
    if not (devices := [each for each in ort.get_ep_devices() if each.ep_name == name]):
        raise RuntimeError(f"{name} found no device")
    options.add_provider_for_devices(devices[:1], settings)
    return ort.InferenceSession(path, options, enable_fallback=False)

"""A process that holds the sessions of a runtime, so that a crash of the runtime ends only this.

It is run as a script, and imports nothing of layoutopt. Requests and answers are pickles.
"""

import os
import pickle
import signal
import statistics
import sys
import time
from functools import partial
from importlib import import_module
from typing import Any


def _onnxruntime(model: bytes | str, folder: str | None = None, mode: str = "default") -> Any:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(3)  # some kernels warn past the session's own logger
    options = onnxruntime.SessionOptions()
    if mode == "as written":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False  # it takes dims of one name to be equal
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if folder is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, folder)
    start = partial(
        onnxruntime.InferenceSession, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    if mode == "precise":  # else fused kernels quantize floats, and saturate on x64 without VNNI
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            return start(model, options)
        except (errors.Fail, errors.RuntimeException):  # on a zero point that weights share
            options.add_session_config_entry("session.x64quantprecision", "0")
            return start(model, options, disabled_optimizers=["QDQSelectorActionTransformer"])
    return start(model, options)


class _Stopwatch:
    """A model as a user would load it, with all of the runtime's own optimizations."""

    def __init__(self, runtime: str, path: str) -> None:
        if runtime == "openvino":
            sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then sends none
            compiled = import_module("openvino").Core().compile_model(path, "CPU")
            self.infer = compiled.create_infer_request().infer
        else:
            self.infer = partial(_onnxruntime(path).run, None)

    def run(self, feeds: dict[str, Any], seconds: float) -> float:
        """The median milliseconds of the runs that fit in `seconds`, or of just one."""
        times = list[float]()
        while not times or sum(times) < seconds:
            start = time.perf_counter()
            self.infer(feeds)
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)


_SESSIONS: dict[str, Any] = {"plain": _onnxruntime, "timed": _Stopwatch}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the runtime prints must not end up among the answers
    sessions: dict[int, Any] = {}
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        number, closed, arguments = pickle.load(requests)
        for each in closed:
            sessions.pop(each, None)
        result = error = None
        try:
            if number in sessions:
                result = sessions[number].run(*arguments)
            else:
                sessions[number] = _SESSIONS[arguments[0]](*arguments[1:])
        except Exception as caught:  # the runtime has no base class for its errors
            error = str(caught) or type(caught).__name__
        pickle.dump((result, error), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    main()

"""A process that holds onnxruntime sessions, so that a crash of the runtime ends only this.

It is run as a script, and imports nothing of layoutopt. Requests and answers are pickles.
"""

import os
import pickle
import signal
from typing import Any


def _open(serialized: bytes, folder: str | None) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(3)  # some kernels warn past the session's own logger
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if folder is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, folder)
    return onnxruntime.InferenceSession(
        serialized, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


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
                sessions[number] = _open(*arguments)
        except Exception as caught:  # the runtime has no base class for its errors
            error = str(caught) or type(caught).__name__
        pickle.dump((result, error), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    main()

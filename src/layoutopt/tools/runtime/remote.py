"""An onnxruntime session in the worker process. One worker serves all, until it dies."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

from layoutopt.errors import RunError

Mode = Literal["as written", "default", "precise"]
"""onnxruntime's optimizer is off, on, or on without the kernels that trade precision for speed."""


class Worker:
    def __init__(self, runtime: str = "onnxruntime") -> None:
        self.runtime = runtime
        self.owner, self.closed = os.getpid(), list[int]()
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "ORT_DISABLE_TELEMETRY": "1",
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            },
        )
        atexit.register(self.stop)

    @property
    def is_alive(self) -> bool:
        return self.owner == os.getpid() and self.process.poll() is None

    def ask(self, number: int, *arguments: object) -> Any:
        requests, answers = self.process.stdin, self.process.stdout
        assert requests is not None and answers is not None
        closed = [self.closed.pop() for _ in range(len(self.closed))]
        try:
            pickle.dump((number, closed, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            result, error = pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = self.process.wait()
            self.stop()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise RunError(f"{self.runtime} crashed ({cause})") from None
        except BaseException:  # such as Ctrl-C, after which questions and answers are out of step
            self.stop()
            raise
        if error is not None:
            raise RunError(error)
        return result

    def stop(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            with suppress(OSError), self.process:
                pass


_worker: Worker | None = None
_lock, _numbers = threading.Lock(), count()


class RemoteSession:
    """Raises RunError if the runtime refuses the model, fails or crashes."""

    def __init__(self, serialized: bytes, folder: Path | None, mode: Mode) -> None:
        global _worker
        with _lock:
            if _worker is None or not _worker.is_alive:
                _worker = Worker()
            self.worker, self.number = _worker, next(_numbers)
            self.worker.ask(self.number, "plain", serialized, folder and str(folder), mode)
        weakref.finalize(self, self.worker.closed.append, self.number)

    def __call__(self, names: list[str], feeds: dict[str, Any]) -> list[Any]:
        with _lock:
            results: list[Any] = self.worker.ask(self.number, names, feeds)
        return results

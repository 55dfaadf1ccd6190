"""A runtime or compiler in a worker process, which is started anew after a crash or a hang."""

from __future__ import annotations

import os
import pickle
import shutil
import statistics
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, cast

import numpy as np

from layoutopt.errors import OptionError
from layoutopt.files.load import Loaded, load
from layoutopt.files.save import save
from layoutopt.runtimes.catalog import RUNTIMES, target_for
from layoutopt.runtimes.drivers import Arrays, Inspection, send
from layoutopt.runtimes.process import Refusal, executable, guarded

_QUOTED = 200
_CPU_OP_SHARE = 0.25
"""An NPU's traffic leaves out the price of a trip to the CPU, so that alone would reward one."""


@dataclass(eq=False)
class Job:
    """A model file with its inputs. A runtime loads it once, and keeps it while the job lives."""

    model: Path
    feeds: Arrays = field(default_factory=dict)
    timeout: float = 600
    """The seconds that each step, such as loading or running, may take."""
    options: dict[str, Any] = field(default_factory=dict)
    """Fields of the `Driver`. With ``outputs`` among them, only the worker reads the file."""


class Runtime:
    """A context manager. Raises OptionError if the runtime is unknown or not installed.

    `provider` names one of onnxruntime's, `python` the interpreter of another environment, and
    `env` more variables for the worker. 0 `threads` are as many as there are cores. Each method
    raises Refusal if the runtime fails on a model, and can then be used again.
    """

    def __init__(
        self,
        name: str,
        provider: str | None = None,
        python: str | os.PathLike[str] | None = None,
        threads: int = 1,
        env: Mapping[str, str] | None = None,
    ) -> None:
        if name not in RUNTIMES:
            raise OptionError(f"the runtime must be one of {', '.join(RUNTIMES)}, not {name!r}")
        if provider and name != "onnxruntime":
            raise OptionError("--provider needs --runtime onnxruntime")
        self.name, self.about = name, RUNTIMES[name]
        self.python = executable(python or sys.executable)
        self.provider = None if str(provider).lower() == "cpu" else provider
        self.target = "portable" if self.provider else target_for(name)
        self.abilities = self.about.abilities + (("placement",) if self.provider else ())
        self.threads, self.version = threads, ""
        self._env = {
            **os.environ,
            "ORT_DISABLE_TELEMETRY": "1",
            "PATH": os.pathsep.join([os.path.dirname(self.python), *os.get_exec_path()]),
            "PYTHONPATH": "" if python else os.pathsep.join(filter(None, sys.path)),
            **(env or {}),
        }
        self._process: Popen[bytes] | None = None
        self._stack, self._lock = ExitStack(), threading.RLock()
        self._folders = weakref.WeakKeyDictionary[Job, str]()
        self._closed: list[str] = []

    def __enter__(self) -> Runtime:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process = None
        self._folders.clear()
        with suppress(BrokenPipeError):
            self._stack.close()

    def load(self, job: Job) -> None:
        """Converts and loads the job's model now. The other methods do so when they need to."""
        self._request(None, [job])

    def run(self, job: Job, feeds: Arrays | None = None, like: Arrays | None = None) -> Arrays:
        """The outputs by name, for the job's feeds or for others of the same shapes.

        Converters change the types and shapes of outputs. Given the expected ones as `like`,
        that is undone.
        """
        outputs: Arrays = self._request("run", [job], feeds or {})
        for name, expected in (like or {}).items():
            if isinstance(outputs.get(name), np.ndarray):
                outputs[name] = _conformed(outputs[name], expected, "litert" in self.name)
        return outputs

    def inspect(self, job: Job) -> Inspection:
        """What the runtime executes for the job, where, and at what cost."""
        return cast(Inspection, self._request("inspect", [job]))

    def times(self, jobs: Sequence[Job], seconds: float = 2) -> list[list[float]]:
        """Each job's milliseconds in each round. A round runs all jobs, in a shuffled order."""
        if "time" not in self.abilities:
            raise OptionError(f"{self.name} cannot time a model")
        return list(self._request("times", jobs, seconds))

    def cost(self, job: Job) -> float:
        """Milliseconds, or else the estimated traffic with a surcharge for each op on the CPU."""
        if "estimate" not in self.abilities:
            return statistics.median(self.times([job], 0.1)[0])
        found = self.inspect(job)
        return found.estimates["traffic_bytes"] * (1 + _CPU_OP_SHARE * (found.cpu_ops or 0))

    def _request(self, method: str | None, jobs: Sequence[Job], *arguments: object) -> Any:
        with self._lock:
            was_used = bool(self._process and (self._folders or self._closed))
            self._start()
            try:
                folders = [self._folders.get(job) or self._load(job) for job in jobs]
                return method and self._ask(jobs[0].timeout, method, folders, *arguments)
            except Refusal as refusal:
                if refusal.kind != "crashed" or not was_used:
                    raise
            # An earlier model may have corrupted the memory, so a new worker gets one more try.
            return self._request(method, jobs, *arguments)

    def _start(self) -> None:
        if self._process:
            return
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._scratch = Path(self._stack.enter_context(scratch)).absolute()
        log = self._stack.enter_context((self._scratch / "log").open("ab"))
        words = [self.python, str(Path(__file__).with_name("worker.py"))]
        env = {**self._env, "TMPDIR": str(self._scratch), "LAYOUTOPT_LOG": log.name}
        try:
            worker = guarded(words, env, stdin=PIPE, stdout=PIPE, stderr=log)
            self._process = process = self._stack.enter_context(worker)
            self._stack.enter_context(process.stdout)  # type: ignore[arg-type]
            self._stack.enter_context(process.stdin)  # type: ignore[arg-type]
            self.version = self._ask(120, "start", self.about.driver)
        except (Refusal, OSError) as error:
            self.close()
            raise OptionError(
                f"{self.name} is not installed for {self.python} ({error}); "
                f"run 'pip install {self.about.packages}', or name another --python"
            ) from None

    def _load(self, job: Job) -> str:
        folder, path = tempfile.mkdtemp(dir=self._scratch), Path(job.model).absolute()
        weakref.finalize(job, self._closed.append, folder)
        fields = {"feeds": job.feeds, "threads": self.threads, "provider": self.provider}
        if "outputs" not in job.options:
            loaded = load(path, lazy=True)
            graph = loaded.proto.graph
            # Most runtimes make a constant of an input that has a default.
            fed = job.feeds.keys() - {each.name for each in graph.initializer}
            fields["feeds"] = {i.name: job.feeds[i.name] for i in graph.input if i.name in fed}
            fields["outputs"] = [info.name for info in graph.output]
            if self.about.converts:
                save(pin(loaded, job.feeds), path := Path(folder, "model.onnx"))
        self._ask(job.timeout, "load", folder, {"path": str(path), **fields, **job.options})
        self._folders[job] = folder
        return folder

    def _ask(self, seconds: float, method: str, *arguments: object) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        closed = [self._closed.pop() for _ in range(len(self._closed))]
        timer = threading.Timer(seconds, process.kill)
        try:
            timer.start()
            send((closed, method, arguments), process.stdin)
            result, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            code, log = process.wait(), (self._scratch / "log").read_text(errors="replace")
            self.close()
            if timer.finished.wait(0.1):
                raise Refusal(self.name, "timed out", f" after {seconds:.3g} s") from None
            raise Refusal.of_exit(self.name, code, log.strip().split("\n")[-1][:_QUOTED]) from None
        except BaseException:  # such as Ctrl-C, after which questions and answers are out of step
            self.close()
            raise
        finally:
            timer.cancel()
        for folder in closed:
            shutil.rmtree(folder, ignore_errors=True)
        if error is None:
            return result
        if len(error := " ".join(error.split())) > 2 * _QUOTED:
            error = f"{error[:_QUOTED]} ... {error[-_QUOTED:]}"
        raise Refusal(self.name, "failed", f": {error}")


def pin(loaded: Loaded, feeds: Arrays) -> Loaded:
    """Changes the model so that its inputs, and the dims that they name, have the feeds' sizes."""
    graph, sizes = loaded.proto.graph, dict[str, int]()
    for info in (*graph.input, *graph.value_info, *graph.output):
        fed = feeds[info.name].shape if info.name in feeds else ()
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if fed:
                sizes[dim.dim_param], dim.dim_value = fed[axis], fed[axis]
            elif dim.dim_param and dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]
    return loaded


def _conformed(output: Any, like: Any, may_be_turned: bool) -> Any:
    """Restores the type and the axes of size 1, and the channels' place if it fits better."""
    forms = [output]
    if may_be_turned and output.ndim > 2:
        forms.append(np.moveaxis(output, -1, 1))
    fitting = (form for form in forms if form.squeeze().shape == like.squeeze().shape)
    forms = [form.reshape(like.shape).astype(like.dtype) for form in fitting] or [output]
    return min(forms, key=lambda f: np.abs(f - like.astype(float)).sum()) if forms[1:] else forms[0]

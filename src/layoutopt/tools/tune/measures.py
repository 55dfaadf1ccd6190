"""The measures that come with `tune`: a command of the user's, and latency in a runtime."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import load
from layoutopt.serde.importer import import_model
from layoutopt.tools.runtime.feeds import Feeds, random_feeds, required_inputs
from layoutopt.tools.runtime.given import Inputs, given_feeds
from layoutopt.tools.runtime.input_shapes import candidate_shapes
from layoutopt.tools.runtime.remote import Worker

RUNTIMES = ("onnxruntime", "openvino")

_PLACE = "{model}"
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_LONGEST_QUOTE = 160
_SECONDS_TIMED = 0.1
_SESSIONS_KEPT = 3

TimeLimit = Callable[[], float]
"""The seconds that the next run may take."""


class Command:
    """Runs a program without a shell, and reads a number from what it prints."""

    def __init__(self, line: str | Sequence[str], pattern: str | None, limit: TimeLimit) -> None:
        try:
            self.words = shlex.split(line) if isinstance(line, str) else list(map(str, line))
        except ValueError as error:
            raise OptionError(f"cannot read the command: {str(error).lower()}") from error
        try:
            self.pattern = None if pattern is None else re.compile(pattern, re.MULTILINE)
        except re.error as error:
            raise OptionError(f"the pattern is no regular expression: {error}") from error
        if not any(_PLACE in word for word in self.words):
            raise OptionError(f"the command must hold {_PLACE} where the model's path goes")
        if not shutil.which(self.words[0]):
            raise OptionError(f"cannot run {self.words[0]!r}: it is missing, or not executable")
        self.limit = limit

    def __call__(self, path: Path) -> float:
        code, out, err = self._run([word.replace(_PLACE, str(path)) for word in self.words])
        if code:
            how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            said = _last_line(err) or _last_line(out)
            raise RunError(f"the command {how}" + f": {said}" * bool(said))
        text = _last_line(out)
        if self.pattern:
            matches = [*self.pattern.finditer(out)] or [*self.pattern.finditer(err)]
            if not matches:
                raise RunError("the command printed nothing that matches the pattern")
            text = matches[-1][min(self.pattern.groups, 1)] or ""
        try:
            return float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
        except ValueError:
            what = "the match" if self.pattern else "the command's last line"
            raise RunError(f"{what} is not a number: {text!r}") from None

    def _run(self, words: list[str]) -> tuple[int, str, str]:
        # Files, since a pipe stays open for as long as any child of the command lives.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, start_new_session=True
            )
            try:
                code = process.wait(seconds := self.limit())
            except subprocess.TimeoutExpired:
                raise RunError(f"the command timed out after {seconds:.3g} s (--timeout)") from None
            finally:
                if process.returncode is None:
                    _kill_with_children(process)
            out.seek(0)
            err.seek(0)
            return code, out.read().decode(errors="replace"), err.read().decode(errors="replace")


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_line(text: str) -> str:
    return "".join(text.strip().splitlines()[-1:]).strip()[:_LONGEST_QUOTE]


class Latency:
    """The milliseconds of one run on this machine's CPU, in a process that may crash or be ended.

    All models get the same inputs: those given, or random ones that the first model takes.
    """

    def __init__(self, runtime: str, inputs: Inputs | None, limit: TimeLimit) -> None:
        if runtime not in RUNTIMES:
            raise OptionError(f"the runtime must be {' or '.join(RUNTIMES)}, not {runtime!r}")
        if not find_spec(runtime):
            raise OptionError(f"timing in {runtime} needs it installed: pip install {runtime}")
        self.runtime, self.inputs, self.limit = runtime, inputs, limit
        self.feeds: Feeds | None = None
        self.worker: Worker | None = None
        self.sessions: dict[Path, int] = {}
        self.numbers = count()

    def __call__(self, path: Path) -> float:
        if self.worker is None or not self.worker.is_alive:
            self.worker, self.sessions = Worker(self.runtime), {}
        timer = threading.Timer(seconds := self.limit(), self.worker.process.kill)
        timer.start()
        try:
            return self._time(self.worker, path)
        except RunError as error:
            if timer.finished.is_set():
                raise RunError(f"{self.runtime} timed out after {seconds:.3g} s") from error
            raise
        finally:
            timer.cancel()

    def close(self) -> None:
        if self.worker:
            self.worker.stop()

    def _time(self, worker: Worker, path: Path) -> float:
        number = self.sessions.pop(path, None)
        if number is None:
            if len(self.sessions) == _SESSIONS_KEPT:  # the one that was used longest ago
                worker.closed.append(self.sessions.pop(next(iter(self.sessions))))
            worker.ask(number := next(self.numbers), "timed", self.runtime, str(path))
            try:
                self.feeds = self.feeds or self._feeds_that_run(worker, number, path)
                for _ in range(2):  # a runtime plans its memory in its first runs
                    worker.ask(number, self.feeds, 0)
            except RunError:
                worker.closed.append(number)
                raise
        self.sessions[path] = number
        return float(worker.ask(number, self.feeds, _SECONDS_TIMED))

    def _feeds_that_run(self, worker: Worker, number: int, path: Path) -> Feeds:
        graph = import_model(load(path, lazy=True)).graph
        if self.inputs is not None:
            return given_feeds(graph, self.inputs)
        errors = []
        for shapes in candidate_shapes(required_inputs(graph), {}):
            try:
                worker.ask(number, feeds := random_feeds(graph, shapes), 0)
                return feeds
            except RunError as error:
                errors.append(error)
                if not worker.is_alive:
                    break
        raise RunError(f"no random inputs would run, so give --inputs: {errors[0]}")

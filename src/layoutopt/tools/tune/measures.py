"""The measures that come with `tune`: a command of the user's, and latency in a runtime."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import IO, Any

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import load
from layoutopt.ir.model import Graph
from layoutopt.serde.importer import import_model
from layoutopt.tools.runtime.feeds import Feeds, random_feeds, required_inputs
from layoutopt.tools.runtime.given import Inputs, given_feeds
from layoutopt.tools.runtime.input_shapes import candidate_shapes
from layoutopt.tools.runtime.remote import Worker

RUNTIMES = ("onnxruntime", "openvino")

_PLACE = "{model}"
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_LONGEST_QUOTE = 160
_BLOCK = 1 << 20
_SECONDS_TIMED = 0.1
_SESSIONS_KEPT = 3

_KEEPER = 'read _; kill -9 -$0 $(grep -ls "LAYOUTOPT_RUN=$1" /proc/[0-9]*/environ | cut -d/ -f3)'
"""Waits until we close its stdin or die. It then kills the command's process group, and on Linux
the processes that left the group, which it knows by the variable that they inherited."""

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
            said = err.last_line or out.last_line
            raise RunError(f"the command {how}: {said}" if said else f"the command {how}")
        text = out.last_line
        if self.pattern:
            if not (match := out.match or err.match):
                raise RunError("the command printed nothing that matches the pattern")
            text = (match[min(self.pattern.groups, 1)] or "")[:_LONGEST_QUOTE]
        try:
            return float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
        except ValueError:
            what = "the match" if self.pattern else "the command's last line"
            raise RunError(f"{what} is not a number: {text!r}") from None

    def _run(self, words: list[str]) -> tuple[int, _Output, _Output]:
        env = {**os.environ, "LAYOUTOPT_RUN": (mark := os.urandom(8).hex())}
        start = partial(Popen, start_new_session=True, errors="replace")
        process = start(words, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=env)
        with ExitStack() as stack:
            stack.callback(process.wait)
            stack.callback(process.kill)
            if sys.platform != "win32":
                keeper = ["/bin/sh", "-c", _KEEPER, str(process.pid), mark]
                stack.enter_context(start(keeper, stdin=PIPE, stderr=DEVNULL))
            out, err = _Output(process.stdout, self.pattern), _Output(process.stderr, self.pattern)
            try:
                code = process.wait(seconds := self.limit())
            except TimeoutExpired:
                raise RunError(f"the command timed out after {seconds:.3g} s (--timeout)") from None
        out.join(seconds)
        err.join(seconds)
        return code, out, err


class _Output(threading.Thread):
    """Reads a stream to its end, and keeps only its last line and the last match of `pattern`."""

    def __init__(self, stream: Any, pattern: re.Pattern[str] | None) -> None:
        super().__init__(target=self._read, args=(stream, pattern), daemon=True)
        self.last_line = ""
        self.match: re.Match[str] | None = None
        self.start()

    def _read(self, stream: IO[str], pattern: re.Pattern[str] | None) -> None:
        block = ""
        with stream:
            while new := stream.read(_BLOCK) + stream.readline(_BLOCK):
                text, block = block + new, new  # a line or a match may span two blocks
                line = text.rstrip().rpartition("\n")[2].strip()[:_LONGEST_QUOTE]
                self.last_line = line or self.last_line
                for match in pattern.finditer(text) if pattern else ():
                    self.match = match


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
        self.feeds: dict[Any, Any] | None = None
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

    def _feeds_that_run(self, worker: Worker, number: int, path: Path) -> dict[Any, Any]:
        graph = import_model(load(path, lazy=True)).graph
        if self.inputs is not None:
            return self._keyed(graph, given_feeds(graph, self.inputs))
        errors = []
        for shapes in candidate_shapes(required_inputs(graph), {}):
            try:
                worker.ask(number, feeds := self._keyed(graph, random_feeds(graph, shapes)), 0)
                return feeds
            except RunError as error:
                errors.append(error)
                if not worker.is_alive:
                    break
        raise RunError(f"no random inputs would run, so give --inputs: {errors[0]}")

    def _keyed(self, graph: Graph, feeds: Feeds) -> dict[Any, Any]:
        """OpenVINO 2026.5 renames inputs, and drops those with a default, but keeps their order."""
        if self.runtime == "openvino":
            return dict(enumerate(feeds[info.name] for info in required_inputs(graph)))
        return feeds

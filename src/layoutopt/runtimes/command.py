"""A command of the user's, as a runtime that can only give a model's cost or fail."""

import os
import re
import shlex
import threading
from collections.abc import Sequence
from subprocess import DEVNULL, PIPE, TimeoutExpired
from typing import IO, Any

from layoutopt.errors import OptionError
from layoutopt.runtimes.process import Refusal, executable, guarded
from layoutopt.runtimes.runtime import Job

_PLACE = "{model}"
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_LONGEST_QUOTE = 160
_BLOCK = 1 << 20


class Command:
    """Runs a program without a shell, and reads a number from what it prints."""

    name, abilities = "the command", ()

    def __init__(self, line: str | Sequence[str], pattern: str | None = None) -> None:
        try:
            self.words = shlex.split(line) if isinstance(line, str) else list(map(str, line))
            self.pattern = None if pattern is None else re.compile(pattern, re.MULTILINE)
        except ValueError as error:
            raise OptionError(f"cannot read the command: {str(error).lower()}") from error
        except re.error as error:
            raise OptionError(f"the pattern is no regular expression: {error}") from error
        if not any(_PLACE in word for word in self.words):
            raise OptionError(f"the command must hold {_PLACE} where the model's path goes")
        executable(self.words[0])

    def cost(self, job: Job) -> float:
        """The number that the command prints for the job's model. Raises Refusal without one."""
        words = [word.replace(_PLACE, str(job.model)) for word in self.words]
        streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "errors": "replace"}
        with guarded(words, os.environ, **streams) as process:
            out, err = _Output(process.stdout, self.pattern), _Output(process.stderr, self.pattern)
            try:
                code = process.wait(job.timeout)
            except TimeoutExpired:
                raise Refusal(self.name, "timed out", f" after {job.timeout:.3g} s") from None
        out.join(job.timeout)
        err.join(job.timeout)
        if code:
            raise Refusal.of_exit(self.name, code, err.last_line or out.last_line)
        text = out.last_line
        if self.pattern:
            if not (match := out.match or err.match):
                raise Refusal(self.name, "failed", ": it printed nothing that matches the pattern")
            text = (match[min(self.pattern.groups, 1)] or "")[:_LONGEST_QUOTE]
        try:
            return float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
        except ValueError:
            what = "the match" if self.pattern else "its last line"
            raise Refusal(self.name, "failed", f": {what} is not a number: {text!r}") from None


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

"""Starts a process that cannot outlive this one, and nor can its children."""

import os
import shutil
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL, PIPE, Popen
from typing import Any

from layoutopt.errors import OptionError, RunError

_KEEPER = 'read _; kill -9 -$0 $(grep -ls "LAYOUTOPT_RUN=$1" /proc/[0-9]*/environ | cut -d/ -f3)'
"""Waits until we send it a line or die. It then kills the process group, and on Linux the
processes that left the group, which it knows by the variable that they inherited."""


class Refusal(RunError):
    """A runtime or a command has ``"failed"`` on a model, ``"crashed"`` or ``"timed out"``."""

    def __init__(self, who: str, kind: str, detail: str) -> None:
        super().__init__(who, kind, detail)
        self.kind = kind

    def __str__(self) -> str:
        return "{} {}{}".format(*self.args)

    @classmethod
    def of_exit(cls, who: str, code: int, last_words: str) -> "Refusal":
        if code < 0:
            return cls(who, "crashed", f" ({signal.strsignal(-code)})")
        return cls(who, "failed", f" and exited with {code}: {last_words}".removesuffix(": "))


def executable(name: str | os.PathLike[str]) -> str:
    if not (path := shutil.which(name)):
        raise OptionError(f"cannot run {os.fspath(name)!r}: it is missing, or not executable")
    return os.path.abspath(path)


@contextmanager
def guarded(words: list[str], env: Mapping[str, str], **streams: Any) -> Iterator[Popen[Any]]:
    """Runs `words` until the block ends. Ctrl-C does not reach it."""
    mark = os.urandom(8).hex()
    process = Popen(words, env={**env, "LAYOUTOPT_RUN": mark}, start_new_session=True, **streams)
    with ExitStack() as stack:
        stack.callback(process.wait)
        stack.callback(process.kill)
        if sys.platform != "win32":
            script = ["/bin/sh", "-c", _KEEPER, str(process.pid), mark]
            keeper = Popen(
                script, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
            )
            stack.callback(keeper.communicate, b"\n")
        yield process

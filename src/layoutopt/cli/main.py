"""Chooses the command, runs it, and turns whatever it raises into one line and an exit code."""

import argparse
import gc
import logging
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from layoutopt import __version__
from layoutopt.cli import terminal
from layoutopt.errors import InternalError, LayoutoptError, OptionError

COMMANDS = {
    "targets": "list the runtimes and compilers that --target can plan for",
    "runtimes": "list the runtimes that --runtime can ask, and how to install each",
    "profile": "ask a runtime how much of its time is layout, or what was gained",
    "calibrate": "learn a target from a runtime, a compiler or a board",
    "tune": "choose among plans by measuring them with your own toolchain",
    "check": "run two models on the same inputs and compare their outputs",
    "explain": "say why each remaining Transpose is there, and what would remove it",
    "summary": "list a model's layers, with their shapes and sizes",
    "probe": "add outputs that summarize a model's inner tensors",
    "stats": "keep statistics of batches, or of what they cause inside a model",
}
"""Each command is a module of this package. If none is named, the command is `optimize`."""

_BAD_INPUT = 2
_INTERNAL_ERROR = 70
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog,
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self._negative_number_matcher = re.compile(r"-(\.?[0-9]|inf$)")  # -1e9 is no flag

    def parse(self, words: list[str]) -> argparse.Namespace:
        """Parses `words`, and allows flags among a command's `paths`, which argparse forbids."""
        args, extra = self.parse_known_args(words)
        if flags := [word for word in extra if word.startswith("-") and word != "-"]:
            self.error(f"unrecognized arguments: {' '.join(flags)}")
        if hasattr(args, "paths"):
            args.paths = [*args.paths, *extra]
        elif extra:
            self.error(f"unrecognized arguments: {' '.join(extra)}")
        return args

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message} (see '{self.prog} --help')")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns its exit code."""
    terminal.prepare_streams()
    if os.environ.get("LAYOUTOPT_DEBUG"):
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("layoutopt").setLevel(logging.DEBUG)
    try:
        code = _run(list(sys.argv[1:] if argv is None else argv))
        terminal.flush()
    except KeyboardInterrupt:
        terminal.print_error("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        terminal.abandon_stdout()
        return _BROKEN_PIPE
    except Exception as error:
        message, code = error_and_exit_code(error)
        terminal.print_error(message)
    return code


def console() -> NoReturn:
    """Runs `main` as the installed command, with settings that affect the whole process."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # runs the clean-up
    gc.set_threshold(100_000)  # imports and graphs make many objects, and little garbage
    code = main()
    gc.freeze()  # spares Python a last collection
    sys.exit(code)


def _run(words: list[str]) -> int:
    name = words.pop(0) if words and words[0] in COMMANDS else "optimize"
    command = import_module(f"layoutopt.cli.{name}")
    parser = _Parser(f"layoutopt {name}" if name in COMMANDS else "layoutopt", COMMANDS.get(name))
    command.add_arguments(parser)
    if name not in COMMANDS:
        parser.add_argument("--version", action="version", version=f"layoutopt {__version__}")
        listing = "".join(f"\n  {other:9}{purpose}" for other, purpose in COMMANDS.items())
        parser.epilog = f"other commands, each with its own --help:{listing}\n\n{parser.epilog}"
    code: int = command.run(parser.parse(words))
    return code


def error_and_exit_code(error: Exception) -> tuple[str, int]:
    if isinstance(error, MemoryError):
        return "out of memory", _BAD_INPUT
    if os.environ.get("LAYOUTOPT_DEBUG"):
        traceback.print_exception(error)
    if not isinstance(error, LayoutoptError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        error = InternalError(f"{Path(frame.filename).name}:{frame.lineno}", repr(error))
    return str(error), _INTERNAL_ERROR if isinstance(error, InternalError) else _BAD_INPUT

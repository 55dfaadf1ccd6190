"""``layoutopt check``, and the ``--check`` flag of the main command."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layoutopt.cli import arguments, terminal
from layoutopt.errors import OptionError, RunError
from layoutopt.util.serializing import versioned

if TYPE_CHECKING:
    from layoutopt.files.draft import Draft
    from layoutopt.files.load import Loaded
    from layoutopt.tools.check.result import CheckResult

EXIT_CODES = {"equal": 0, "differs": 1, "could-not-run": 3, "inconclusive": 4}

_TUNING = ("inputs", "rtol", "atol", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A.onnx", help="the model that is known to be right")
    parser.add_argument("b", metavar="B.onnx", help="the model to hold against it")
    arguments.add_input_shape(parser, "set")
    parser.add_argument(
        "--distinct-dims",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also give different sizes to input dims of one name",
    )
    _add_tuning(parser)
    arguments.add_json(parser)
    parser.epilog = (
        "exit codes: 0 equal, 1 the models differ, 2 bad input, 3 a model could not be run,\n"
        "4 inconclusive (the check could not have failed)"
    )


def run(args: argparse.Namespace) -> int:
    from layoutopt.tools.check.checker import check

    outcome = _attempt(
        lambda say: check(
            args.a,
            args.b,
            input_shape=args.input_shape,
            dim=args.dim,
            distinct_dims=args.distinct_dims,
            progress=say,
            **_tuning(args),
        )
    )
    if args.json:
        terminal.print_json(outcome.to_dict())
    outcome.show(quiet=args.json)
    return outcome.exit_code


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds ``--check`` and the flags that tune it to the main command."""
    group = parser.add_argument_group("checking the result")
    group.add_argument(
        "--check",
        action="store_true",
        help="run the result against the input, and write nothing unless they agree",
    )
    _add_tuning(group)


def refuse_idle_tuning(args: argparse.Namespace) -> None:
    """Raises OptionError for a flag that tunes a check which was not asked for."""
    if not args.check and (tuning := _tuning(args)):
        raise OptionError(f"--{next(iter(tuning))} needs --check")


def check_before_saving(args: argparse.Namespace, original: Loaded, draft: Draft) -> Outcome | None:
    """Holds `draft`, as it would be written, against `original`; None without ``--check``.

    The caller saves only if the outcome's `exit_code` is 0.
    """
    if not args.check:
        return None

    from layoutopt.files.save import save
    from layoutopt.tools.check.checker import check

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save(draft, path)
        keywords = {"distinct_dims": args.distinct_dims, **_tuning(args)}
        return _attempt(lambda say: check(original, path, progress=say, **keywords), args.quiet)


class Outcome:
    """A check's result, or the error that kept it from running."""

    def __init__(self, found: CheckResult | RunError) -> None:
        self.found = found
        self.status = "could-not-run" if isinstance(found, RunError) else found.status
        self.exit_code = EXIT_CODES[self.status]

    def to_dict(self) -> dict[str, Any]:
        if isinstance(self.found, RunError):
            return versioned({"status": self.status, "error": str(self.found)})
        return self.found.to_dict()

    def show(self, quiet: bool = False) -> None:
        """Prints an error or warnings to stderr, and unless `quiet`, a result to stdout."""
        from layoutopt.tools.check.result import HEADERS

        if isinstance(self.found, RunError):
            terminal.print_error(str(self.found))
            return
        if not quiet:
            terminal.print_table(HEADERS, self.found.rows(), right=HEADERS[1:-1])
            terminal.print_lines(*replace(self.found, warnings=()).notes())
        terminal.print_warnings(self.found.warnings)


def _attempt(check: Callable[[Callable[[str], None]], CheckResult], quiet: bool = False) -> Outcome:
    try:
        with terminal.progress(not quiet) as say:
            return Outcome(check(say))
    except RunError as error:
        return Outcome(error)


def _add_tuning(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--inputs", metavar="FILE.npz", help="feed these arrays, by input name, not random ones"
    )
    for flag, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        parser.add_argument(
            flag, type=float, metavar="X", help=f"the {kind} tolerance (default: to suit the model)"
        )
    arguments.add_seed(parser)


def _tuning(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _TUNING if getattr(args, name) is not None}

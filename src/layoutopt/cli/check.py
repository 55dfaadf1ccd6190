"""``layoutopt check``, and the ``--check`` flag of the main command."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import layoutopt
from layoutopt.cli import arguments, runtimes, terminal
from layoutopt.errors import OptionError, RunError
from layoutopt.util.serializing import Serializable

if TYPE_CHECKING:
    from layoutopt.tools.check.result import CheckResult

EXIT_CODES = {"equal": 0, "differs": 1, "could-not-run": 3, "inconclusive": 4}

_TUNING = ("rtol", "atol", "seed", "budget")


@dataclass(frozen=True)
class CouldNotRun(Serializable):
    """Takes the place of a CheckResult when one of the models could not be run."""

    status: str
    error: str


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
    runtimes.add_runtime(parser, "run both models in this runtime too")
    _add_tuning(parser)
    arguments.add_json(parser)
    parser.epilog = (
        "exit codes: 0 equal, 1 the models differ, 2 bad input, 3 a model could not be run,\n"
        "4 inconclusive (the check could not have failed)"
    )


def run(args: argparse.Namespace) -> int:
    found = run_check(args, args.a, args.b, input_shape=args.input_shape, dim=args.dim)
    if args.json:
        terminal.print_json(found.to_dict())
    show(found, quiet=args.json)
    return EXIT_CODES[found.status]


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds ``--check`` and the flags that tune it to the main command."""
    group = parser.add_argument_group("checking the result")
    group.add_argument(
        "--check",
        action="store_true",
        help="run the result against the input, and write nothing unless they agree",
    )
    runtimes.add_runtime(group, "measure both models in this runtime, and check there")
    runtimes.add_threads(group)
    _add_tuning(group)


def refuse_unused_flags(args: argparse.Namespace) -> None:
    """Raises OptionError for a flag that tunes a check or a measurement which was not asked for."""
    for flag in runtimes.chosen(args, *_TUNING, "threads"):
        needed = ["runtime"] if flag in ("runtime", "provider", "python", "threads") else ["check"]
        if flag in ("inputs", "budget"):
            needed.append("runtime")
        if not any(getattr(args, each) for each in needed):
            raise OptionError(f"--{flag} needs --{' or --'.join(needed)}")


def run_check(
    args: argparse.Namespace, a: Any, b: Any, quiet: bool = False, **more: Any
) -> CheckResult | CouldNotRun:
    """Calls `layoutopt.check` on two models, with the flags in `args`."""
    keywords = {"distinct_dims": args.distinct_dims, **runtimes.chosen(args, *_TUNING), **more}
    try:
        with terminal.progress(not quiet, in_pipe=True) as say:
            return layoutopt.check(a, b, progress=say, **keywords)
    except RunError as error:
        return CouldNotRun("could-not-run", str(error))


def show(found: CheckResult | CouldNotRun, quiet: bool) -> None:
    """Prints an error or warnings to stderr, and unless `quiet`, the result to stdout."""
    if isinstance(found, CouldNotRun):
        terminal.print_error(found.error)
        return
    if not quiet:
        terminal.print_tables([found.table()], replace(found, warnings=()).notes())
    terminal.print_warnings(found.warnings)


def _add_tuning(parser: argparse._ActionsContainer) -> None:
    text = "begin no optional run after this long, and end any that takes as long (default: 300)"
    runtimes.add_seconds(parser, "--budget", text)
    for flag, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        parser.add_argument(
            flag, type=float, metavar="X", help=f"the {kind} tolerance (default: to suit the model)"
        )
    arguments.add_seed(parser)

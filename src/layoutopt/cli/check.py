"""``layoutopt check``, and the ``--check`` flag of the main command."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import layoutopt
from layoutopt.cli import arguments, terminal
from layoutopt.errors import OptionError, RunError
from layoutopt.tools.tables import Table
from layoutopt.util.serializing import Serializable

if TYPE_CHECKING:
    from layoutopt.tools.check.result import CheckResult

EXIT_CODES = {"equal": 0, "differs": 1, "could-not-run": 3, "inconclusive": 4}

_TUNING = ("inputs", "rtol", "atol", "seed")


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
    _add_tuning(group)


def refuse_unused_flags(args: argparse.Namespace) -> None:
    """Raises OptionError for a flag that tunes a check which was not asked for."""
    if not args.check and (tuning := _tuning(args)):
        raise OptionError(f"--{next(iter(tuning))} needs --check")


def run_check(
    args: argparse.Namespace, a: Any, b: Any, quiet: bool = False, **sizes: Any
) -> CheckResult | CouldNotRun:
    """Calls `layoutopt.check` on two models, with the flags in `args`."""
    keywords = {"distinct_dims": args.distinct_dims, **_tuning(args), **sizes}
    try:
        with terminal.progress(not quiet) as say:
            return layoutopt.check(a, b, progress=say, **keywords)
    except RunError as error:
        return CouldNotRun("could-not-run", str(error))


def show(found: CheckResult | CouldNotRun, quiet: bool) -> None:
    """Prints an error or warnings to stderr, and unless `quiet`, the result to stdout."""
    from layoutopt.tools.check.result import HEADERS

    if isinstance(found, CouldNotRun):
        terminal.print_error(found.error)
        return
    if not quiet:
        table = Table(HEADERS, found.rows(), HEADERS[1:-1])
        terminal.print_tables([table], replace(found, warnings=()).notes())
    terminal.print_warnings(found.warnings)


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

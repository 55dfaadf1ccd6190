"""``layoutopt runtimes``, and the flags by which the other commands name a runtime."""

import argparse
from contextlib import suppress
from typing import Any

from layoutopt.cli import arguments, terminal
from layoutopt.errors import OptionError
from layoutopt.runtimes.catalog import RUNTIMES
from layoutopt.tools.tables import Table
from layoutopt.util.serializing import versioned

_PYTHON = "the interpreter of another environment, which has the runtime"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="PATH", help=_PYTHON)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from layoutopt.runtimes.runtime import Runtime

    found: list[dict[str, Any]] = []
    for name, about in RUNTIMES.items():
        runtime = Runtime(name, python=args.python)
        with suppress(OptionError), runtime:  # which sets the version, if it is installed
            pass
        state = {"installed": bool(runtime.version), "version": runtime.version or None}
        facts = {"can": about.abilities, "target": runtime.target}
        found.append({"name": name, **state, **facts, "install": f"pip install {about.packages}"})
    if args.json:
        terminal.print_json(versioned({"runtimes": found}))
        return 0
    rows = [
        (one["name"], one["version"] or "no", ", ".join(one["can"]), one["target"], one["install"])
        for one in found
    ]
    terminal.print_tables([Table(("runtime", "installed", "can", "target", "install"), rows, ())])
    return 0


def add_runtime(parser: argparse._ActionsContainer, purpose: str, inputs: bool = True) -> None:
    """Adds ``--runtime``, and the flags that say where it runs and on what. See `chosen`."""
    text = f"{purpose}; see 'layoutopt runtimes'"
    parser.add_argument("--runtime", choices=RUNTIMES, metavar="NAME", help=text)
    parser.add_argument("--provider", metavar="NAME", help="onnxruntime's provider, such as CUDA")
    parser.add_argument("--python", metavar="PATH", help=_PYTHON)
    if inputs:
        text = "feed these arrays, by input name, not random ones"
        parser.add_argument("--inputs", metavar="FILE.npz", help=text)


def add_command(parser: argparse._ActionsContainer) -> None:
    """Adds the flags that name a command of the user's in place of a runtime."""
    parser.add_argument(
        "--run",
        metavar="COMMAND",
        help="run this, without a shell, with the path for {model}; "
        "its last line is a number, and lower is better",
    )
    parser.add_argument(
        "--pattern", metavar="REGEX", help="take the number from the last match's first group"
    )


def add_threads(parser: argparse._ActionsContainer) -> None:
    text = "how many threads the runtime may use, or 0 for all cores (default: 1)"
    parser.add_argument("--threads", type=arguments.natural, metavar="N", help=text)


def add_seconds(parser: argparse._ActionsContainer, flag: str, text: str) -> None:
    parser.add_argument(flag, type=float, metavar="SECONDS", help=text)


def chosen(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    """Returns those of the flags of `add_runtime`, and of `more`, that were given, as keywords."""
    flags = ("runtime", "provider", "python", "inputs", *more)
    return {flag: getattr(args, flag) for flag in flags if getattr(args, flag, None) is not None}

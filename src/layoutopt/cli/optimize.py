"""The main command: optimizes a model, writes it, and prints the figures before and after."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from layoutopt.cli import arguments, check, terminal
from layoutopt.errors import OptionError

if TYPE_CHECKING:
    from layoutopt.report import Report

_EPILOG = """\
examples:
  layoutopt model.onnx                       write model.opt.onnx
  layoutopt model.onnx -o fast.onnx --check  write it only if the outputs agree
  layoutopt model.onnx --dry-run --json      only print the figures
  layoutopt model.onnx --channels-first      take and give NCHW, not NHWC
  layoutopt model.onnx --rewrite-ops --report report.html
  layoutopt explain model.onnx               see why each Transpose is left

exit codes: 0 done, 1 --check differs or --max-transposes is exceeded,
2 bad input or usage, 3 --check could not run, 4 --check was inconclusive"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [-o OUT] [options]\n       %(prog)s COMMAND ..."
    parser.description = "Remove Transposes from an ONNX model, leaving its results the same."
    parser.epilog = _EPILOG
    arguments.add_output(parser, "opt")
    parser.add_argument("--dry-run", action="store_true", help="write no model")
    parser.add_argument("--report", metavar="FILE.html", help="also write a report with a picture")
    parser.add_argument(
        "--max-transposes",
        type=arguments.natural,
        metavar="N",
        help="exit with 1 if more than N are left",
    )
    arguments.add_json(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    arguments.add_pass_arguments(parser)
    check.add_check_arguments(parser)


def run(args: argparse.Namespace) -> int:
    path, keywords = arguments.pass_arguments(args)
    check.refuse_idle_tuning(args)

    from layoutopt.files.atomic import write_bytes
    from layoutopt.files.load import load
    from layoutopt.files.save import check_destination, save
    from layoutopt.optimizer import optimize

    page = None
    with terminal.progress(not args.quiet) as say:
        say(f"reading {path}")
        original = load(path, lazy=not args.check)  # a runtime needs the whole proto
        output = None if args.dry_run else arguments.output_path(args.output, path, "opt")
        if output is not None:
            check_destination(output, original.folder)
        _check_distinct(args, path, output)
        if args.report is not None:
            check_destination(args.report, original.folder)
        result = optimize(original, progress=say, **keywords)
        if args.report:
            from layoutopt.tools.html.page import render_html

            say("drawing the report")
            page = render_html(original, result, keywords)

    outcome = check.check_before_saving(args, original, result._draft)
    refused = outcome.exit_code if outcome else 0
    data_file = None
    if output and not refused:
        with terminal.progress(not args.quiet) as say:
            say(f"writing {output}")
            data_file = save(result._draft, output)
    if page and not refused:
        write_bytes(args.report, page.encode())

    with terminal.clear_of(output):
        _show(args, result.report, outcome, None if refused else output, data_file)
    if outcome and refused:
        terminal.print_error(f"the check did not pass ({outcome.status}), so nothing was written")
        return refused
    left = result.report.after.transposes
    if args.max_transposes is not None and left > args.max_transposes:
        terminal.print_error(
            f"Transposes left: {left}, more than --max-transposes {args.max_transposes} allows; "
            "'layoutopt explain' says why"
        )
        return 1
    return 0


def _check_distinct(args: argparse.Namespace, path: str, output: str | None) -> None:
    """No file is written over another of this run's, but for a model over its own input."""
    from layoutopt.files.sidecar import is_data_path

    if args.report in ("", "-"):
        raise OptionError("--report needs the name of a file")
    for flag, written, others in (
        ("--report", args.report, (path, output, args.inputs)),
        ("--output", output, (args.inputs,)),
    ):
        for other in filter(None, others if written else ()):
            if _is_same(str(written), other):
                what = "the inputs" if other == args.inputs else "the model"
                raise OptionError(f"{flag} {written} would overwrite {what}")
    if args.report and output and is_data_path(Path(args.report), Path(output)):
        raise OptionError(f"--report {args.report} would overwrite the model's weights")


def _is_same(first: str, second: str) -> bool:
    exist = os.path.exists(first) and os.path.exists(second)
    return (
        os.path.samefile(first, second)
        if exist
        else os.path.realpath(first) == os.path.realpath(second)
    )


def _show(
    args: argparse.Namespace,
    report: Report,
    outcome: check.Outcome | None,
    output: str | None,
    data_file: Path | None,
) -> None:
    silent = args.json or args.quiet
    if args.json:
        extra = {"output": output, "data_file": data_file and str(data_file)}
        terminal.print_json({**report.to_dict(), **extra, "check": outcome and outcome.to_dict()})
    if not silent:
        _show_figures(replace(report, warnings=()))
    if outcome:
        outcome.show(quiet=args.json or (args.quiet and not outcome.exit_code))
    if not silent and not (outcome and outcome.exit_code):
        terminal.print_written(output, data_file, args.report)
    terminal.print_warnings(report.warnings)


def _show_figures(report: Report) -> None:
    if sys.stdout.isatty():
        terminal.print_table(("", "before", "after"), report.rows(), right=("before", "after"))
        terminal.print_lines(*report.notes())
    else:
        terminal.print_lines(*str(report).splitlines())

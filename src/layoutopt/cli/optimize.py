"""The main command: optimizes a model, writes it, and prints the figures before and after."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import redirect_stdout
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
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help="where to write the model, or - for stdout (default: NAME.opt.onnx beside MODEL)",
    )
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

    from layoutopt.files.atomic import write_bytes
    from layoutopt.files.load import load
    from layoutopt.files.save import check_destination, save
    from layoutopt.optimizer import optimize

    page = None
    with terminal.progress(not args.quiet) as say:
        say(f"reading {path}")
        original = load(path, lazy=not args.check)  # a runtime needs the whole proto
        output = _output(args, path)
        if output is not None:
            check_destination(output, original.folder)
        if args.report:
            _check_distinct(args.report, path, output)
            check_destination(args.report, original.folder)
        result = optimize(original, progress=say, **keywords)
        if args.report:
            from layoutopt.picture import render_html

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

    with redirect_stdout(sys.stderr if terminal.is_stdout(output) else sys.stdout):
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


def _output(args: argparse.Namespace, path: str) -> str | None:
    from layoutopt.files.formats import form_for

    if args.dry_run:
        return None
    if args.output is not None:
        return str(args.output)
    if path == "-":
        return path
    model = Path(path)
    return str(model.with_name(f"{model.stem if form_for(model) else model.name}.opt.onnx"))


def _check_distinct(report: str, path: str, output: str | None) -> None:
    if report == "-":
        raise OptionError("--report needs the name of a file")
    if os.path.realpath(report) in map(os.path.realpath, filter(None, (path, output))):
        raise OptionError(f"--report {report} would overwrite the model")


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
        terminal.print_lines(*str(replace(report, warnings=())).splitlines())
    if outcome:
        outcome.show(quiet=args.json or (args.quiet and not outcome.exit_code))
    if output and not silent and not terminal.is_stdout(output):
        terminal.print_lines(f"wrote {output}" + (f" and {data_file}" if data_file else ""))
    terminal.flush()
    for warning in report.warnings:
        terminal.print_warning(warning)

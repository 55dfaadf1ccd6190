"""The main command: optimizes a model, writes it, and prints the figures before and after."""

import argparse
import os
import sys
from dataclasses import replace

from layoutopt.cli import arguments, check, terminal
from layoutopt.errors import OptionError
from layoutopt.tools.tables import Table

_EPILOG = """\
examples:
  layoutopt model.onnx                       write model.opt.onnx
  layoutopt model.onnx -o fast.onnx --check  write it only if the outputs agree
  layoutopt model.onnx --target qnn          plan for one runtime or compiler
  layoutopt exported -o optimized            every model in a folder, in parallel
  layoutopt model.onnx --dry-run --json      only print the figures
  layoutopt model.onnx --channels-first      take and give NCHW, not NHWC
  layoutopt decoder.onnx --cache-layout auto store keys as attention reads them
  layoutopt model.onnx --report report.html  also draw the graph before and after
  layoutopt explain model.onnx               see why each Transpose is left

exit codes: 0 done, 1 --check differs or a gate fails,
2 bad input or usage, 3 a runtime failed, 4 --check was inconclusive"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s MODEL [-o OUT] [options]\n"
        "       %(prog)s (MODEL ... | FOLDER) [-o OUT_FOLDER] [options]\n"
        "       %(prog)s COMMAND ..."
    )
    parser.description = "Remove Transposes from an ONNX model, leaving its results the same."
    parser.epilog = _EPILOG
    arguments.add_output(parser, "opt")
    parser.add_argument("--dry-run", action="store_true", help="write no model")
    parser.add_argument("--report", metavar="FILE.html", help="also write a report with a picture")
    parser.add_argument(
        "--max-transposes",
        type=arguments.natural,
        metavar="N",
        help="exit with 1 if more than N are left, or with --target or --runtime are executed",
    )
    parser.add_argument(
        "--fail-if-improvable",
        action="store_true",
        help="write no model, and exit with 1 if a run with these flags would change it",
    )
    arguments.add_json(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    arguments.add_pass_arguments(parser)
    check.add_check_arguments(parser)
    parser.set_defaults(paths=[])


def run(args: argparse.Namespace) -> int:
    path, keywords = arguments.pass_arguments(args)
    check.refuse_unused_flags(args)
    if args.fail_if_improvable and args.output:
        raise OptionError("--fail-if-improvable writes no model, so it cannot be used with -o")
    args.dry_run |= args.fail_if_improvable
    if args.paths or os.path.isdir(path):
        from layoutopt.cli import batch

        return batch.run(args, [path, *args.paths], keywords)
    from layoutopt.cli.one_file import optimize_file

    output = None if args.dry_run else arguments.output_path(args.output, path, "opt")
    done = optimize_file(args, path, output, keywords)
    report, silent = replace(done.report, warnings=()), args.json or args.quiet
    passed = done.checked is None or done.checked.status == "equal"
    with terminal.clear_of(output):
        if args.json:
            terminal.print_json(done.to_dict())
        elif not silent and sys.stdout.isatty():
            headers = ("", "before", "after")
            terminal.print_tables([Table(headers, report.rows(), headers[1:])], report.notes())
        elif not silent:
            terminal.print_lines(*str(report).splitlines())
        if done.profile and not silent:
            terminal.print_tables([done.profile.table()], done.profile.verdict())
        if done.checked is not None:
            check.show(done.checked, quiet=args.json or (args.quiet and passed))
        if passed and not silent:
            terminal.print_written(done.output, done.data_file, args.report)
        terminal.print_warnings(done.report.warnings)
    if done.error:
        terminal.print_error(done.error)
    return done.exit_code

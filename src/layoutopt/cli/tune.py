"""``layoutopt tune``: chooses among plans by measuring them with the user's own toolchain."""

import argparse

import layoutopt
from layoutopt.cli import arguments, runtimes, terminal
from layoutopt.errors import RunError

_EPILOG = """\
It tries the original, each built-in target, and then single changes to the best so far.
The result is never worse than the original by the measure given. Ctrl-C keeps the best so far.
With --target, it starts from that target alone and keeps its prohibitions.

examples:
  layoutopt tune model.onnx -o best.onnx --runtime onnxruntime
  layoutopt tune model.onnx -o best.onnx --run './cost.sh {model}' --save-target mine.toml
  layoutopt tune model.onnx --run 'compile {model}' --pattern 'cycles: ([0-9]+)'

exit codes: 0 done, 2 bad input or usage, 3 no candidate could be measured, 130 interrupted"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [-o OUT] (--runtime NAME | --run COMMAND) [options]"
    parser.epilog = _EPILOG
    arguments.add_output(parser, "opt")
    parser.add_argument(
        "--save-target", metavar="FILE.toml", help="also write the winning settings"
    )
    arguments.add_json(parser)
    group = parser.add_argument_group("what to measure")
    runtimes.add_runtime(group, "measure its milliseconds, or take a compiler's estimate")
    runtimes.add_threads(group)
    runtimes.add_command(group)
    runtimes.add_seconds(group, "--budget", "try no new plan after this long (default: 300)")
    runtimes.add_seconds(group, "--timeout", "the limit for one run (default: the budget's rest)")
    group.add_argument(
        "--no-check",
        dest="check",
        action="store_false",
        help="take the winner without comparing its outputs, as when only your runtime can run it",
    )
    arguments.add_pass_arguments(parser, rewrites=False)


def run(args: argparse.Namespace) -> int:
    from layoutopt.files.load import load

    path, keywords = arguments.pass_arguments(args)
    keywords |= runtimes.chosen(args, "threads", "run", "pattern", "budget", "timeout", "check")
    output, original = arguments.output_path(args.output, path, "opt"), load(path, lazy=True)
    arguments.check_outputs(args, path, original.folder, output, "--save-target")
    try:
        with terminal.progress() as say:
            tuned = layoutopt.tune(original, progress=say, **keywords)
    except RunError as error:
        terminal.print_error(f"{error}; nothing was written")
        return 3
    tuned.save(output)
    report, warnings = tuned.report, [*tuned.report.warnings]
    saved = args.save_target if args.save_target and tuned.save_target(args.save_target) else None
    if args.save_target and not saved:
        warnings.append("the original won, so there are no settings to save")
    with terminal.clear_of(output):
        if args.json:
            terminal.print_json({**report.to_dict(), "output": output, "target_file": saved})
        else:
            terminal.print_tables([report.table()], report.notes())
            terminal.print_written(output, saved)
        terminal.print_warnings(warnings)
    return 130 if report.stopped == "interrupted" else 0

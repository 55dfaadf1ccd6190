"""``layoutopt calibrate``: learns a target from a runtime, a compiler or a board."""

import argparse

import layoutopt
from layoutopt.cli import runtimes, terminal
from layoutopt.errors import RunError

_EPILOG = """\
It runs small graphs, and learns the layout of the kernels, the limits and the cost of each kind of
work. Do it once for a toolchain, on an idle machine, and give the file to --target.

examples:
  layoutopt calibrate --runtime openvino -o mine.toml
  layoutopt calibrate --run './cost.sh {model}' -o npu.toml

exit codes: 0 done, 2 bad input or usage, 3 the toolchain failed on the simplest graph"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (--runtime NAME | --run COMMAND) -o FILE.toml [options]"
    parser.epilog = _EPILOG
    parser.add_argument(
        "-o", "--output", metavar="FILE.toml", required=True, help="the target file"
    )
    runtimes.add_runtime(parser, "ask this runtime or compiler", inputs=False)
    runtimes.add_command(parser)
    runtimes.add_seconds(parser, "--budget", "finish within this time (default: 600)")
    parser.add_argument(
        "--target",
        metavar="NAME|FILE",
        help="keep this target's prohibitions, and its values for what is not measured "
        "(default: the runtime's own, or else portable)",
    )
    parser.add_argument(
        "--least-margin",
        type=float,
        metavar="SHARE",
        help="trust the rates no more than this, as for a file that other machines will use",
    )


def run(args: argparse.Namespace) -> int:
    from layoutopt.files.atomic import check_writable

    check_writable(args.output)
    keywords = runtimes.chosen(args, "run", "pattern", "target", "budget", "least_margin")
    try:
        with terminal.progress(in_pipe=True) as say:
            found = layoutopt.calibrate(progress=say, **keywords)
    except RunError as error:
        terminal.print_error(f"{error}; nothing was written")
        return 3
    found.save(args.output)
    terminal.print_lines(*found.notes())
    terminal.print_written(args.output)
    return 0

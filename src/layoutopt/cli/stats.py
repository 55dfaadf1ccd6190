"""``layoutopt stats``: running statistics of batches, or of what they cause inside a model."""

import argparse
import sys

import layoutopt
from layoutopt.cli import arguments, terminal
from layoutopt.tools.stats.defaults import DEFAULT_COUNT, DEFAULT_TIMEOUT, DEFAULT_URL

_EPILOG = """\
examples:
  layoutopt stats batches/                         a folder of .npy or .npz files
  layoutopt stats zpull://127.0.0.1:7881 -c 100    a tensorcom stream
  layoutopt stats batches/ --model model.onnx --include '*Relu*' --every 10
  layoutopt stats --model model.onnx model.opt.onnx"""

_FLAGS = "count unbatched raw off_value include exclude input_shape dim timeout"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add = parser.add_argument
    add(
        "paths",
        nargs="*",
        metavar="SOURCE",
        help=".npy or .npz files, test_data_set_* folders, folders of those, or tensorcom URLs "
        f"(default: {DEFAULT_URL}; with --model, random batches)",
    )
    add(
        "-c",
        "--count",
        type=int,
        metavar="N",
        help=f"stop after N batches (default: all files; {DEFAULT_COUNT} of a stream or at random)",
    )
    add("-b", "--unbatched", action="store_true", help="each item is a sample, with no batch axis")
    add("-r", "--raw", action="store_true", help="measure throughput only")
    add(
        "--off-value",
        type=float,
        default=0.0,
        metavar="X",
        help="a neuron above this is active (default: 0)",
    )
    add(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"give up on a stream that is silent this long (default: {DEFAULT_TIMEOUT:g})",
    )
    add(
        "--model",
        action="append",
        metavar="MODEL",
        help="report on the tensors inside this model; given twice, on those that both have",
    )
    add("--every", type=int, metavar="N", help="also print the figures after every N batches")
    arguments.add_seed(parser)
    arguments.add_input_shape(parser, "for random batches, set")
    arguments.add_selection(parser, "report on", "tensors")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    # In `--model a.onnx b.onnx`, argparse takes the second model for a source.
    more = [path for path in args.paths if args.model and path.lower().endswith(".onnx")]
    shown: layoutopt.Stats | None = None

    def show(figures: "layoutopt.Stats") -> None:
        """Prints the figures, unless it has already. Under --every, JSON takes one line each."""
        nonlocal shown
        is_new = not shown or figures.batches != shown.batches
        if is_new and args.json:
            terminal.print_json(figures.to_dict(), one_line=args.every is not None)
        elif is_new:
            if shown and figures.tensors:
                terminal.print_lines("")
            terminal.print_tables(figures._tables(), figures._notes())
        terminal.flush()
        shown = figures

    try:
        figures = layoutopt.stats(
            [path for path in args.paths if path not in more] or None,
            model=[*(args.model or ()), *more],
            seed=args.seed or 0,
            every=sys.maxsize if args.every is None else args.every,
            progress=show,
            **{flag: getattr(args, flag) for flag in _FLAGS.split()},
        )
        show(figures)
    finally:
        terminal.print_warnings(shown.warnings if shown else ())
    return 0

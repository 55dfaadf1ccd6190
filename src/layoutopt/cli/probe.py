"""``layoutopt probe``: writes a model that also outputs summaries of its inner tensors."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout

from layoutopt.cli import arguments, terminal

_EPILOG = """\
Each new output, <tensor>_summary, holds [min, max, mean, unbiased std].

examples:
  layoutopt probe model.onnx -o probed.onnx --include encoder/
  layoutopt probe model.onnx -o probed.onnx --weights"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, or - for stdin")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="where to write, or - for stdout"
    )
    parser.add_argument("--weights", action="store_true", help="probe weights, not activations")
    arguments.add_selection(parser, "probe")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from layoutopt.inspection.prober import probe

    with terminal.progress() as say:
        say(f"reading {args.model}")
        result = probe(args.model, include=args.include, exclude=args.exclude, weights=args.weights)
        say(f"writing {args.output}")
        result.save(args.output)
    piped = terminal.is_stdout(args.output)
    with redirect_stdout(sys.stderr if piped else sys.stdout):
        if args.json:
            terminal.print_json(
                {"output": args.output, "summaries": result.summaries, "warnings": result.warnings}
            )
        else:
            terminal.print_lines(f"probes: {len(result.summaries):,}", f"wrote {args.output}")
        terminal.flush()
    for warning in result.warnings:
        terminal.print_warning(warning)
    return 0

"""``layoutopt explain``: why each Transpose is left, and what would remove it."""

import argparse
from dataclasses import replace

import layoutopt
from layoutopt.cli import arguments, terminal

_EPILOG = """\
The model is optimized in memory, with the flags given here, and nothing is written.

examples:
  layoutopt explain model.onnx
  layoutopt explain model.onnx --target openvino --all"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.epilog = _EPILOG
    parser.add_argument(
        "--all", action="store_true", help="list every Transpose and trial, and not one screenful"
    )
    arguments.add_json(parser)
    arguments.add_pass_arguments(parser)


def run(args: argparse.Namespace) -> int:
    path, keywords = arguments.pass_arguments(args)
    with terminal.progress() as say:
        explanation = layoutopt.explain(path, progress=say, **keywords)
    if args.json:
        terminal.print_json(explanation.to_dict())
    else:
        terminal.print_lines(*replace(explanation, warnings=()).text(args.all).splitlines())
    terminal.print_warnings(explanation.warnings)
    return 0

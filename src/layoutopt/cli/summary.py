"""``layoutopt summary``: lists a model's layers, or compares two models by op type."""

import argparse
import os
from typing import Any

from layoutopt.cli import arguments, terminal
from layoutopt.errors import OptionError

_EPILOG = """\
examples:
  layoutopt summary model.onnx --input-shape x:1,3,224,224
  layoutopt summary model.onnx model.opt.onnx     side by side, by op type
  layoutopt summary model.onnx --csv layers.csv"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [OTHER] [options]"
    parser.epilog = _EPILOG
    parser.add_argument(
        "paths",
        nargs="*",
        action="extend",
        default=[],
        metavar="MODEL",
        help="one ONNX file, or two",
    )
    arguments.add_input_shape(parser)
    arguments.add_selection(parser, "list", "layers")
    arguments.add_json(parser)
    parser.add_argument(
        "--csv",
        nargs="?",
        const="-",
        action=_CsvFile,
        metavar="FILE.csv",
        help="print the table as CSV, or write that to a file",
    )


def run(args: argparse.Namespace) -> int:
    models, destination, to_file = args.paths, args.csv, args.csv not in (None, "-")
    if len(models) not in (1, 2):
        raise OptionError("expected one model or two (see 'layoutopt summary --help')")
    if destination == "-" and args.json:
        raise OptionError("--csv and --json cannot both go to standard output")

    from layoutopt.files.atomic import write_bytes
    from layoutopt.files.load import load
    from layoutopt.files.save import check_destination
    from layoutopt.tools.summary.summarizer import summary

    with terminal.progress() as say:
        say(f"reading {' and '.join(models)}")
        loaded: list[Any] = [load(path, lazy=True) for path in models]
        if to_file:
            for path, each in zip(models, loaded):
                check_destination(destination, each.folder)
                if os.path.realpath(path) == os.path.realpath(destination):
                    raise OptionError(f"--csv {destination} would overwrite the model")
        result = summary(
            *loaded,
            input_shape=args.input_shape,
            dim=args.dim,
            include=args.include,
            exclude=args.exclude,
        )
    if to_file:
        write_bytes(destination, result.to_csv().encode())
    if destination == "-":
        terminal.print_lines(*result.to_csv().splitlines())
    elif args.json:
        terminal.print_json(result.to_dict())
    else:
        terminal.print_tables(result._tables(), result._notes())
        terminal.print_written(destination)
    terminal.print_warnings(result.warnings)
    return 0


class _CsvFile(argparse.Action):
    """Tells the file to write from a model, as in ``--csv model.onnx``, which argparse cannot."""

    def __call__(self, parser: Any, namespace: Any, name: Any, option_string: Any = None) -> None:
        if name == "-" or name.lower().endswith(".csv"):
            namespace.csv = name
        elif os.path.isfile(name) or not namespace.paths:
            namespace.csv, namespace.paths = "-", [*namespace.paths, name]
        else:
            raise argparse.ArgumentError(self, f"writes only a file that ends in .csv, not {name}")

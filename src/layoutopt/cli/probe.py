"""``layoutopt probe``: writes a model that also outputs summaries of its inner tensors."""

import argparse

from layoutopt.cli import arguments, terminal
from layoutopt.util.serializing import versioned

_EPILOG = """\
Each new output, <tensor>_summary, holds [min, max, mean, unbiased std].

examples:
  layoutopt probe model.onnx -o probed.onnx --include encoder/
  layoutopt probe model.onnx -o probed.onnx --weights"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, or - for stdin")
    arguments.add_output(parser, "probed")
    parser.add_argument("--weights", action="store_true", help="probe weights, not activations")
    arguments.add_selection(parser, "probe", "tensors")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from layoutopt.files.load import load
    from layoutopt.files.save import check_destination, save
    from layoutopt.tools.probe import probe

    with terminal.progress() as say:
        say(f"reading {args.model}")
        original = load(args.model, lazy=True)
        output = arguments.output_path(args.output, args.model, "probed")
        check_destination(output, original.folder)
        result = probe(original, include=args.include, exclude=args.exclude, weights=args.weights)
        say(f"writing {output}")
        data_file = save(result._draft, output)
    with terminal.clear_of(output):
        if args.json:
            files = {"output": output, "data_file": data_file and str(data_file)}
            found = {"summaries": result.summaries, "warnings": result.warnings}
            terminal.print_json(versioned({**files, **found}))
        else:
            terminal.print_lines(f"probes: {len(result.summaries):,}")
            terminal.print_written(output, data_file)
        terminal.print_warnings(result.warnings)
    return 0

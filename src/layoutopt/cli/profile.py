"""``layoutopt profile``: where a real runtime's time goes, and how much of it is layout."""

import argparse

import layoutopt
from layoutopt.cli import arguments, runtimes, terminal
from layoutopt.errors import RunError

_EPILOG = """\
examples:
  layoutopt profile model.onnx --runtime openvino                  is it worth optimizing?
  layoutopt profile model.onnx model.opt.onnx --runtime openvino   what was gained?

exit codes: 0 done, 2 bad input or a missing runtime, 3 the runtime failed on a model"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")
    parser.add_argument("other", metavar="OTHER", nargs="?", help="another, to show beside it")
    runtimes.add_runtime(parser, "the runtime to ask (default: onnxruntime)")
    runtimes.add_threads(parser)
    arguments.add_input_shape(parser, "set")
    runtimes.add_seconds(parser, "--budget", "the limit for each step (default: 600)")
    parser.add_argument(
        "--no-explain", dest="explain", action="store_false", help="skip the slow search for fixes"
    )
    parser.add_argument("--report", metavar="FILE.html", help="also draw MODEL, shaded by time")
    arguments.add_json(parser)
    parser.set_defaults(target=None)


def run(args: argparse.Namespace) -> int:
    from layoutopt.files.atomic import write_bytes
    from layoutopt.files.load import load
    from layoutopt.tools.html.page import render_html

    models = {path: load(path, lazy=True) for path in (args.model, args.other) if path}
    for path, loaded in models.items():
        arguments.check_outputs(args, path, loaded.folder, None, "--report")
    keywords = runtimes.chosen(args, "threads", "input_shape", "dim", "budget", "explain")
    try:
        with terminal.progress(in_pipe=True) as say:
            first, second = models[args.model], models.get(args.other)
            found = layoutopt.profile(first, second, progress=say, **keywords)
    except RunError as error:
        terminal.print_error(str(error))
        return 3
    if args.report:
        page = render_html(first, {"target": found.target}, [found])
        write_bytes(args.report, page.encode())
    if args.json:
        terminal.print_json(found.to_dict())
    else:
        terminal.print_tables([found.table()], found.notes())
        terminal.print_written(args.report)
    return 3 if (found.other or found).error else 0

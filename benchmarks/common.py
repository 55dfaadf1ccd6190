"""What the benchmark scripts share: arguments, result files and tables.

Importing this module turns off the telemetry of the packages that the benchmarks use.
"""

import json
import os
import platform
import sys
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

HERE = Path(__file__).resolve().parent
MODELS = HERE / "models"
RESULTS = HERE / "results"
PACKAGES = ("layoutopt", "onnx", "onnxruntime", "onnxsim", "onnxslim", "openvino", "tf2onnx")


def add_only_argument(parser):
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="GLOB", help="use only the names that match"
    )


def add_model_arguments(parser):
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=MODELS,
        help="a folder of .onnx files; NAME.npz, if there is one, holds the inputs of NAME.onnx",
    )
    add_only_argument(parser)


def add_output_argument(parser, name):
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=RESULTS / f"{name}.json",
        help="the JSON results, with the Markdown tables beside them (default: %(default)s)",
    )


def select(names, globs):
    for glob in globs:
        if not any(fnmatch(name, glob) for name in names):
            sys.exit(f"{glob!r} matches none of: {', '.join(names)}")
    return [name for name in names if any(fnmatch(name, glob) for glob in globs)]


def find_models(args):
    paths = {path.stem: path for path in sorted(args.folder.glob("*.onnx"))}
    if not paths:
        sys.exit(f"no .onnx file in {args.folder}; export_models.py makes the default set")
    return [paths[name] for name in select(list(paths), args.only)]


def machine():
    cpu = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].partition(": ")[2] if names else cpu
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "cpu": cpu,
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def load_results(path):
    return json.loads(path.read_text())["results"] if path.exists() else {}


def save_results(path, results, markdown):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine(), "results": results}, indent=1) + "\n")
    path.with_suffix(".md").write_text(markdown + "\n", encoding="utf-8")


def table(header, rows):
    """A Markdown table whose columns after the first are aligned right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    first, *rest = (max(3, *map(len, column)) for column in zip(*cells))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in cells]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in rest)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def progress(line):
    print(line, file=sys.stderr, flush=True)

"""Time each mode of layoutopt beside onnxruntime's basic level, from file to file.

Each run has a process of its own, forked once a tiny model has paid for the imports, so that it
finds nothing that an earlier run has worked out. The tools take turns on each model.
"""

import argparse
import logging
import math
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import tools

PEER, DEFAULT = "onnxruntime", "layoutopt"


def timed(tool, source, target):
    """The tiny model goes first again, since a fork copies each page that it touches."""
    tools.ALL_TOOLS[tool](tools.write_tiny_model(Path(target).parent), target)
    start = time.perf_counter()
    tools.ALL_TOOLS[tool](source, target)
    return time.perf_counter() - start


def timed_apart(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(timed, *arguments).result()


def markdown(results):
    def total(tool):
        return sum(row[tool] for row in results.values())

    def cells(tool):
        ratio, model = max((row[tool] / row[DEFAULT], name) for name, row in results.items())
        median = statistics.median(row[tool] / row[DEFAULT] for row in results.values())
        against_default = (
            ["", ""] if tool in (PEER, DEFAULT) else [f"{median:.1f}", f"{ratio:.1f}, {model}"]
        )
        return [tool, f"{total(tool):.1f}", f"{total(tool) / total(PEER):.2f}", *against_default]

    header = ["tool", "s", f"/ {PEER}", "median / default", "most / default"]
    return common.table(header, map(cells, next(iter(results.values()))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_arguments(parser)
    parser.add_argument(
        "--tools",
        nargs="*",
        choices=tools.ALL_TOOLS,
        default=["layoutopt-rewrite", "layoutopt-onnxruntime", "layoutopt-qnn"],
        help=f"besides {PEER} and {DEFAULT}",
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; the fastest counts")
    common.add_output_argument(parser, "speed")
    args = parser.parse_args()
    logging.disable(logging.WARNING)

    names, results = list(dict.fromkeys([PEER, DEFAULT, *args.tools])), {}
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "out.onnx")
        for tool in names:
            tools.ALL_TOOLS[tool](tools.write_tiny_model(scratch), str(target))
        for path in common.find_models(args):
            common.progress(path.stem)
            seconds = results[path.stem] = dict.fromkeys(names, math.inf)
            for tool in names * args.repeats:
                seconds[tool] = min(seconds[tool], timed_apart(tool, str(path), str(target)))
    common.save_results(args.output, results, markdown(results))
    print(markdown(results))


if __name__ == "__main__":
    main()

"""Run `layoutopt.tune` on each model, for its time in a runtime or its traffic in an NPU compiler.

The search picks its winner from many noisy times, which flatters it. So the time that is given is
from a fresh comparison with the original, made as in latency.py.
"""

import argparse
import os
import tempfile
from pathlib import Path

import common
import latency
import layoutopt
from layoutopt.runtimes.runtime import Runtime
from running import feeds_for

RUNTIMES = ("onnxruntime", "openvino")
NPUS = ("qnn", "rknn")


def for_time(path, runtime, inputs, args):
    tuned = layoutopt.tune(path, runtime=runtime, inputs=inputs, budget=args.budget)
    if tuned.report.best == latency.ORIGINAL:
        return tuned.report, "1"
    with tempfile.TemporaryDirectory() as scratch, Runtime(runtime) as timer:
        tuned.save(best := Path(scratch, path.name))
        figures = latency.time_files(timer, path, {"best": best}, feeds_for(path), args.seconds)
    return tuned.report, latency.cell(figures, "best")


def for_traffic(path, npu, inputs, args):
    python = Path(os.environ["CONSUMERS"], npu, "bin/python")
    report = layoutopt.tune(
        path, runtime=npu, python=python, inputs=inputs, budget=args.budget
    ).report
    figures = {each.name: each.figure for each in report.candidates}
    original = figures[latency.ORIGINAL]
    return report, f"{figures[report.best] / original:.2f}" if original else "only it compiles"


def row(path, measure, args):
    inputs = file if (file := path.with_suffix(".npz")).exists() else None
    try:
        report, ratio = (for_traffic if measure in NPUS else for_time)(path, measure, inputs, args)
    except layoutopt.RunError as error:
        return ["", common.describe(error), ""]
    return [len(report.candidates), report.best, ratio]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="An NPU needs $CONSUMERS, the folder of consumers/install."
    )
    common.add_model_arguments(parser)
    parser.add_argument("--measures", nargs="+", choices=[*RUNTIMES, *NPUS], default=list(RUNTIMES))
    parser.add_argument("--budget", type=float, default=60, help="seconds for each search")
    parser.add_argument("--seconds", type=float, default=5, help="for timing each winner again")
    common.add_output_argument(parser, "tuning")
    args = parser.parse_args()

    results, header = {}, ["model, measure", "files tried", "winner", "ratio"]
    for path in common.find_models(args):
        for measure in args.measures:
            common.progress(label := f"{path.stem}, {measure}")
            results[label] = row(path, measure, args)
            table = common.table(header, [[label, *cells] for label, cells in results.items()])
            common.save_results(args.output, results, table)
    print(table)


if __name__ == "__main__":
    main()

"""Time each model before and after layoutopt, interleaved in one run.

A figure is the median, over rounds, of optimized time / original time. Times are the CPU time of
one thread, which other work on the machine disturbs less than it does the clock. A second copy of
the original runs too: how far it lands from 1 shows the noise of loading the same model twice.
A mode that leaves a model unchanged is not timed.
"""

import argparse
import hashlib
import math
import statistics
import tempfile
from pathlib import Path

import common
import layoutopt
import running
from layoutopt.rules.traits import REWRITES
from layoutopt.runtimes.runtime import Job, Runtime

ORIGINAL, CONTROL = "original", "control"
RUNTIMES = {
    "ort-on": ("onnxruntime", "default"),
    "ort-off": ("onnxruntime", "as written"),
    "openvino": ("openvino", "default"),
}
MODES = {
    "default": {},
    "onnxruntime": {"target": "onnxruntime"},
    "openvino": {"target": "openvino"},
    "rewrite": {"rewrite_ops": True},
    "attention": {"rewrite_ops": True, "opset": 23},
}


def variants(args, used_kinds):
    """The keywords of `optimize` for each variant that is asked for."""
    wanted = {mode: dict(MODES[mode]) for mode in args.modes}
    for options in wanted.values():
        if options.get("rewrite_ops"):
            options["skip_rewrite"] = args.skip_rewrite
    for kind in used_kinds:
        wanted[f"no {kind}"] = {"rewrite_ops": True, "skip_rewrite": [*args.skip_rewrite, kind]}
    return wanted


def write_variants(path, folder, args):
    """Yield each variant's name, file (None if unchanged) and report. Equal models share one."""
    kinds = []
    if args.each_kind:
        report = layoutopt.optimize(path, rewrite_ops=True, skip_rewrite=args.skip_rewrite).report
        kinds = sorted({rewritten.kind for rewritten in report.rewritten})
    for name, options in variants(args, kinds).items():
        result = layoutopt.optimize(path, **options)
        if result.report.after == result.report.before:
            yield name, None, result.report
            continue
        digest = hashlib.sha256(result.model.SerializeToString()).hexdigest()
        target = Path(folder, f"{digest}.onnx")
        result.save(target)
        yield name, target, result.report


def summarize(times, original):
    """The median ratio, and half the width of its 95% interval (the notch of a box plot)."""
    ratios = [new / old for new, old in zip(times, original)]
    low, median, high = statistics.quantiles(ratios, n=4)
    return {
        "ms": statistics.median(times),
        "ratio": median,
        "noise": 1.58 * (high - low) / math.sqrt(len(ratios)),
        "rounds": len(ratios),
    }


def time_runtime(name, path, files, seconds):
    """The figures of the original, the control and `files`. A refusal or crash is a result too."""
    (package, mode), feeds = RUNTIMES[name], running.feeds_for(path)
    paths = {ORIGINAL: path, CONTROL: path, **{file: file for file in files.values()}}
    jobs = {key: Job(file, feeds, options={"mode": mode}) for key, file in paths.items()}
    figures = {}
    with Runtime(package) as runtime:
        for key in paths:
            try:
                runtime.run(jobs[key])
            except layoutopt.RunError as error:
                figures[key] = {"error": common.describe(error)}
                del jobs[key]
        if ORIGINAL in figures:
            return {ORIGINAL: figures[ORIGINAL]}
        times = runtime.times(list(jobs.values()), seconds)
    figures |= {key: summarize(each, times[0]) for key, each in zip(jobs, times)}
    return {name: figures[files.get(name, name)] for name in (ORIGINAL, CONTROL, *files)}


def time_model(path, args):
    with tempfile.TemporaryDirectory() as scratch:
        files, transposes = {}, {}
        for name, file, report in write_variants(path, scratch, args):
            transposes[ORIGINAL] = report.before.transposes
            if file:
                files[name], transposes[name] = file, report.after.transposes
        runtimes = {
            name: time_runtime(name, path, files, args.seconds) if files else {}
            for name in args.runtimes
        }
    return {"transposes": transposes, "runtimes": runtimes}


def cell(figures, variant):
    """A ratio is bold where it is above 1 by more than its noise and the control's."""
    entry = figures.get(variant)
    if entry is None or "error" in entry:
        return "failed" if entry else ""
    if variant == ORIGINAL:
        return f"{entry['ms']:.1f} ms"
    noise = entry["noise"] + abs(figures[CONTROL]["ratio"] - 1)
    text = f"{entry['ratio']:.2f} ± {noise:.2f}"
    return f"**{text}**" if round(entry["ratio"] - 1, 2) > max(noise, 0.01) else text


def markdown(results, runtimes):
    rows = [
        [f"{model}, {variant}", count, *(cell(row["runtimes"][r], variant) for r in runtimes)]
        for model, row in results.items()
        for variant, count in row["transposes"].items()
    ]
    return common.table(["model", "Transposes", *runtimes], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_arguments(parser)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES)[:-1])
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument(
        "--skip-rewrite",
        nargs="+",
        choices=REWRITES,
        default=[],
        metavar="KIND",
        help="kinds of rewrite to leave out: %(choices)s",
    )
    parser.add_argument(
        "--each-kind",
        action="store_true",
        help="also time --rewrite-ops without each kind that it uses, to see what that kind costs",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=10,
        help="for each model in each runtime",
    )
    common.add_output_argument(parser, "latency")
    args = parser.parse_args()

    results = {}
    for path in common.find_models(args):
        common.progress(path.stem)
        results[path.stem] = time_model(path, args)
        common.save_results(args.output, results, markdown(results, args.runtimes))
    print(markdown(results, args.runtimes))


if __name__ == "__main__":
    main()

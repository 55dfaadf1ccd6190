"""Time each model before and after layoutopt, interleaved in one run.

A figure is the median, over rounds, of optimized time / original time. Times are the CPU time of
one thread, which other work on the machine disturbs less than it does the clock. A second copy of
the original runs too: how far it lands from 1 shows the noise of loading the same model twice.
A mode that leaves a model unchanged is not timed, and one that gives other numbers has failed.
Each model first has its inputs' sizes fixed.
"""

import argparse
import hashlib
import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import onnx

import common
import layoutopt
import running
from layoutopt.files.load import load
from layoutopt.files.save import save
from layoutopt.rules.traits import REWRITES
from layoutopt.runtimes.runtime import Job, Runtime, pin

ORIGINAL, CONTROL = "original", "control"
TIE = 0.03
RUNTIMES = {
    "onnxruntime": None,
    "openvino": None,
    "litert": "tflite",
    "mnn": "runtimes",
    "ncnn": "runtimes",
    "opencv": "runtimes",
}
"""With the environment of consumers/install that each runs in, if not in this one."""
MODES = {
    "default": {},
    "target": {},
    "rewrite": {"rewrite_ops": True},
    "attention": {"rewrite_ops": True, "opset": 23},
}
GROUPS = {"converted from Keras": ("tfraw", "tfopt", "qdq"), "from PyTorch": ("pt", "dyn", "pub")}


def variants(args, runtime, used_kinds):
    """The keywords of `optimize` for each variant that is asked for."""
    wanted = {mode: dict(MODES[mode]) for mode in args.modes}
    for mode, options in wanted.items():
        if mode == "target":
            options["target"] = runtime.target
        if options.get("rewrite_ops"):
            options["skip_rewrite"] = args.skip_rewrite
    for kind in used_kinds:
        wanted[f"no {kind}"] = {"rewrite_ops": True, "skip_rewrite": [*args.skip_rewrite, kind]}
    return wanted


def write_variants(path, folder, runtime, args):
    """Yield each variant's name and file (None if unchanged). Equal models share one."""
    kinds = []
    if args.each_kind:
        report = layoutopt.optimize(path, rewrite_ops=True, skip_rewrite=args.skip_rewrite).report
        kinds = sorted({rewritten.kind for rewritten in report.rewritten})
    for name, options in variants(args, runtime, kinds).items():
        result = layoutopt.optimize(path, **options)
        if result.model == onnx.load(path):
            yield name, None
            continue
        digest = hashlib.sha256(result.model.SerializeToString()).hexdigest()
        target = Path(folder, f"{digest}.onnx")
        result.save(target)
        yield name, target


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


def time_model(path, runtime, args):
    feeds = running.feeds_for(path)
    with tempfile.TemporaryDirectory() as scratch:
        save(pin(load(path), feeds), pinned := Path(scratch, "original.onnx"))
        files = dict(write_variants(pinned, scratch, runtime, args))
        return time_files(runtime, pinned, files, feeds, args.seconds)


def time_files(runtime, original, files, feeds, seconds):
    """The figures of the original, the control and `files`. A failure is a result too."""
    paths = {ORIGINAL: original, CONTROL: original, **{f: f for f in files.values() if f}}
    jobs, figures = {key: Job(file, feeds) for key, file in paths.items()}, {}
    expected = running.observe(original, feeds)
    names = [each.name for each in onnx.load(original).graph.output]
    for key in paths:
        try:
            got = runtime.run(jobs[key], like=dict(zip(names, expected.outputs)))
            running.verify(expected, replace(expected, outputs=[got[name] for name in names]))
        except (layoutopt.RunError, ValueError) as error:
            if key == ORIGINAL:
                return {ORIGINAL: {"error": common.describe(error)}}
            figures[key] = {"error": common.describe(error)}
            del jobs[key]
    times = runtime.times(list(jobs.values()), seconds)
    figures |= {key: summarize(each, times[0]) for key, each in zip(jobs, times)}
    keys = {ORIGINAL: ORIGINAL, CONTROL: CONTROL, **files}
    return {name: figures.get(key) for name, key in keys.items()}


def change(figures, variant):
    """A variant's ratio, and its noise together with the control's."""
    if not (entry := figures[variant]):
        return 1, 0
    return entry["ratio"], entry["noise"] + abs(figures[CONTROL].get("ratio", 1) - 1)


def cell(figures, variant):
    """A ratio is bold where it is above 1 by more than the noise."""
    entry = figures.get(variant)
    if entry is None or "error" in entry:
        return "failed" if entry else ""
    if variant == ORIGINAL:
        return f"{entry['ms']:.1f} ms"
    ratio, noise = change(figures, variant)
    text = f"{ratio:.2f} ± {noise:.2f}"
    return f"**{text}**" if ratio - 1 > max(noise, TIE) else text


def total(models, routes, variant):
    """The mean ratio, and the wins, ties and losses, over the models that the runtime can run."""
    rows = [f for name, f in models.items() if name.startswith(routes) and variant in f]
    changes = [change(f, variant) for f in rows if "error" not in (f[variant] or ())]
    wins, losses = (sum(sign * (r - 1) > max(n, TIE) for r, n in changes) for sign in (-1, 1))
    mean = f"{statistics.geometric_mean(r for r, _ in changes):.2f}" if changes else "none"
    return f"{mean} ({wins}, {len(changes) - wins - losses}, {losses + len(rows) - len(changes)})"


def markdown(results):
    tables = []
    for runtime, models in results.items():
        names = [*dict.fromkeys(n for figures in models.values() for n in figures if n != CONTROL)]
        rows = [[model, *(cell(figures, n) for n in names)] for model, figures in models.items()]
        for group, routes in GROUPS.items():
            rows.append([f"*{group}*", "", *(total(models, routes, n) for n in names[1:])])
        tables.append(f"### {runtime}\n\n{common.table(['model', *names], rows)}")
    return "\n\n".join(tables)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_arguments(parser)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES)[:-1])
    parser.add_argument("--runtimes", nargs="+", choices=RUNTIMES, default=list(RUNTIMES)[:2])
    parser.add_argument("--home", type=Path, help="the folder that consumers/install filled")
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
    for name in args.runtimes:
        python = args.home / RUNTIMES[name] / "bin/python" if args.home and RUNTIMES[name] else None
        with Runtime(name, python=python) as runtime:
            results[f"{name} {runtime.version}"] = models = {}
            for path in common.find_models(args):
                common.progress(f"{path.stem} in {name}")
                models[path.stem] = time_model(path, runtime, args)
                common.save_results(args.output, results, markdown(results))
    print(markdown(results))


if __name__ == "__main__":
    main()

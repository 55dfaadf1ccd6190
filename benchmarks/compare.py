"""Compare layoutopt with its peers on Transposes left, bytes moved, time and peak memory.

Every result is run in onnxruntime, and counts only if its outputs equal the original's. Exits
with 1 if one of layoutopt's does not.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import common
import running
import tools

ORIGINAL = "original"

# Each figure's title, unit, format, and how the models' values make the last row.
FIGURES = {
    "transposes": ("Transposes left", 1, ",.0f", sum),
    "bytes_moved": ("Bytes moved (MB)", 1e6, ",.1f", sum),
    "seconds": ("Time, file to file (s)", 1, ",.2f", sum),
    "peak_bytes": ("Peak memory (MB)", 1e6, ",.0f", max),
}


def compare_model(path, args):
    """Yield the figures of the original, then those of each tool."""
    feeds = running.feeds_for(path)
    original = running.observe(path, feeds)
    yield ORIGINAL, {"transposes": original.transposes, "bytes_moved": original.bytes_moved}
    for tool in args.tools:
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch, path.name)
            figures = tools.measure(tool, path, target, args)
            if "error" not in figures:
                figures |= judge(original, target, feeds)
        yield tool, figures


def judge(original, path, feeds):
    try:
        optimized = running.observe(path, feeds)
        running.verify(original, optimized)
    except Exception as error:  # onnxruntime's errors share no narrower base
        return {"error": common.describe(error)}
    return {"transposes": optimized.transposes, "bytes_moved": optimized.bytes_moved}


def totals(results, key):
    """One figure over all models, for each tool that has run on them all.

    Where a tool failed, its user keeps the original, so the original's Transposes count.
    """
    combine = FIGURES[key][3]
    combined = {}
    for tool in (ORIGINAL, *tools.TOOLS):
        if all(tool in row for row in results.values()):
            figures = [row[ORIGINAL] | row[tool] for row in results.values()]
            if values := [entry[key] for entry in figures if key in entry]:
                combined[tool] = combine(values)
    return combined


def figure_table(results, key):
    _, unit, form, combine = FIGURES[key]

    def cell(figures):
        if key in figures:
            return format(figures[key] / unit, form)
        return "failed" if "error" in figures else ""

    cells = {
        tool: [cell(row.get(tool, {})) for row in results.values()]
        for tool in (ORIGINAL, *tools.TOOLS)
    }
    overall = totals(results, key)
    columns = {
        tool: [*column, cell({key: overall[tool]}) if tool in overall else ""]
        for tool, column in cells.items()
        if any(column)
    }
    labels = [*results, "**total**" if combine is sum else "**most**"]
    return common.table(["model", *columns], zip(labels, *columns.values()))


def markdown(results):
    parts = [f"## {title}\n\n{figure_table(results, key)}" for key, (title, *_) in FIGURES.items()]
    failures = [
        f"- {tool} on {model}: `{figures['error']}`"
        for model, row in results.items()
        for tool, figures in row.items()
        if "error" in figures
    ]
    if failures:
        note = (
            "In the last rows, a failure counts with the original's Transposes and bytes, and one "
            "that wrote no model adds no time or memory."
        )
        parts += ["## Failures", note, "\n".join(failures)]
    return "\n\n".join(parts)


def draw_chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    figure.suptitle(f"{len(results)} models; shorter is better")
    for axes, (key, (title, unit, form, combine)) in zip(
        figure.subplots(2, 2).flat, FIGURES.items()
    ):
        values = {tool: value / unit for tool, value in totals(results, key).items()}
        colours = ["#2563eb" if tool.startswith("layoutopt") else "#9ca3af" for tool in values]
        bars = axes.barh(list(values), list(values.values()), color=colours)
        axes.bar_label(bars, [format(value, form) for value in values.values()], padding=3)
        axes.set_title(f"{title}, {'total' if combine is sum else 'most'}", loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_model_arguments(parser)
    tools.add_arguments(parser, default=list(tools.TOOLS))
    common.add_output_argument(parser, "compare")
    parser.add_argument(
        "--merge", action="store_true", help="keep the output's results for other tools and models"
    )
    args = parser.parse_args()

    results = common.load_results(args.output) if args.merge else {}
    failed = False
    for path in common.find_models(args):
        for tool, figures in compare_model(path, args):
            results.setdefault(path.stem, {})[tool] = figures
            failed |= tool.startswith("layoutopt") and "error" in figures
            common.progress(f"{path.stem}, {tool}: {figures.get('error') or figures['transposes']}")
        common.save_results(args.output, results, markdown(results))
    draw_chart(results, args.output.with_suffix(".png"))
    print(markdown(results))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

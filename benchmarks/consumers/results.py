"""The tables and the chart of `compare_targets`, from outcomes by consumer, model and version."""

from collections import Counter

import command  # noqa: F401 (puts `common` on the path)
import common
from consumer import CONSUMERS, NPUS

VERSIONS = ORIGINAL, DEFAULT, TARGET = "original", "default", "--target"
TIE = 0.03
"""A figure within this share of the original's is a tie."""


def is_broken(row):
    return not row[ORIGINAL]["fault"] and any(row[version]["fault"] for version in VERSIONS)


def figure(name, outcome):
    return None if outcome["fault"] else outcome["figures"].get(CONSUMERS[name].figure)


def on_cpu(outcome):
    return len(outcome["figures"].get("on_cpu", ()))


def comparable(name, rows):
    """The models for which the consumer gives a figure as they come."""
    return {model: row for model, row in rows.items() if figure(name, row[ORIGINAL]) is not None}


def ratio(name, row, version):
    """To the original's figure. None if the version failed, or if only the original's is 0."""
    old, new = figure(name, row[ORIGINAL]), figure(name, row[version])
    return 1.0 if old == new else new / old if old and new is not None else None


def verdict(name, row, version):
    share, more_on_cpu = ratio(name, row, version), on_cpu(row[version]) - on_cpu(row[ORIGINAL])
    if share is None or more_on_cpu > 0:
        return "worse"
    # Work that comes back from the CPU adds to the NPU's traffic.
    return "better" if more_on_cpu or share < 1 - TIE else "worse" if share > 1 + TIE else "tie"


def cells(name, row):
    def cell(version):
        outcome = row[version]
        if (value := figure(name, outcome)) is None:
            return "fails" if outcome["fault"] else "no figure"
        text = f"{value / 1000:,.0f}" if CONSUMERS[name].figure.endswith("bytes") else str(value)
        return text + f" ({on_cpu(outcome)} on CPU)" * bool(on_cpu(outcome))

    return [cell(version) for version in VERSIONS]


def meaning(name):
    return CONSUMERS[name].meaning + ", compiler's estimate" * (name in NPUS)


def summary(name, rows):
    rows, parts = list(comparable(name, rows).values()), []
    for version in DEFAULT, TARGET:
        shares = [share for row in rows if (share := ratio(name, row, version)) is not None]
        verdicts = Counter(verdict(name, row, version) for row in rows)
        parts.append(f"{sum(shares) / len(shares):.2f}" if shares else "")
        parts.append(" / ".join(str(verdicts[each]) for each in ("better", "tie", "worse")))
    totals = (str(sum(on_cpu(row[version]) for row in rows)) for version in VERSIONS)
    cpu = " / ".join(totals) if name in NPUS else ""
    return [f"{CONSUMERS[name].title}: {meaning(name)}", len(rows), *parts, cpu]


def markdown(found):
    tally = "better / tie / worse"
    header = ["consumer", "models", DEFAULT, tally, f"`{TARGET}`", tally, "ops on the CPU"]
    parts = [
        common.table(header, [summary(name, rows) for name, rows in found.items()]),
        "Each figure is the mean of the models' ratios to the original, over those that the "
        f"consumer handles as they come. A tie is within {TIE:.0%}. A failure is worse, and a "
        "change in the number of ops on the CPU outranks the figure. Those ops are given for the "
        "original, the default and the target.",
    ]
    for name, rows in found.items():
        consumer = CONSUMERS[name]
        unit = " (kB)" * consumer.figure.endswith("bytes")
        header = ["model", ORIGINAL, DEFAULT, f"`{TARGET} {consumer.target}`"]
        parts.append(f"## {consumer.title}: {meaning(name)}{unit}")
        parts.append(
            common.table(header, [[model, *cells(name, row)] for model, row in rows.items()])
        )
    return "\n\n".join(parts)


def draw(found, path):
    """A panel for each consumer, with two bars for each model."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels = {name: kept for name, rows in found.items() if (kept := comparable(name, rows))}
    if not panels:
        return
    names, colours = list(panels), {DEFAULT: "#9ca3af", TARGET: "#2563eb"}
    lines = [names[start : start + 2] for start in range(0, len(names), 2)]
    heights = [max(len(panels[name]) for name in line) + 2 for line in lines]
    chart = Figure(figsize=(11, 0.8 + 0.3 * sum(heights)), layout="constrained")
    grid = chart.add_gridspec(len(lines), 2, height_ratios=heights)
    for index, name in enumerate(names):
        _draw_panel(chart.add_subplot(grid[divmod(index, 2)]), name, panels[name], colours)
    chart.suptitle("Work relative to the original model (dashed line); shorter is better")
    keys = [Patch(color=colour, label=version) for version, colour in colours.items()]
    chart.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    chart.savefig(path, dpi=100)


def _draw_panel(axes, name, rows, colours, longest=1.6):
    for offset, (version, colour) in zip((-0.21, 0.21), colours.items()):
        for place, row in enumerate(rows.values()):
            share = ratio(name, row, version)
            label = "fails" if row[version]["fault"] else "up from 0"
            label = label if share is None else f"{share:.2f}"
            if (old := on_cpu(row[ORIGINAL])) != (new := on_cpu(row[version])):
                label += f", CPU ops {old} → {new}"
            ink = "#dc2626" if verdict(name, row, version) == "worse" else "#374151"
            bar = axes.barh(place + offset, min(share or 0, longest), 0.4, color=colour)
            backing = {"color": "white", "pad": 0}
            axes.bar_label(bar, [label], padding=3, fontsize=7.5, color=ink, bbox=backing)
    axes.axvline(1, color="#374151", linestyle="--", linewidth=0.8, zorder=1)
    axes.set_title(f"{CONSUMERS[name].title}: {meaning(name)}", loc="left", fontsize=10)
    axes.set_yticks(range(len(rows)), list(rows), fontsize=9)
    axes.set(xticks=[], xlim=(0, longest + 0.2), ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right", "bottom"]].set_visible(False)

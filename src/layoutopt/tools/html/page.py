"""Fills the page's template. Text from the model is escaped, or travels as JSON."""

import json
from base64 import b64encode
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from html import escape
from importlib.resources import files
from string import Template

from layoutopt import __version__
from layoutopt.files.load import Loaded
from layoutopt.interface.inputs import pin_input_shapes
from layoutopt.interface.sizes import assume_typical_sizes
from layoutopt.ir.copying import copy_of
from layoutopt.ir.model import Model
from layoutopt.report import Report
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.explain.explainer import Analysis
from layoutopt.tools.explain.option_changes import Keywords
from layoutopt.tools.graphs import title_of
from layoutopt.tools.html.diagram import Diagram
from layoutopt.tools.profile.result import Profile
from layoutopt.util.text import printable


def render_html(original: Loaded, keywords: Keywords, profiles: Sequence[Profile] = ()) -> str:
    """Makes a self-contained page about what `optimize` does to `original` with `keywords`.

    `profiles` are of the original and then of the result. Their times shade the layers.
    """
    analysis = Analysis(original, keywords)
    given = copy_of(analysis.trials.imported(keywords.get("opset")))
    pin_input_shapes(given, keywords.get("input_shape"), keywords.get("dim"))
    assume_typical_sizes(given, keywords.get("typical"))
    infer_shapes(given, analysis.options)
    answer, report, script = analysis.explanation, analysis.report, _asset("page.js")
    if profiles[1:]:
        report = replace(report, measured=profiles[0].counts())
    diagram = Diagram(given, analysis)
    times = [{printable(n): ms for n, ms in one.node_milliseconds.items()} for one in profiles]
    notes = [
        *(profiles[0].verdict() if profiles else ()),
        *report.notes(),
        *map(str, answer.near_misses),
        *(f"warning: {each}" for each in answer.warnings if each not in report.warnings),
    ]
    tried = [(trial.flags, f"{trial.transposes:,}") for trial in answer.trials]
    return Template(_asset("page.html")).substitute(
        title=_text(title_of(original, str(original.proto.graph.name) or "model")),
        version=__version__,
        verdict=_text(" ".join(answer.verdict())),
        figures="".join(_figures(report)),
        ops=_table_rows(_op_counts(analysis.trials.imported(None), analysis.optimized)),
        tried=_table_rows(tried),
        notes="".join(f"<li>{_text(note)}</li>" for note in notes),
        data=json.dumps(diagram.data() | {"times": times}, separators=(",", ":")).replace(
            "<", "\\u003c"
        ),
        style=_asset("page.css"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _asset(name: str) -> str:
    return files("layoutopt.tools.html").joinpath(name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    return escape(printable(text))


def _figures(report: Report) -> Iterator[str]:
    for label, before, after in report.rows():
        figures = f"<span>{before}</span> &rarr; <b>{after}</b>"
        yield f"<div><dt>{_text(label)}</dt><dd>{figures}</dd></div>"


def _op_counts(given: Model, optimized: Model) -> Iterator[tuple[str, ...]]:
    """Yields each op type's counts. Transpose comes first, and then the ops that changed most."""
    old, new = (Counter(node.op for node in model.nodes()) for model in (given, optimized))
    ops = sorted({*old, *new}, key=lambda op: (-abs(new[op] - old[op]), -old[op], op))
    for op in dict.fromkeys(["Transpose", *ops]):
        change = new[op] - old[op]
        yield op, f"{old[op]:,}", f"{new[op]:,}", f"{change:+,}" if change else ""


def _table_rows(rows: Iterable[tuple[str, ...]]) -> str:
    return "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows)

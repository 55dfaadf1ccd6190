"""Makes docs/operators.md from the op records."""

from layoutopt.ops.fixed import FIXED_DOMAINS
from layoutopt.ops.registry import OPS
from layoutopt.serde.importer import NEWEST_OPSET, OLDEST_OPSET

INTRO = f"""\
# Operators

<!-- Generated from src/layoutopt/ops by `python docs/make_pages.py`. -->

The rules cover opsets {OLDEST_OPSET} to {NEWEST_OPSET}. An op version newer than that keeps its
layout, and so does any op that is not listed here, until you
[describe it](usage.md#custom-ops). [`--rewrite-ops`](targets.md#rewriting-ops) frees
several of the ops that need a certain order.
"""


def section(title, rows):
    lines = [f"| {ops} | {text[0].upper()}{text[1:]}. |" for ops, text in rows]
    return "\n".join([f"## {title}", "", "| Operators | Layout |", "|---|---|", *lines, ""])


def rows(wanted):
    """The ops that share a sentence share a row."""
    groups = {}
    for op in sorted(OPS, key=lambda op: ("." in op, op)):
        if wanted(OPS[op]):
            groups.setdefault(OPS[op].layout, []).append(op)
    return [(", ".join(ops), text) for text, ops in groups.items()]


def page():
    domains = [(f"All of {domain}", reason) for domain, reason in FIXED_DOMAINS.items()]
    return "\n".join(
        [
            INTRO,
            section("With a rule", rows(lambda family: family.rule)),
            section("Part of the graph's structure", rows(lambda family: family.structural)),
            section("Fixed", rows(lambda family: not (family.rule or family.structural)) + domains),
        ]
    )

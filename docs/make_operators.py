"""Writes docs/operators.md from the rule table."""

from pathlib import Path

from layoutopt.rules.table import FIXED, FIXED_DOMAINS, RULED, STRUCTURAL
from layoutopt.serde.importer import NEWEST_OPSET, OLDEST_OPSET

INTRO = f"""\
# Operators

<!-- Generated from src/layoutopt/rules/table.py by `python docs/make_operators.py`. -->

The rules cover opsets {OLDEST_OPSET} to {NEWEST_OPSET}. An op version newer than that keeps its
layout, and so does any op that is not listed here, until you
[describe it](pipelines.md#custom-ops). [`--rewrite-ops`](rewrite-ops.md) frees several of the ops
that need a certain order.
"""


def section(title, rows):
    lines = [f"| {ops} | {text[0].upper()}{text[1:]}. |" for ops, text in rows]
    return "\n".join([f"## {title}", "", "| Operators | Layout |", "|---|---|", *lines, ""])


def rows(families):
    return [
        (", ".join(sorted(family.ops, key=lambda op: ("." in op, op))), family.freedom)
        for family in families
    ]


def page():
    domains = [(f"All of {domain}", reason) for domain, reason in FIXED_DOMAINS.items()]
    return "\n".join(
        [
            INTRO,
            section("With a rule", rows(RULED)),
            section("Part of the graph's structure", rows(STRUCTURAL)),
            section("Fixed", rows(FIXED) + domains),
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("operators.md").write_text(page())

"""Who reads each value, which the graph itself does not record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from layoutopt.graph.ir import Node, Value


def readers_of(nodes: Iterable[Node]) -> defaultdict[Value, list[Node]]:
    """For each value, those of `nodes` that read it, in order."""
    readers = defaultdict(list)
    for node in nodes:
        for value in node.reads():
            readers[value].append(node)
    return readers

"""Makes the boxes that stand for the inputs, layers and outputs of one scope."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ops.registry import is_constant
from layoutopt.plan.strip import is_known
from layoutopt.tools.explain.provenance import Provenance


@dataclass(eq=False)
class Box:
    key: Hashable
    """The key is the same for one layer in both models."""
    op: str
    """This is an op type, or ``"input"`` or ``"output"``."""
    name: str
    value: Value | None
    """The box shows the shape and layout of this tensor."""
    node: Node | None = None
    layout: str = "none"
    """This is ``"first"`` or ``"last"`` for where the channels are, ``"other"``, or ``"none"``."""
    sources: list[Box] = field(default_factory=list)


def boxes_of(graph: Graph, provenance: Provenance, layouts: dict[Value, str]) -> list[Box]:
    """Lists the boxes of a scope in running order. Weights and arithmetic on shapes get none."""
    repeats = Counter[Hashable]()
    writers: dict[Value, Box] = {}
    boxes = []
    for box, reads, writes in _parts(graph, provenance):
        if box is None:  # a Transpose of a constant stays joined to the layer that it feeds
            if reads and (writer := writers.get(reads[0])) and is_fixed(reads[0]):
                writers |= dict.fromkeys(writes, writer)
            continue
        repeats[box.key] += 1
        box.key = box.key, repeats[box.key]
        box.layout = layouts.get(box.value, "none") if box.value else "none"
        box.sources = list(dict.fromkeys(writers[value] for value in reads if value in writers))
        writers |= dict.fromkeys(writes, box)
        boxes.append(box)
    return boxes


def is_fixed(value: Value) -> bool:
    """Tells whether `value` is a weight, or is computed from weights and shapes alone."""
    return is_known(value) or (value.data is None and is_constant(value))


def _parts(
    graph: Graph, provenance: Provenance
) -> Iterator[tuple[Box | None, list[Value], list[Value]]]:
    """Yields each input, node and output as its box or None, its operands and its results."""
    captured = (inner for outer, inner in graph.captures if not is_fixed(outer))
    for value in (*graph.inputs, *captured):
        if value not in graph.initializers:
            yield Box(("input", provenance.sources[value]), "input", value.name, value), [], [value]
    for node in graph.nodes:
        writes, box = list(filter(None, node.outputs)), None
        if node.op == "Transpose" or node.bodies or not all(map(is_fixed, writes)):
            key = node.name or (node.op, *map(provenance.sources.get, writes))
            box = Box(key, node.op, node.label, writes[0] if writes else None, node)
        yield box, node.reads(), writes
    for index, value in enumerate(graph.outputs):
        yield Box(("output", index), "output", value.name, value), [value], []

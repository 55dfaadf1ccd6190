"""The boxes that stand for the inputs, layers and outputs of one scope."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ops.registry import is_constant
from layoutopt.plan.strip import is_known
from layoutopt.tools.explain.places import Survey
from layoutopt.tools.html.colours import layouts_of


@dataclass(eq=False)
class Box:
    key: Hashable
    """The key is the same for one layer in both models."""
    op: str
    """An op type, or ``"input"`` or ``"output"``."""
    name: str
    value: Value | None
    """The tensor whose shape and layout it shows."""
    node: Node | None = None
    layout: str = "none"
    """``"first"`` or ``"last"`` for where the channels are, ``"other"``, or ``"none"``."""
    sources: list[Box] = field(default_factory=list)


def boxes_of(graph: Graph, survey: Survey) -> list[Box]:
    """The boxes of a scope in running order. Weights and arithmetic on shapes get none."""
    layouts, repeats = layouts_of(graph), Counter[Hashable]()
    writers: dict[Value, Box] = {}
    boxes = []
    for box, reads, writes in _parts(graph, survey):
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


def _parts(graph: Graph, survey: Survey) -> Iterator[tuple[Box | None, list[Value], list[Value]]]:
    """Yields each input, node and output as its box or None, its operands and its results."""
    captured = (inner for outer, inner in graph.captures if not is_fixed(outer))
    for value in (*graph.inputs, *captured):
        if value not in graph.initializers:
            yield Box(("input", survey.places[value]), "input", value.name, value), [], [value]
    for node in graph.nodes:
        writes, box = list(filter(None, node.outputs)), None
        if node.op == "Transpose" or node.bodies or not all(map(is_fixed, writes)):
            box = Box(
                node_key(node, survey), node.op, node.label, writes[0] if writes else None, node
            )
        yield box, node.reads(), writes
    for index, value in enumerate(graph.outputs):
        yield Box(("output", index), "output", value.name, value), [value], []


def node_key(node: Node, survey: Survey) -> Hashable:
    """Identifies a node in both models: by its name, or else by its op and its outputs."""
    return node.name or (node.op, *(survey.places[value] for value in node.outputs if value))

"""Lines up the graphs before and after, row by row, as the data that the page draws."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from layoutopt.ir.counting import transposes
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Model, Node
from layoutopt.ir.operands import transpose_perm
from layoutopt.ops.registry import is_view
from layoutopt.tools.explain.explainer import Analysis
from layoutopt.tools.explain.provenance import Provenance, exchanges
from layoutopt.tools.explain.result import Blocker
from layoutopt.tools.graphs import scope_titles, shown_shape
from layoutopt.tools.html.boxes import Box, boxes_of, is_fixed
from layoutopt.tools.html.colours import layouts_of
from layoutopt.util.text import human_bytes, printable, shape_text

Row = tuple[Box | None, Box | None]
Data = dict[str, Any]


class Fact(NamedTuple):
    """A line of the explanation that a click gives."""

    label: str
    text: str
    name: str = ""
    """The line is about the layer or tensor of this name."""


class Diagram:
    """`rows` holds a title for each scope, and then its pairs of boxes."""

    def __init__(self, given: Model, analysis: Analysis) -> None:
        """Pairs the boxes of both models, whose shapes must have been inferred."""
        optimized, new = analysis.optimized, analysis.provenance
        old = Provenance(given, new.given)
        self.remaining, self.cancelled = analysis.remaining, analysis.cancelled
        self.exchanges = {node: each for each in exchanges(old, new) for node in each.old}
        self.sizes = dict(transposes(given))
        self.rows: list[Row | str] = []
        titles, later = scope_titles(given), {id(each.proto): each for each in optimized.scopes()}
        colours = layouts_of(given) | layouts_of(optimized)
        for graph in (given.graph, *titles):
            twin = later.get(id(graph.proto))  # the pass makes no scope, but may drop one
            before = boxes_of(graph, old, colours)
            after = boxes_of(twin, new, colours) if twin else []
            self.rows += [titles.get(graph, "main graph"), *_aligned(before, after)]

        pairs = [(index, row) for index, row in enumerate(self.rows) if not isinstance(row, str)]
        self.index = {box: index for index, row in pairs for box in row if box}
        self.twins = {a: b for _, row in pairs for a, b in (row, row[::-1]) if a and b}
        self.node_rows = {box.node: index for box, index in self.index.items() if box.node}
        self.named: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index, (_, box) in pairs:
            if box:
                self.named[box.op, box.name].append(index)
        self.readers: dict[Box, list[Box]] = defaultdict(list)
        for box in self.index:
            for source in box.sources:
                self.readers[source].append(box)

    def data(self) -> Data:
        """Returns the rows, and the rows of the remaining Transposes from the largest down."""
        return {
            "rows": [
                {"title": printable(row)} if isinstance(row, str) else self._row(*row)
                for row in self.rows
            ],
            "remaining": [self.node_rows[node] for node in self.remaining],
        }

    def _row(self, before: Box | None, after: Box | None) -> Data:
        boxes = [before and self._box(before), after and self._box(after)]
        changed = not (before and after) or before.op == "Transpose" or _differ(before, after)
        return {"boxes": boxes, "changed": changed}

    def _box(self, box: Box) -> Data:
        shape = shown_shape(box.value)
        data = {
            "op": printable(box.op),
            "name": printable(box.name),
            "shape": "" if shape is None else printable(shape_text(shape)),
            "layout": box.layout,
            "sources": [self.index[source] for source in box.sources],
        }
        node = box.node
        if node in self.remaining:
            return data | self._remaining(node)
        if node and node in self.cancelled:
            why = Fact("Why", "The target runs the op beside it channels last, so it never runs.")
            return data | _marked("cancelled", nominal_bytes(node.reads()[0]), [why], [])
        if node not in self.exchanges:
            return data
        old, new = self.exchanges[node]
        if len(old) == len(new) == 1:
            return data | {"mark": "stays", "successor": self.node_rows[new[0]]}
        return data | self._removed(box, node)

    def _remaining(self, node: Node) -> Data:
        each = self.remaining[node]
        facts = [
            Fact("Shape", each.move),
            Fact("Perm", shape_text(each.perm) if each.perm else ""),
            Fact("In", each.scope or ""),
            Fact("From", each.before.cause, each.before.name),
            Fact("To", each.after.cause, each.after.name),
            Fact("Note", each.note or ""),
            *(Fact("Or" if index else "Fix", line) for index, line in enumerate(each.advice())),
        ]
        rows = (
            self._blocker_row(blocker, self.node_rows[node])
            for blocker in (each.before, each.after)
        )
        return _marked("remains", each.bytes, facts, [row for row in rows if row is not None])

    def _blocker_row(self, blocker: Blocker, near: int) -> int | None:
        rows = self.named.get((blocker.op or blocker.kind, blocker.name), ())
        return min(rows, key=lambda row: abs(row - near), default=None)

    def _removed(self, box: Box, node: Node) -> Data:
        shapes = [shown_shape(value) for value in (node.input(0), box.value)]
        move = " -> ".join("?" if shape is None else shape_text(shape) for shape in shapes)
        facts = [Fact("Shape", move), Fact("Perm", shape_text(transpose_perm(node)))]
        ends = {"From": self._layer(box, forward=False), "To": self._layer(box, forward=True)}
        for label, end in ends.items():
            if end:
                facts.append(Fact(label, f"{end.op}: {self._fate(end)}", end.name))
        why = "Its two sides now agree on a layout, or share a Transpose that remains."
        old, new = self.exchanges[node]
        if new:
            why = (
                f"The layers around it changed layout, which traded {len(old)} for {len(new)} new."
            )
        if is_fixed(node.reads()[0]):
            why = "It read a constant, which is now stored in the layout that is needed."
        facts.append(Fact("Why", why))
        rows = [self.index[end] for end in ends.values() if end]
        return _marked("removed", self.sizes[node], facts, rows)

    def _layer(self, box: Box, forward: bool) -> Box | None:
        """Finds the nearest box before or after `box` that is not a Reshape or another view."""
        while near := self.readers[box] if forward else box.sources:
            box = near[0]
            if not is_view(box.op):
                return box
        return None

    def _fate(self, box: Box) -> str:
        twin = self.twins.get(box)
        if twin is None or twin.op != box.op:
            return f"became a {twin.op}" if twin else "was replaced"
        old, new = shown_shape(box.value), shown_shape(twin.value)
        if not _differ(box, twin):
            return "is as it was" if box.node is None else "writes what it did before"
        if new is None or new == old:
            return "now writes another tensor"
        return f"is now {shape_text(new)}" if box.node is None else f"now writes {shape_text(new)}"


def _marked(mark: str, size: int, facts: list[Fact], blockers: list[int]) -> Data:
    lines = [list(map(printable, fact)) for fact in facts if fact.text]
    return {"mark": mark, "size": human_bytes(size), "facts": lines, "blockers": blockers}


def _differ(before: Box, after: Box) -> bool:
    old, new = (
        (box.op, box.value and box.value.name, shown_shape(box.value)) for box in (before, after)
    )
    return old != new


def _aligned(before: Sequence[Box], after: Sequence[Box], views: bool = False) -> Iterator[Row]:
    """Yields both lists in their own order, and puts a layer that both have on one row.

    The pass keeps the order of layers, but makes views where they are first needed. So the layers
    are paired first, and then a second call pairs the `views` between each two of them.
    """
    positions = {box.key: index for index, box in enumerate(before) if views or not is_view(box.op)}
    between = _unpaired if views else partial(_aligned, views=True)
    done, waiting = 0, list[Box]()
    for box in after:
        position = positions.get(box.key, -1)
        if position < done:
            waiting.append(box)
            continue
        yield from between(before[done:position], waiting)
        yield before[position], box
        done, waiting = position + 1, []
    yield from between(before[done:], waiting)


def _unpaired(before: Sequence[Box], after: Sequence[Box]) -> Iterator[Row]:
    yield from ((None, new) for new in after)
    yield from ((gone, None) for gone in before)

"""Tells which Transposes of one optimized model live on in another, perhaps moved or renamed.

Both descend from one original, which serves as the map. A *place* on it is a tensor together with
its transposed and reshaped copies.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from layoutopt.ir.model import FunctionKey, Graph, Model, Node, Value
from layoutopt.ir.names import origin
from layoutopt.ops.registry import is_view

_UNTOUCHED = 1_000_000
"""The length of a step to a place that is the same in both models: no Transpose moved over it."""


@dataclass
class Survey:
    """Where on the map the tensors and Transposes of one model lie."""

    places: dict[Value, int] = field(default_factory=dict)
    names: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    transposes: dict[Node, int] = field(default_factory=dict)


class Places:
    def __init__(self, original: Model) -> None:
        self._by_name: dict[tuple[FunctionKey | None, str], int] = {}
        self._neighbours: dict[int, dict[int, None]] = defaultdict(dict)
        self._count = 0
        for owner, graph in _tops(original):
            self._chart(graph, owner, {})
        for (owner, name), place in list(self._by_name.items()):
            self._by_name.setdefault((owner, origin(name)[0]), place)

    def _chart(self, graph: Graph, owner: FunctionKey | None, places: dict[Value, int]) -> None:
        def add(value: Value, copied: Value | None = None) -> int:
            self._count += 1
            place = places[value] = places[copied] if copied else self._count
            self._by_name.setdefault((owner, value.name), place)
            return place

        for outer, inner in graph.captures:
            add(inner, outer)
        for value in (*graph.inputs, *graph.initializers):
            add(value)
        for node in graph.nodes:
            near = node.reads()
            for body in node.bodies:
                self._chart(body, owner, places)
                near += [*body.inputs, *body.outputs]
            for written in filter(None, node.outputs):
                place = add(written, node.input(0) if is_view(node.op) else None)
                for value in near:
                    self._neighbours[place][places[value]] = None
                    self._neighbours[places[value]][place] = None

    def survey(self, model: Model, cancelled: Collection[Node] = ()) -> Survey:
        """A tensor whose name tells nothing lies where its first operand does."""
        survey, known = Survey(), self._by_name

        def add(value: Value, owner: FunctionKey | None, operand: Value | None = None) -> None:
            place = known.get((owner, value.name)) or known.get((owner, origin(value.name)[0]))
            place = survey.places[value] = place or (survey.places[operand] if operand else 0)
            survey.names[place].add(value.name)

        pending = _tops(model)
        while pending:
            owner, graph = pending.pop()
            for value in (*graph.inputs, *graph.initializers):
                add(value, owner)
            for outer, inner in graph.captures:
                add(inner, owner, outer)
            for node in graph.nodes:
                pending += [(owner, body) for body in node.bodies]
                for written in filter(None, node.outputs):
                    add(written, owner, node.input(0))
                if node.op == "Transpose" and node not in cancelled and (read := node.input(0)):
                    survey.transposes[node] = survey.places[read]
        return survey

    def successors(self, old: Survey, new: Survey) -> dict[Node, Node]:
        """For each Transpose of `old` that `new` has not lost, the one that stands for it.

        All those of `new` search outward at one pace, and each claims the first that it meets.
        """
        unclaimed: dict[int, list[Node]] = defaultdict(list)
        for node, place in old.transposes.items():
            unclaimed[place].append(node)
        claims: dict[Node, Node] = {}
        seekers: list[Node] = []
        for node, place in new.transposes.items():
            perm = node.attribute("perm")
            if twin := next((n for n in unclaimed[place] if n.attribute("perm") == perm), None):
                unclaimed[place].remove(twin)
                claims[twin] = node
            else:
                seekers.append(node)
        queue = [(0, index, new.transposes[node]) for index, node in enumerate(seekers)]
        searching = {index: {place} for _, index, place in queue}
        while queue and searching and len(claims) < len(old.transposes):
            distance, index, place = heapq.heappop(queue)
            if index not in searching:
                continue
            if unclaimed[place]:
                claims[unclaimed[place].pop()] = seekers[index]
                del searching[index]
                continue
            for near in self._neighbours[place]:
                if near not in searching[index]:
                    searching[index].add(near)
                    step = _UNTOUCHED if old.names[near] == new.names[near] else 1
                    heapq.heappush(queue, (distance + step, index, near))
        return claims


def _tops(model: Model) -> list[tuple[FunctionKey | None, Graph]]:
    """The scopes that each have names of their own."""
    return [(None, model.graph), *model.functions.items()]

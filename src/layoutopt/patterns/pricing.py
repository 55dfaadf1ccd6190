"""Decides for each match whether replacing it pays, by the price that the planner minimizes.

A replacement often pays only once the layers around it have taken other layouts. So the match is
cut out together with those layers, and that *window* is planned both ways.
"""

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from layoutopt.ir.copying import copy_of
from layoutopt.ir.model import Graph, Model, Node, Value, readers_of
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.patterns.matching import SAME_OPS, Match, find_matches, may_match
from layoutopt.plan.planner import Plan, make_plan
from layoutopt.plan.price import CostModel, Data, Price, total
from layoutopt.plan.strip import LayerGraph, is_known
from layoutopt.plan.trial import recipe_nodes
from layoutopt.report import Rewritten
from layoutopt.rules.rule import Recipe
from layoutopt.rules.traits import TARGET_REWRITES

_MOST_NEIGHBOURS = 48  # on each side of a match


def always_pays(kind: str, costs: CostModel) -> bool:
    """A target that lists one of its own rewrites, and gives it no price, wants it everywhere."""
    return kind in TARGET_REWRITES and not costs.target.price(kind)


class PatternPricer:
    """Remembers its verdicts, so that a block which repeats is priced once."""

    def __init__(self, costs: CostModel) -> None:
        self.costs, self._verdicts = costs, dict[Hashable, bool]()

    def plan(self, stripped: LayerGraph, kinds: Collection[str]) -> Plan:
        """A plan that replaces the matches which pay. No layout changes in it."""
        plan, scopes = Plan(), dict[Graph, _Scope]()
        for match in find_matches(stripped, kinds):
            if not plan.recipes.keys().isdisjoint(match.nodes):
                continue
            if not match.always_pays and not always_pays(match.kind, self.costs):
                if match.graph not in scopes:
                    scopes[match.graph] = _Scope(stripped, match.graph)
                if not self._pays(match, scopes[match.graph]):
                    continue
            plan.recipes |= match.recipes()
            if match.kind:
                plan.rewritten.append(Rewritten(match.node.label, match.node.op, match.kind))
        return plan

    def _pays(self, match: Match, scope: "_Scope") -> bool:
        """Of two forms that cost the same, the one with fewer nodes wins."""
        nodes = scope.window(match)
        key = match.kind, nodes.index(match.node), *_structure(nodes)
        if key not in self._verdicts:
            as_it_is = scope.model(nodes, scope.outputs(nodes))
            fused = scope.model(_replaced(nodes, match.recipes()), scope.outputs(nodes))
            while following := _follow_ups(fused, scope.stripped):
                fused = scope.model(_replaced(fused.graph.nodes, following), fused.graph.outputs)
            data = Data.of(next(filter(None, match.node.outputs)), 1)
            surcharge = self.costs.surcharge((match.kind,) if match.kind else (), data)
            new = total([self._planned(fused, scope), surcharge or Price()])
            pays = self.costs.is_better(new, self.costs.price_of(as_it_is))
            if pays:
                old = self._planned(as_it_is, scope)
                pays = (new.rank[:2], len(fused.graph.nodes)) < (old.rank[:2], len(nodes))
            self._verdicts[key] = pays
        return self._verdicts[key]

    def _planned(self, model: Model, scope: "_Scope") -> Price:
        stripped = LayerGraph(model, scope.stripped.options)
        before = self.costs.price_of(model, stripped.execution)
        return total([before, make_plan(stripped, self.costs).change])


class _Scope:
    """Cuts windows out of one scope."""

    def __init__(self, stripped: LayerGraph, graph: Graph) -> None:
        self.stripped, self.graph = stripped, graph
        self.positions = {node: index for index, node in enumerate(graph.nodes)}
        self.readers = readers_of(n for n in graph.nodes if n not in stripped.shape_readers)

    def window(self, match: Match) -> list[Node]:
        """The match, and what leads to and from it as far as the nearest products by a weight."""
        inside = sorted(match.nodes, key=self.positions.__getitem__)
        nodes = set(inside)
        for forward in (False, True):
            pending, limit = deque(inside), len(nodes) + _MOST_NEIGHBOURS
            while pending and len(nodes) < limit:
                node = pending.popleft()
                is_end = OPS[node.op].mult_adds and is_constant(node.input(1))
                for near in self._neighbours(node, forward, bool(is_end) and node not in inside):
                    if near not in nodes and not near.bodies and not near.callee:
                        nodes.add(near)
                        pending.append(near)
        return sorted(nodes, key=self.positions.__getitem__)

    def _neighbours(self, node: Node, forward: bool, is_end: bool) -> list[Node]:
        """Past an end, only its dequantizers count, since they limit its forms."""
        values = [v for v in node.reads() if not v.weight and not is_known(v)]
        before = [value.producer for value in values if value.producer]
        if is_end:
            return [each for each in before if OPS[each.op].dequantizes]
        if OPS[node.op].dequantizes and not forward:
            return []
        return [n for v in node.outputs if v for n in self.readers[v]] if forward else before

    def outputs(self, nodes: Sequence[Node]) -> list[Value]:
        inside, named = set(nodes), self.graph.outputs
        written = (value for node in nodes for value in node.outputs if value)
        return [v for v in written if v in named or not inside.issuperset(self.readers[v])]

    def model(self, nodes: Sequence[Node], outputs: list[Value]) -> Model:
        """A model of those of `nodes` that lead to `outputs`, whose shapes are inferred."""
        live, needed = set(outputs), list[Node]()
        for node in reversed(nodes):
            if not live.isdisjoint(node.outputs):
                needed.insert(0, node)
                live.update(node.reads())
        written = {value for node in needed for value in node.outputs}
        given = dict.fromkeys(v for node in needed for v in node.reads() if v not in written)
        inputs = sorted((value for value in given if not value.weight), key=is_known)
        weights = {value: value.weight for value in given if value.weight}
        graph = Graph(self.graph.proto, self.graph.opset, inputs, outputs, [], [], needed, weights)
        return copy_of(replace(self.stripped.model, graph=graph, functions={}, has_bodies=False))


def _replaced(nodes: Iterable[Node], recipes: Mapping[Node, Recipe]) -> list[Node]:
    return [new for n in nodes for new in (recipe_nodes(n, recipes[n]) if n in recipes else [n])]


def _follow_ups(window: Model, stripped: LayerGraph) -> dict[Node, Recipe]:
    """A replacement may uncover a pattern that is sure to follow it."""
    if not may_match(window, [SAME_OPS]):
        return {}
    matches = find_matches(LayerGraph(window, stripped.options), [SAME_OPS])
    return next((match.recipes() for match in matches if match.always_pays), {})


def _structure(nodes: Iterable[Node]) -> Iterable[Hashable]:
    """The ops, shapes and wiring of a window, which are equal for blocks that repeat."""
    numbers: dict[Value | None, int] = {}
    for node in nodes:
        yield node.op, node.stored, repr(node.edits)
        for value in (*node.inputs, *node.outputs):
            is_weight = is_constant(value)
            number = -1 if is_weight else numbers.setdefault(value, len(numbers))
            yield number, value and value.shape

"""Splits the layer graph into regions, solves each, and keeps those that strictly improve."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import networkx as nx

from layoutopt.ir.blame import blame
from layoutopt.ir.dims import Shape, atoms_of
from layoutopt.ir.model import Node, Value
from layoutopt.ir.orders import Layout, real_dims
from layoutopt.ops.registry import OPS
from layoutopt.plan.candidates import CandidateSearch
from layoutopt.plan.edges import Tensor, allowance, own_conversion
from layoutopt.plan.layers import End, Layer, held
from layoutopt.plan.price import FREE, ONE_TRANSPOSE, CostModel, Data, Price, total
from layoutopt.plan.problem import Edges, Endpoint, Problem, Solution
from layoutopt.plan.strip import EdgeOps, LayerGraph, Slot, Source
from layoutopt.report import Rewritten
from layoutopt.rules.rule import Recipe
from layoutopt.target.execution import ExecutedMove, step_of
from layoutopt.target.kernels import inherits

_MOST_WEIGHT, _LEAST_WEIGHT = 2.0 * ONE_TRANSPOSE, 2.0**-16
"""What a Transpose may weigh, as a multiple of all the bytes that a region moves. At the first, the
count decides; at the second, bytes do."""
_BYTE_LEVELS = 1 << 20  # bytes are rounded to this many levels, so that sums stay exact
_BISECTIONS = 7


@dataclass
class Plan:
    """What is to change. A layout is relative to the source, or to a value that has none."""

    wanted: dict[Slot, Layout] = field(default_factory=dict)
    made: dict[Value, Layout] = field(default_factory=dict)
    recipes: dict[Node, Recipe] = field(default_factory=dict)
    turned: dict[Slot | Value, bool] = field(default_factory=dict)
    """For the ports of the layers that change, whether the consumer will turn them."""
    rebuilt: set[Source] = field(default_factory=set)
    """The sources whose edges are laid anew."""
    folded: set[Node] = field(default_factory=set)
    """The Transposes that give way to their known result."""
    rewritten: list[Rewritten] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    proven: bool = True
    """No choice among the candidates has fewer Transposes, whatever bytes it moves."""
    traits: Counter[str] = field(default_factory=Counter)
    change: Price = FREE
    """What it adds to the price of the model, with its surcharges. A gain is negative."""

    @property
    def changes(self) -> bool:
        return bool(self.rebuilt or self.folded or self.recipes)


class Region(NamedTuple):
    """Layers whose choices bear on one another, and the sources between and around them."""

    layers: list[Layer]
    sources: list[Source]


def make_plan(stripped: LayerGraph, costs: CostModel) -> Plan:
    """The budget of bytes is the whole model's: what one region saves, another may spend."""
    search = CandidateSearch(stripped, costs)
    plan = Plan(folded=set(stripped.foldable), regions=find_regions(search))
    now, folded = defaultdict[Source, list[Price]](list), []
    for move in stripped.execution.moves:
        price = costs.move_cost(
            move.step, Data.of(move.value, stripped.runs[move.graph]), move.is_absorbed
        )
        if move.value.producer in plan.folded:
            folded.append(price)
        elif (alias := stripped.aliases.get(move.value)) and not _writes(move, alias.source):
            now[alias.source].append(price)
    searches = [_RegionSearch(region, search, now) for region in plan.regions]
    spare_bytes, changes = 0, [_negated(total(folded))]
    for each in sorted(searches, key=lambda each: each.fewest.price.bytes - each.now.bytes):
        each.best = each.improvement(spare_bytes if each.has_known_bytes else 0)
        reached = each.best.price if each.best else each.now
        plan.proven &= each.fewest.proven and reached.transposes <= each.fewest.price.transposes
        if each.has_known_bytes:
            spare_bytes = max(spare_bytes + each.now.bytes - reached.bytes, 0)
        changes += [reached, _negated(each.now)]
    for each in searches:
        each.record(plan)
    if (
        costs.target.pushes_transposes
    ):  # it would cancel these itself, so removing them gains nothing
        plan.rebuilt.update(filter(_has_idle_transposes, stripped.sources))
    plan.change = total(changes)
    return plan


def _writes(move: ExecutedMove, source: Source) -> bool:
    """Whether a move is the layer that writes a source, and so lies on none of its edges."""
    writer = source.value.producer
    return move.value is source.value and writer is not None and step_of(writer) == move.step


def _has_idle_transposes(source: Source) -> bool:
    return any(u.alias.crossed is EdgeOps.TRANSPOSE and not u.alias.order for u in source.uses)


def _negated(price: Price) -> Price:
    return Price(*(-part for part in price))


def find_regions(search: CandidateSearch) -> list[Region]:
    """The regions that hold a Transpose, or something past a limit of the target.

    Two layers bear on each other if both can change the layout of one tensor. So the regions are
    the components of the layer graph, less each edge whose layer has one layout for that tensor.
    """
    stripped, layers = search.stripped, {layer.node or layer: layer for layer in search.layers}
    seeds: list[object] = [*stripped.seeds, *(v for v in layers if search.is_seed(layers[v]))]
    if not seeds:
        return []
    linking = []
    for vertex, layer in layers.items():
        for index, port in enumerate(layer.ports):
            if port.source and layer.domain.varies(index):
                linking.append((port.source, vertex) if port.slot else (vertex, port.source))
    graph = stripped.graph
    graph.add_edges_from(edge for edge in linking if Layer in map(type, edge))
    components = list(nx.weakly_connected_components(graph.edge_subgraph(linking)))
    numbers = {vertex: number for number, each in enumerate(components) for vertex in each}
    regions = {numbers.get(seed, seed): Region([], []) for seed in seeds}
    for vertex, layer in layers.items():
        if region := regions.get(numbers.get(vertex, vertex)):
            region.layers.append(layer)
    for source in stripped.sources:
        if region := regions.get(numbers.get(source, source)):
            region.sources.append(source)
    return list(regions.values())


@lru_cache(maxsize=1 << 12)
def _degree(shape: Shape | None) -> int:
    """How many dynamic dims other than a batch a tensor grows with."""
    return sum(atom.nominal > 1 for dim in shape or () for atom in atoms_of(dim))


def _endpoint(end: End | None, own: Layout) -> tuple[Layer | None, tuple[Layout, ...]]:
    if end and end[0].domain.varies(end[1]):
        return end[0], end[0].domain.at(end[1])
    return None, (own,)


class _RegionSearch:
    """The plans for one region."""

    def __init__(
        self, region: Region, search: CandidateSearch, now: dict[Source, list[Price]]
    ) -> None:
        self.layers, self.search, self.costs = region.layers, search, search.costs
        # One Transpose that grows with the square of a sequence is never worth several that do not.
        degrees = [_degree(source.value.shape) for source in region.sources]
        steepest = max([1, *(d for d, source in zip(degrees, region.sources) if source.transposes)])
        self.edges = [self._edges(s, d <= steepest) for s, d in zip(region.sources, degrees)]
        self.has_known_bytes = not any(degrees) and all(e.tensor.data.runs == 1 for e in self.edges)
        """Whether at most a batch is dynamic. Other bytes cannot be traded between regions."""
        self.sources_now = [total([*now[e.source], *e.activations[:1]]) for e in self.edges]
        self.now = total([*self.sources_now, *map(self._price_now, self.layers)])
        self.problem = Problem(self.layers, self.edges, self.costs)
        self.fewest = self._solve(_MOST_WEIGHT) or Solution((), self.now, proven=False)
        self.best: Solution | None = None

    def _price_now(self, layer: Layer) -> Price:
        pushed = self.search.stripped.execution.pushed
        if layer.node and layer.node in pushed:
            return self.costs.layer_cost(layer.node, layer.runs, pushed[layer.node])
        return layer.domain.entries[0].price

    def _edges(self, source: Source, may_transpose: bool) -> Edges:
        search, stripped = self.search, self.search.stripped
        tensor, readers = Tensor.of(source, stripped), []
        for use in source.uses:
            allowed = allowance(use, stripped)
            allowed = allowed if may_transpose else min(allowed, EdgeOps.RESHAPE)
            own = own_conversion(use, allowed, tensor, self.costs, stripped.absorbed)
            end = _endpoint(search.readers.get(use.slot), use.held)
            readers.append(Endpoint(*end, allowed, own, inherits(use.reader, self.costs.target)))
        writer = Endpoint(*_endpoint(search.writers.get(source.value), source.layout))
        minds_shapes = self.costs.has_limits or self.costs.target.tile
        nodes = [n for n in source.nodes if OPS[n.op].activation] if minds_shapes else []
        activations = []
        for layout in writer.layouts if nodes else ():
            value = replace(source.value, shape=real_dims(layout.shape))
            moved = (node.rewired([value, *node.inputs[1:]], [value]) for node in nodes)
            activations.append(total(self.costs.layer_cost(n, tensor.data.runs) for n in moved))
        return Edges(source, tensor, writer, readers, tuple(activations))

    def _solve(self, weight: float, as_it_stands: bool = False) -> Solution | None:
        """`weight` is what a Transpose weighs, as a multiple of all the bytes moved at present."""
        unit = max(round(weight * _BYTE_LEVELS), 1)
        per_byte = _BYTE_LEVELS / max(self.now.bytes + self.now.absorbed, 1)

        def by_count(price: Price) -> complex:
            count = (price.cost + price.surcharge) * unit // ONE_TRANSPOSE
            drawbacks = price.drawbacks * max(unit // ONE_TRANSPOSE, 1)
            return complex(count + drawbacks + round(price.bytes * per_byte), price.edits)

        def by_rates(price: Price) -> complex:
            return complex(
                price.cost + price.surcharge, price.drawbacks * _BYTE_LEVELS + price.edits
            )

        return self.problem.solve(by_rates if self.costs.by_rates else by_count, as_it_stands)

    def improvement(self, spare_bytes: int) -> Solution | None:
        """The cheapest plan within the budget, if that is better than the region as it is.

        The plan with the fewest Transposes may move too many bytes, or run one more often. Only
        then are bytes weighted more, by bisection, until a plan fits.
        """
        found: list[Solution | None] = [self.fewest]
        costs, now = self.costs, self.now
        if self.layers and not costs.is_affordable(self.fewest.price, now, spare_bytes):
            low, high = _LEAST_WEIGHT, _MOST_WEIGHT
            for _ in range(_BISECTIONS):
                found.append(each := self._solve(weight := (low * high) ** 0.5))
                fits = each and costs.is_affordable(each.price, now, spare_bytes)
                low, high = (weight, high) if fits else (low, weight)
        better = [each for each in found if each and costs.is_better(each.price, now, spare_bytes)]
        if not better and self._only_tidies(self.fewest.price):
            return self.fewest
        if not better and any(self.fewest.picks[: len(self.layers)]):
            merged = self._solve(_MOST_WEIGHT, as_it_stands=True)  # Transposes may still merge
            better = [merged] if merged and costs.is_better(merged.price, now) else []
        return min(better, key=lambda each: each.price.rank, default=None)

    def _only_tidies(self, price: Price) -> bool:
        """Whether a plan removes from the file what the consumer would have removed by itself."""
        sources = [edges.source for edges in self.edges]
        if not self.costs.target.pushes_transposes or price.rank[:2] > self.now.rank[:2]:
            return False
        if any(s.is_turned or any(use.is_turned for use in s.uses) for s in sources):
            return False
        return price.transposes < sum(source.transposes for source in sources)

    def record(self, plan: Plan) -> None:
        """Enters the best plan, if there is one."""
        if self.best is None:
            return
        picks, starts = dict(zip(self.layers, self.best.picks)), self.problem.starts
        for layer, pick in picks.items():
            if pick:
                _record(plan, layer, pick)
        for edges, now, *span in zip(self.edges, self.sources_now, starts, starts[1:]):
            ends = (edges.writer, *edges.readers)
            if (
                any(e.layer and e.layouts[picks[e.layer]] is not e.layouts[0] for e in ends)
                or (edges.source.nodes and self.costs.target.pushes_through)
                or (
                    now is not FREE
                    and total(self.problem.prices(self.best.picks, *span)).rank < now.rank
                )
            ):
                plan.rebuilt.add(edges.source)


def _record(plan: Plan, layer: Layer, pick: int) -> None:
    domain = layer.domain
    candidate, _, turned_ports = domain.entries[pick]
    layouts = zip(*(held(domain.views, each) or () for each in (candidate.layouts, domain.own)))
    for index, (port, (layout, own)) in enumerate(zip(layer.ports, layouts)):
        if turned_ports or domain.entries[0].turned_ports:
            plan.turned[port.slot or port.value] = index in turned_ports
        if layout != own:
            plan.rebuilt.update([port.source] if port.source else [])
            if slot := port.slot:
                plan.wanted[slot] = layout
            else:
                plan.made[port.value] = layout
    if node := layer.node:
        try:
            if recipe := candidate.recipe():
                plan.recipes[node] = recipe
        except Exception as error:
            raise blame(node, error) from error
        plan.traits.update(candidate.traits)
        plan.rewritten += [Rewritten(node.label, node.op, kind) for kind in candidate.rewrites]

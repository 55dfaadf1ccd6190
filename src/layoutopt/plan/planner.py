"""Splits the candidates into regions, solves each, and keeps those that strictly improve."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from layoutopt.ir.blame import blame
from layoutopt.ir.model import Node, Value
from layoutopt.ir.orders import Layout
from layoutopt.plan.candidates import Candidates
from layoutopt.plan.cost_model import FAULT, LEAST_WEIGHT, MOST_WEIGHT, Price
from layoutopt.plan.layers import Layer
from layoutopt.plan.problem import Problem
from layoutopt.plan.solver import solve
from layoutopt.plan.strip import LayerGraph, Slot, Source
from layoutopt.plan.tensors import FREE, Picks, TensorEdges
from layoutopt.report import Rewritten
from layoutopt.rules.choices import Recipe

_BISECTIONS = 7


@dataclass
class Plan:
    """What is to change. A layout is relative to the source, or to a value that has none."""

    wanted: dict[Slot, Layout] = field(default_factory=dict)
    made: dict[Value, Layout] = field(default_factory=dict)
    recipes: dict[Node, Recipe] = field(default_factory=dict)
    rebuilt: set[Source] = field(default_factory=set)
    """The sources whose edges are laid anew."""
    folded: set[Node] = field(default_factory=set)
    """The Transposes that give way to their known result."""
    rewritten: list[Rewritten] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    proven: bool = True
    """No choice among the candidates has fewer Transposes, whatever bytes it moves."""
    traits: Counter[str] = field(default_factory=Counter)
    spare_bytes: int = 0
    """How many fewer bytes than the input model the result is sure to move."""

    @property
    def changes(self) -> bool:
        return bool(self.rebuilt or self.folded)


class Region(NamedTuple):
    """Layers whose choices bear on one another, and the sources between and around them."""

    layers: list[Layer]
    sources: list[Source]


class _Outcome(NamedTuple):
    picks: Picks
    rebuilt: list[Source]
    price: Price


def make_plan(stripped: LayerGraph, spare_bytes: int = 0) -> Plan:
    """The budget of bytes is the whole model's: what one region saves, another may spend."""
    found, searches = _searches(stripped)
    plan = Plan(folded=set(stripped.foldable), regions=found, spare_bytes=spare_bytes)
    for search in searches:
        search.find_fewest()
    for search in sorted(searches, key=_Search.extra_bytes):
        outcome = search.best(plan.spare_bytes * search.has_known_bytes)
        reached = outcome.price if outcome else search.now
        plan.proven &= search.exact and reached.transposes <= search.least.transposes
        saved = (search.now.bytes - reached.bytes) * search.has_known_bytes
        plan.spare_bytes = max(plan.spare_bytes + saved, 0)
        search.outcome = outcome
    for search in searches:
        if search.outcome:
            _record(plan, search.outcome)
    return plan


def _searches(stripped: LayerGraph) -> tuple[list[Region], list[_Search]]:
    """Once this returns, the candidates' indexes leave their memory to the solver."""
    candidates = Candidates(stripped)
    found = regions(candidates)
    return found, [_Search(region, candidates) for region in found]


def regions(candidates: Candidates) -> list[Region]:
    """The regions that hold a Transpose, or something past a limit of the target.

    Two layers bear on each other if both can change the layout of one tensor. So the regions are
    the components of the layer graph, once each edge is cut loose from the ends that cannot.
    They are found by union-find, since a graph of them would take more memory than the layers do.
    """
    unsettled = candidates.stripped.unsettled
    leaders: dict[Layer | Source, Layer | Source] = {source: source for source in unsettled}

    def leader_of(member: Layer | Source) -> Layer | Source:
        while (above := leaders.setdefault(member, member)) is not member:
            leaders[member] = leaders[above]
            member = above
        return member

    for layer, port in chain(candidates.writers.values(), candidates.readers.values()):
        if (source := layer.ports[port].source) and layer.menu.varies(port):
            leader = leader_of(layer)
            leaders[leader] = leader_of(source)
    position = {layer: index for index, layer in enumerate(candidates.layers)}
    found: dict[Layer | Source, Region] = defaultdict(lambda: Region([], []))
    for member in leaders:
        region = found[leader_of(member)]
        if isinstance(member, Layer):
            region.layers.append(member)
        else:
            region.sources.append(member)
    for region in found.values():
        region.layers.sort(key=position.__getitem__)
    return [
        region
        for region in found.values()
        if not unsettled.keys().isdisjoint(region.sources)
        or any(layer.menu.penalties[0] for layer in region.layers)
    ]


class _Search:
    """The plans for one region."""

    def __init__(self, region: Region, candidates: Candidates) -> None:
        self.layers, self.costs, self.exact = region.layers, candidates.costs, True
        self.tensors = [TensorEdges(source, candidates) for source in region.sources]
        # One Transpose that grows with the square of a sequence is never worth several that do not.
        steepest = max([1, *(each.degree for each in self.tensors if each.source.transposes)])
        for each in self.tensors:
            if each.degree > steepest:
                each.bar_transposes()
        self.has_known_bytes = all(each.runs == 1 and not each.degree for each in self.tensors)
        """Whether at most a batch is dynamic. Other bytes cannot be traded between regions."""
        self._prices_now = [each.price_now(self.costs) for each in self.tensors]
        self.now = self._total(self._prices_now, dict.fromkeys(self.layers, 0))
        self.fewest: _Outcome | None = None
        self.outcome: _Outcome | None = None

    def find_fewest(self) -> None:
        self.fewest = self._solve(MOST_WEIGHT)

    @property
    def least(self) -> Price:
        return self.fewest.price if self.fewest else self.now

    def extra_bytes(self) -> int:
        return self.least.bytes - self.now.bytes

    def best(self, spare_bytes: int) -> _Outcome | None:
        """The fewest Transposes within the budget, if that is an improvement.

        The plan with the fewest may move too many bytes, or run one more often. Only then are
        bytes weighted more, by bisection, until a plan fits.
        """
        found, costs = [self.fewest], self.costs
        if self.layers and not (
            self.fewest and costs.is_affordable(self.least, self.now, spare_bytes)
        ):
            low, high = LEAST_WEIGHT, MOST_WEIGHT
            for _ in range(_BISECTIONS):
                found.append(outcome := self._solve(weight := (low * high) ** 0.5))
                fits = outcome and costs.is_affordable(outcome.price, self.now, spare_bytes)
                low, high = (weight, high) if fits else (low, weight)
        better = [
            each for each in found if each and costs.is_better(each.price, self.now, spare_bytes)
        ]
        if better:
            return min(better, key=lambda each: costs.rank(each.price))
        as_laid = self._outcome(dict.fromkeys(self.layers, 0))  # Transposes may merge
        return as_laid if as_laid and costs.is_better(as_laid.price, self.now) else None

    def _solve(self, weight: float) -> _Outcome | None:
        if not self.layers:
            return self._outcome({})
        solution = solve(Problem(self.layers, self.tensors, self.costs, weight).tables)
        self.exact &= solution.proven
        return self._outcome(dict(zip(self.layers, solution.choices)))

    def _outcome(self, picks: Picks) -> _Outcome | None:
        prices, rebuilt, rank = [], [], self.costs.rank
        for tensor, now in zip(self.tensors, self._prices_now):
            if (price := tensor.price(self.costs, picks)) is None:
                return None
            changes = tensor.changes(picks) or rank(price) < rank(now)
            prices.append(price if changes else now)
            rebuilt += [tensor.source] * changes
        return _Outcome(picks, rebuilt, self._total(prices, picks))

    def _total(self, prices: list[Price], picks: Picks) -> Price:
        layers = []
        for layer, pick in picks.items():
            if layer.menu.penalties[pick]:
                faults, penalty = divmod(round(layer.menu.penalties[pick]), FAULT)
                cost = self.costs.rated.penalty(penalty, layer.bytes)
                layers.append(Price(penalty=penalty, faults=faults, cost=cost))
        parts = [each for each in prices if each is not FREE] + layers
        return parts[0] if len(parts) == 1 else Price(*map(sum, zip(*parts)))


def _record(plan: Plan, outcome: _Outcome) -> None:
    plan.rebuilt.update(outcome.rebuilt)
    for layer, pick in outcome.picks.items():
        if pick == 0:
            continue
        for port, layout, own in zip(layer.ports, layer.menu.layouts[pick], layer.menu.layouts[0]):
            if layout != own:
                if slot := port.slot:
                    plan.wanted[slot] = layout
                else:
                    plan.made[port.value] = layout
        if node := layer.node:
            choice = layer.menu.choices[pick]
            try:
                if recipe := choice.recipe():
                    plan.recipes[node] = recipe
            except Exception as error:
                raise blame(node, error) from error
            if choice.traits:
                plan.traits.update(choice.traits)
                plan.rewritten += [Rewritten(node.label, node.op, kind) for kind in choice.rewrites]

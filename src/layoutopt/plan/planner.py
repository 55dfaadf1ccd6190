"""Splits the candidates into regions, solves each, and keeps those that strictly improve."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx

from layoutopt.ir.blame import blame
from layoutopt.ir.model import Node, Value
from layoutopt.ir.orders import Layout
from layoutopt.plan.candidates import Candidates, Layer
from layoutopt.plan.costs import Price, Problem, TensorEdges, price
from layoutopt.plan.solver import solve
from layoutopt.plan.strip import Slot, Source, Stripped
from layoutopt.report import Rewritten
from layoutopt.rules.choices import PENALTIES_PER_TRANSPOSE, Recipe

_COUNT_FIRST = 2.0 * PENALTIES_PER_TRANSPOSE
_BYTES_FIRST = 2.0**-16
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
    proven: bool = True

    @property
    def changes(self) -> bool:
        return bool(self.rebuilt or self.folded)


class Region(NamedTuple):
    """Layers whose choices bear on one another, and the sources between and around them."""

    layers: list[Layer]
    sources: list[Source]


class _Outcome(NamedTuple):
    picks: dict[Layer, int]
    counts: list[int]
    price: Price


def make_plan(stripped: Stripped) -> Plan:
    candidates = Candidates(stripped)
    plan = Plan(folded=set(stripped.foldable))
    for region in regions(candidates):
        tensors = [TensorEdges(source, candidates) for source in region.sources]
        outcome, proven = _best(region.layers, tensors)
        plan.proven &= proven
        if outcome:
            _record(plan, tensors, outcome)
    return plan


def regions(candidates: Candidates) -> list[Region]:
    """The regions that hold a Transpose. Layers with only one choice bound them."""
    graph = nx.Graph()
    graph.add_nodes_from(candidates.stripped.transposed)
    graph.add_edges_from(
        (layer, port.source)
        for layer in candidates.layers
        if len(layer.choices) > 1
        for index, port in enumerate(layer.ports)
        if port.source and any(each[index] != layer.layouts[0][index] for each in layer.layouts)
    )
    position = {member: index for index, member in enumerate(graph)}
    found = []
    for component in nx.connected_components(graph):
        members = sorted(component, key=position.__getitem__)
        sources = [member for member in members if isinstance(member, Source)]
        if any(source.transposes for source in sources):
            found.append(Region([each for each in members if isinstance(each, Layer)], sources))
    graph.clear()  # it refers to itself, and would otherwise wait for the collector
    return found


def _best(layers: list[Layer], tensors: list[TensorEdges]) -> tuple[_Outcome | None, bool]:
    """The fewest Transposes that move no more bytes than now, if that is an improvement.

    The plan with the fewest Transposes may move more bytes, or run one more often. Only then are
    bytes weighted more, by bisection, until a plan fits.
    """
    now = price(tensors, [tensor.source.transposes for tensor in tensors])
    best, proven = None, True
    if not layers:
        return _as_laid(layers, tensors, now), proven
    low, weight, high = _BYTES_FIRST, _COUNT_FIRST, _COUNT_FIRST
    for _ in range(_BISECTIONS + 1):
        problem = Problem(layers, tensors, weight)
        solution = solve(problem.sizes, problem.factors)
        proven &= solution.proven
        outcome = _outcome(tensors, dict(zip(layers, solution.choices)))
        if outcome and outcome.price.bytes <= now.bytes and outcome.price.repeated <= now.repeated:
            slower = any(layer.choices[pick].penalty for layer, pick in outcome.picks.items())
            unbounded = outcome.price.dynamic > now.dynamic  # fewer bytes only at some sizes
            gains = outcome.price.transposes < now.transposes or not (slower or unbounded)
            if gains and outcome.price[:2] < (best.price if best else now)[:2]:
                best = outcome
            if weight == _COUNT_FIRST:
                break
            low = weight
        else:
            high = weight
        weight = (low * high) ** 0.5
    return best or _as_laid(layers, tensors, now), proven


def _as_laid(layers: list[Layer], tensors: list[TensorEdges], now: Price) -> _Outcome | None:
    """Every layer as it is, if merging and cancelling Transposes gains something even so."""
    outcome = _outcome(tensors, dict.fromkeys(layers, 0))
    return outcome if outcome and outcome.price < now else None


def _outcome(tensors: list[TensorEdges], picks: dict[Layer, int]) -> _Outcome | None:
    counts = []
    for tensor in tensors:
        count = tensor.transposes(picks)
        if count is None:
            return None
        counts.append(count if tensor.changes(picks) else min(count, tensor.source.transposes))
    return _Outcome(picks, counts, price(tensors, counts))


def _record(plan: Plan, tensors: list[TensorEdges], outcome: _Outcome) -> None:
    for tensor, count in zip(tensors, outcome.counts):
        if count < tensor.source.transposes or tensor.changes(outcome.picks):
            plan.rebuilt.add(tensor.source)
    for layer, pick in outcome.picks.items():
        if pick == 0:
            continue
        for port, layout, own in zip(layer.ports, layer.layouts[pick], layer.layouts[0]):
            if layout != own:
                if port.slot:
                    plan.wanted[port.slot] = layout
                else:
                    plan.made[port.value] = layout
        if node := layer.node:
            choice = layer.choices[pick]
            try:
                plan.recipes[node] = choice.recipe()
            except Exception as error:
                raise blame(node, error) from error
            plan.rewritten += [Rewritten(node.label, node.op, kind) for kind in choice.rewrites]

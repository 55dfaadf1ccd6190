"""Finds the two layers between which a Transpose is caught.

A Transpose can be pushed past a layer if that layer takes another layout, which may ask the same of
its neighbours. The nearest layer that has no candidate for this blocks that side.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from layoutopt.ir.model import Model, Node
from layoutopt.ir.names import Perm
from layoutopt.ir.orders import Layout, Order, as_perm, between, natural, shape_after
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.options import Options
from layoutopt.plan.candidates import CandidateSearch
from layoutopt.plan.layers import End, Layer, Layouts
from layoutopt.plan.price import CostModel
from layoutopt.plan.strip import LayerGraph, Source, Use
from layoutopt.tools.explain.option_changes import Wishes
from layoutopt.tools.explain.reasons import Reasons
from layoutopt.tools.explain.result import Blocker

_AGAINST = 8
"""A step against the direction of the push counts as this many, so blockers in line come first."""
_MAX_STEPS = 2000
_TORN = "joins two paths that would then have different layouts"
_STALEMATE = "the planner found no way to move it that saves a Transpose and adds no bytes"


class Conflict(NamedTuple):
    before: Blocker
    after: Blocker
    note: str | None = None


class _Demand(NamedTuple):
    """Asks one reader of a source to take another layout, or its writer if `use` is None."""

    source: Source
    use: Use | None
    layout: Layout


class BlockerFinder:
    """Finds the blockers in an optimized model, whose shapes must have been inferred."""

    def __init__(self, model: Model, options: Options) -> None:
        self.stripped = LayerGraph(model, options)
        self.candidates = CandidateSearch(self.stripped, CostModel(options))
        self.reasons = Reasons(self.candidates)
        self.wishes: Wishes = {}
        """This holds the inputs and outputs that the pushes have met."""
        self._behind: dict[Node, list[Use]] = defaultdict(list)
        for source in self.stripped.seeds:
            for use in source.uses:
                for node in use.path():
                    self._behind[node].append(use)

    def conflict(self, transpose: Node) -> Conflict:
        uses = self._behind.get(transpose)
        if not uses:
            return Conflict(*self.reasons.neighbours(transpose), self.reasons.unmoved(transpose))
        source, layout = uses[0].alias.source, uses[0].held
        own = source.layout
        before = self._push(list(_followers(source, own.order, layout)), forward=False)
        after = self._push([_Demand(source, use, own) for use in uses], True, besides=before)
        free = "could take the other layout"
        return Conflict(
            before or self.reasons.end(source, None, free),
            after or self.reasons.end(source, uses[0], free),
            None if before and after else _STALEMATE,
        )

    def _push(
        self, demands: list[_Demand], forward: bool, besides: Blocker | None = None
    ) -> Blocker | None:
        """Finds the nearest blocker, other than `besides`, that cannot meet what `demands` lead to.

        If there is none, it names a layer by which the demands come back to where they began.
        """
        arrival, home = count(), demands[0].source
        queue = [(0, next(arrival), demand) for demand in demands]
        followed: dict[Layer, Layouts] = {}
        found = circle = product = None
        while queue and len(followed) < _MAX_STEPS:
            distance, _, demand = heapq.heappop(queue)
            source, use, layout = demand
            end = self._end(demand)
            if end and end[0] in followed:
                if followed[end[0]][end[1]].order != layout.order:
                    circle = circle or self.reasons.end(source, use, _TORN)
                continue
            if use and source.value.weight and not (forward and source is home):
                found = found or self.reasons.tied(source.value)
                break
            choice = _lightest_choice(end, layout) if end else None
            if end is None or choice is None:
                blocker = self.reasons.blocker(source, use, end, layout)
                is_interface = blocker.kind in ("input", "output")
                if is_interface:  # the push goes on, since others may have to turn with this one
                    self.wishes[blocker.name] = self.wishes.get(blocker.name) or _perm_for(demand)
                    blocker = self.reasons.on_the_way(product, blocker) if product else blocker
                found = found or (blocker if blocker != besides else None)
                if found and not is_interface:
                    break
                continue
            followed[end[0]] = choice
            if (node := end[0].node) and OPS[node.op].mult_adds and _moves_last_axis(end, layout):
                product = product or node
            for each in _consequences(end, choice):
                if each.source is home:
                    circle = circle or self.reasons.end(source, use, _TORN)
                    continue
                step = 1 if (each.use is not None) == forward == (use is not None) else _AGAINST
                step = _MAX_STEPS if is_constant(each.source.value) else step
                heapq.heappush(queue, (distance + step, next(arrival), each))
        return found or circle

    def _end(self, demand: _Demand) -> End | None:
        """Returns the layer that the demand is made of, if it has a rule."""
        candidates = self.candidates
        candidates.ends(demand.source)
        if demand.use is None:
            return candidates.writers.get(demand.source.value)
        return candidates.readers.get(demand.use.slot)


def _perm_for(demand: _Demand) -> Perm | None:
    """Returns the perm with which an input or output would meet the demand, if there is one."""
    source, use, layout = demand
    held = use.layout if use else natural(source.value)
    order = between(held.order, layout.order)
    shape = shape_after(held.shape, order) if order else None
    return as_perm(held.shape, Layout(order, shape)) if order and shape else None


def _moves_last_axis(end: End, layout: Layout) -> bool:
    order = between(end[0].domain.layouts[0][end[1]].order, layout.order)
    return bool(order and order[-1][1] != 1)


def _lightest_choice(end: End, layout: Layout) -> Layouts | None:
    """Of the candidates with `layout` at this end, picks the one that asks least of the others."""
    layer, index = end

    def burden(choice: Layouts) -> int:
        return sum(not is_constant(each.source.value) for each in _consequences(end, choice))

    fitting = (choice for choice in layer.domain.layouts if choice[index].order == layout.order)
    return min(fitting, key=burden, default=None)


def _consequences(end: End, choice: Layouts) -> Iterator[_Demand]:
    """Yields what a candidate asks of the layer's neighbours, other than those at `end`."""
    layer, index = end
    for other, (port, old, new) in enumerate(zip(layer.ports, layer.domain.layouts[0], choice)):
        if other != index and port.source and old.order != new.order:
            for demand in _followers(port.source, old.order, new):
                if (demand.use and demand.use.slot) != port.slot:
                    yield demand


def _followers(source: Source, old: Order, new: Layout) -> Iterator[_Demand]:
    """Yields a demand for each end in the order `old`, since they can only change together."""
    if old == source.layout.order:
        yield _Demand(source, None, new)
    yield from (_Demand(source, use, new) for use in source.uses if use.held.order == old)

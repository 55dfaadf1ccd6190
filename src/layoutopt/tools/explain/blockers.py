"""Finds the two layers between which a Transpose is caught.

Push the Transpose away to one side, and each layer on the way must take another layout. The first
that has no such candidate blocks that side.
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
from layoutopt.plan.edges import allowance, limits_of
from layoutopt.plan.layers import End, Layer, Layouts
from layoutopt.plan.price import CostModel
from layoutopt.plan.routes import route
from layoutopt.plan.strip import EdgeOps, LayerGraph, Slot, Source, Use
from layoutopt.tools.explain.reasons import Reasons
from layoutopt.tools.explain.result import Blocker

_AGAINST = 8
"""What a step against the direction of the push costs, so that blockers in line come first."""
_MAX_STEPS = 2000
_TORN = "joins two paths that would then have different layouts"


class Conflict(NamedTuple):
    before: Blocker
    after: Blocker
    note: str | None = None


class _Demand(NamedTuple):
    """That one end of a source take another layout. `use` is None for its writer."""

    source: Source
    use: Use | None
    layout: Layout


class BlockerFinder:
    """Answers for the Transposes of an optimized model, whose shapes are inferred."""

    def __init__(self, model: Model, options: Options) -> None:
        self.stripped = LayerGraph(model, options)
        self.candidates = CandidateSearch(self.stripped, CostModel(options))
        self.reasons = Reasons(self.candidates)
        self.wishes: dict[str, Perm | None] = {}
        """Each input and output that a push has met, with a perm that would free it, if any."""
        self._behind: dict[Node, list[Use]] = defaultdict(list)
        for source in self.stripped.seeds:
            for use in source.uses:
                for node in _way_to(use):
                    self._behind[node].append(use)

    def conflict(self, transpose: Node) -> Conflict:
        uses = self._behind.get(transpose)
        if not uses:
            return Conflict(*self.reasons.neighbours(transpose), self.reasons.unmoved(transpose))
        source, layout = uses[0].alias.source, uses[0].held
        own = source.layout
        before = self._push(list(_followers(source, own.order, layout)), forward=False)
        after = self._push([_Demand(source, use, own) for use in uses], True, besides=before)
        if before and after:
            return Conflict(before, after)
        free = "could take the other layout"
        return Conflict(
            before or self.reasons.end(source, None, free),
            after or self.reasons.end(source, uses[0], free),
            self.reasons.stalemate(quantized=self._borders_a_group(source)),
        )

    def _push(
        self, demands: list[_Demand], forward: bool, besides: Blocker | None = None
    ) -> Blocker | None:
        """The nearest end, other than `besides`, that cannot meet what `demands` lead to.

        Failing that, it is another Transpose that cannot absorb this one, or a layer by which the
        demands come back round to where they began.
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
                return found or self.reasons.tied(source.value)
            choice = _lightest_choice(end, layout) if end else None
            if end is None or choice is None:
                blocker = self.reasons.blocker(source, use, end, layout)
                is_interface = blocker.kind in ("input", "output")
                named = (
                    self.reasons.on_the_way(product, blocker)
                    if product and is_interface
                    else blocker
                )
                found = found or (named if named != besides else None)
                if is_interface:
                    self._note_wish(
                        blocker.name, demand
                    )  # and go on: others may have to turn with it
                elif found:
                    return found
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
        return found or next(self._unmergeable(followed), circle)

    def _unmergeable(self, followed: dict[Layer, Layouts]) -> Iterator[Blocker]:
        """The Transposes that could no longer be one node, if these layers took these layouts."""
        written: dict[Source, Layout] = {}
        read: dict[Slot, Layout] = {}
        sources: dict[Source, None] = {}
        for layer, choice in followed.items():
            for port, layout in zip(layer.ports, choice):
                if port.source:
                    sources[port.source] = None
                    if port.slot:
                        read[port.slot] = layout
                    else:
                        written[port.source] = layout
        for source in sources:
            start, limits = (
                written.get(source, source.layout),
                limits_of(source, self.stripped),
            )
            for use in source.uses:
                if route(start, read.get(use.slot, use.held), limits) is None:
                    yield from (
                        self.reasons.unmergeable(node, limits.rank) for node in _way_to(use)
                    )

    def _note_wish(self, name: str, demand: _Demand) -> None:
        source, use, layout = demand
        held = use.layout if use else natural(source.value)
        order = between(held.order, layout.order)
        shape = shape_after(held.shape, order) if order else None
        perm = as_perm(held.shape, Layout(order, shape)) if order and shape else None
        self.wishes[name] = self.wishes.get(name) or perm

    def _end(self, demand: _Demand) -> End | None:
        """The layer at that end, if it has a rule."""
        candidates = self.candidates
        candidates.ends(demand.source)
        if demand.use is None:
            return candidates.writers.get(demand.source.value)
        return candidates.readers.get(demand.use.slot)

    def _borders_a_group(self, source: Source) -> bool:
        """Whether a neighbour of `source` has an edge on which no Transpose may be put."""
        ports = [port for layer, _ in self.candidates.ends(source) for port in layer.ports]
        uses = [use for port in ports if port.source for use in port.source.uses]
        return any(allowance(use, self.stripped) is not EdgeOps.TRANSPOSE for use in uses)


def _moves_last_axis(end: End, layout: Layout) -> bool:
    order = between(end[0].domain.layouts[0][end[1]].order, layout.order)
    return bool(order and order[-1][1] != 1)


def _lightest_choice(end: End, layout: Layout) -> Layouts | None:
    """The candidate with `layout` at this end that asks least of the layer's other neighbours."""
    layer, index = end

    def burden(choice: Layouts) -> int:
        return sum(not is_constant(each.source.value) for each in _consequences(end, choice))

    fitting = (choice for choice in layer.domain.layouts if choice[index].order == layout.order)
    return min(fitting, key=burden, default=None)


def _consequences(end: End, choice: Layouts) -> Iterator[_Demand]:
    """What a choice asks of the layer's neighbours, but for those at `end`."""
    layer, index = end
    for other, (port, old, new) in enumerate(zip(layer.ports, layer.domain.layouts[0], choice)):
        if other != index and port.source and old.order != new.order:
            for demand in _followers(port.source, old.order, new):
                if (demand.use and demand.use.slot) != port.slot:
                    yield demand


def _followers(source: Source, old: Order, new: Layout) -> Iterator[_Demand]:
    """The ends that share the order `old`, and so must change together or cost a Transpose."""
    if old == source.layout.order:
        yield _Demand(source, None, new)
    yield from (_Demand(source, use, new) for use in source.uses if use.held.order == old)


def _way_to(use: Use) -> Iterator[Node]:
    """The Transposes between a source and one of its uses."""
    return (node for node in use.path() if node.op == "Transpose")

"""Finds the two layers between which a Transpose is caught.

Push the Transpose away to one side, and each layer on the way must take another layout. The first
that has no such candidate pins that side.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from layoutopt.explaining.reasons import Reasons
from layoutopt.explaining.result import Pin
from layoutopt.graph.ir import Model, Node, Value
from layoutopt.graph.names import Perm
from layoutopt.options import Options
from layoutopt.orders import UNCHANGED, Layout, Order, as_perm, between, natural, shape_after
from layoutopt.plan.candidates import Candidates, End
from layoutopt.plan.edges import allowance
from layoutopt.rules.model import is_constant
from layoutopt.strip import Crossed, Source, Stripped, Use

_AGAINST = 8
"""What a step against the direction of the push costs, so that the pin in line is found first."""
_MAX_STEPS = 2000


class Conflict(NamedTuple):
    before: Pin
    after: Pin
    note: str | None = None


class _Demand(NamedTuple):
    """That one end of a source take another layout. `use` is None for its writer."""

    source: Source
    use: Use | None
    layout: Layout


class PinFinder:
    """Answers for the Transposes of an optimized model, whose shapes are inferred."""

    def __init__(self, model: Model, options: Options) -> None:
        self.stripped = Stripped(model, options)
        self.candidates = Candidates(self.stripped)
        self.reasons = Reasons(self.candidates)
        self.wishes: dict[str, Perm] = {}
        """For inputs and outputs that were found as pins, a perm that would set them free."""
        self._behind: dict[Node, list[Use]] = defaultdict(list)
        for source in self.stripped.transposed:
            for use in source.uses:
                for node in _way_to(use):
                    self._behind[node].append(use)

    def conflict(self, transpose: Node) -> Conflict:
        uses = self._behind.get(transpose)
        if not uses:
            return Conflict(*self.reasons.neighbours(transpose), self.reasons.unmoved(transpose))
        source, layout = uses[0].alias.source, uses[0].layout
        own = natural(source.value)
        before = self._push(list(_followers(source, UNCHANGED, layout)), forward=False)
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
        self, demands: list[_Demand], forward: bool, besides: Pin | None = None
    ) -> Pin | None:
        """The nearest end, other than `besides`, that cannot meet what `demands` lead to.

        Failing that, it is a layer by which the demands come back round to where they began.
        """
        arrival, home = count(), demands[0].source
        queue = [(0, next(arrival), demand) for demand in demands]
        seen: set[object] = set()
        fallback = None
        while queue and len(seen) < _MAX_STEPS:
            distance, _, demand = heapq.heappop(queue)
            source, use, layout = demand
            end = self._end(demand)
            if end and end[0] in seen:
                continue
            if use and source.value.weight and not (forward and source is home):
                return self.reasons.tied(source.value)
            further = self._consequences(end, layout) if end else None
            if further is None:
                pin = self.reasons.pin(source, use, end, layout)
                self._note_wish(pin, demand)
                if pin != besides:
                    return pin
                continue
            assert end is not None
            seen.add(end[0])
            for each in further:
                if each.source is home:
                    both = "is tied to the same data in the other layout"
                    fallback = fallback or self.reasons.end(source, use, both)
                    continue
                in_line = (each.use is not None) == forward == (use is not None)
                step = _MAX_STEPS if is_constant(each.source.value) else 1 if in_line else _AGAINST
                heapq.heappush(queue, (distance + step, next(arrival), each))
        return fallback

    def _note_wish(self, pin: Pin, demand: _Demand) -> None:
        if pin.kind in ("input", "output"):
            source, use, layout = demand
            held = use.layout if use else natural(source.value)
            order = between(held.order, layout.order)
            shape = order and shape_after(held.shape, order)
            if order and shape and (perm := as_perm(held.shape, Layout(order, shape))):
                self.wishes.setdefault(pin.name, perm)

    def _end(self, demand: _Demand) -> End | None:
        """The layer at that end, if it has a rule."""
        candidates = self.candidates
        candidates.ends(demand.source)
        if demand.use is None:
            return candidates.writers.get(demand.source.value)
        return candidates.readers.get(demand.use.slot)

    def _consequences(self, end: End, layout: Layout) -> list[_Demand] | None:
        """What a layer asks of its neighbours if one port takes `layout`. None if it cannot."""
        layer, index = end
        own = layer.layouts[0]

        def demands(layouts: tuple[Layout, ...]) -> list[_Demand]:
            return [
                demand
                for other, (port, old, new) in enumerate(zip(layer.ports, own, layouts))
                if other != index and port.source and old.order != new.order
                for demand in _followers(port.source, old.order, new)
                if (demand.use and demand.use.slot) != port.slot
            ]

        ways = [demands(each) for each in layer.layouts if each[index].order == layout.order]
        return min(ways, key=_burden, default=None)

    def _borders_a_group(self, source: Source) -> bool:
        """Whether a neighbour of `source` has an edge on which no Transpose may be put."""
        ports = [port for layer, _ in self.candidates.ends(source) for port in layer.ports]
        uses = [use for port in ports if port.source for use in port.source.uses]
        return any(allowance(use) is not Crossed.TRANSPOSE for use in uses)


def _burden(demands: list[_Demand]) -> int:
    return sum(not is_constant(demand.source.value) for demand in demands)


def _followers(source: Source, old: Order, new: Layout) -> Iterator[_Demand]:
    """The ends that share the order `old`, and so must change together or cost a Transpose."""
    if old == UNCHANGED:
        yield _Demand(source, None, new)
    yield from (_Demand(source, use, new) for use in source.uses if use.alias.order == old)


def _way_to(use: Use) -> Iterator[Node]:
    """The Transposes between a source and one of its uses."""
    value: Value | None = use.value
    while value and value is not use.alias.source.value and (node := value.producer):
        if node.op == "Transpose":
            yield node
        value = node.input(0)

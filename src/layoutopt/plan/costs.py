"""A region's costs as the solver's tables, and the price of the choices that come back.

The real part of a cost ranks Transposes, then penalties, then bytes. The imaginary part counts
edits, and so only breaks ties.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutopt.graph.dtypes import nominal_bytes
from layoutopt.orders import Layout, Order, natural
from layoutopt.plan.candidates import Candidates, End, Layer
from layoutopt.plan.edges import Limits, Way, allowance, limits_of, route
from layoutopt.plan.solver import Factor
from layoutopt.strip import Crossed, Source

PENALTIES_PER_TRANSPOSE = 4096
"""So many units of penalty are worth one Transpose."""

_BYTE_LEVELS = 1 << 20  # bytes are rounded to this many levels, so that sums stay exact


class Price(NamedTuple):
    transposes: int = 0
    bytes: int = 0
    repeated: int = 0
    """The Transposes that run more than once, in a loop or a function."""


class _Side(NamedTuple):
    """One end of an edge: its layout under each choice of its layer, if it has a choice."""

    layer: Layer | None
    layouts: tuple[Layout, ...]
    allowed: Crossed = Crossed.TRANSPOSE

    def pick(self, picks: Mapping[Layer, int]) -> Layout:
        return self.layouts[picks[self.layer] if self.layer else 0]


def _side(end: End | None, own: Layout, allowed: Crossed = Crossed.TRANSPOSE) -> _Side:
    if end is not None:
        layer, port = end
        layouts = tuple([each[port] for each in layer.layouts])
        if layouts.count(own) < len(layouts):
            return _Side(layer, layouts, allowed)
    return _Side(None, (own,), allowed)


class Net:
    """A source with the ends of all its edges."""

    def __init__(self, source: Source, candidates: Candidates) -> None:
        stripped = candidates.stripped
        self.source, self.limits = source, limits_of(source, stripped)
        self.runs = stripped.runs[source.graph]
        self.bytes = nominal_bytes(source.value) * self.runs
        self.writer = _side(candidates.writers.get(source.value), natural(source.value))
        self.readers = [
            _side(candidates.readers.get(use.slot), use.layout, allowance(use))
            for use in source.uses
        ]

    def transposes(self, picks: Mapping[Layer, int]) -> int | None:
        """How many Transposes the picks need here. None if they cannot be met."""
        written, orders = self.writer.pick(picks), set()
        for reader in self.readers:
            read = reader.pick(picks)
            way, _ = route(written, read, self.limits)
            if _barred(way, written, read, reader.allowed) and self.changes(picks):
                return None
            if way in (Way.TRANSPOSE, Way.NONE):
                orders.add(read.order)
        return len(orders)

    def changes(self, picks: Mapping[Layer, int]) -> bool:
        return any(side.pick(picks) != side.layouts[0] for side in (self.writer, *self.readers))


def _barred(way: Way, written: Layout, read: Layout, allowed: Crossed) -> bool:
    if way is Way.SAME_ORDER:
        return allowed is Crossed.NOTHING and written.shape != read.shape
    return way is Way.NONE or allowed is not Crossed.TRANSPOSE


def price(nets: Sequence[Net], counts: Sequence[int]) -> Price:
    return Price(
        sum(counts),
        sum(net.bytes * count for net, count in zip(nets, counts)),
        sum(count for net, count in zip(nets, counts) if net.runs > 1),
    )


@lru_cache(maxsize=1 << 12)
def _edge_tables(
    written: tuple[Layout, ...], read: tuple[Layout, ...], allowed: Crossed, limits: Limits
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """For each pair of layouts: the edits or a bar, whether it takes a Transpose, and whether it
    takes a DepthToSpace or SpaceToDepth."""
    edits = np.zeros((len(written), len(read)), complex)
    transposes, blocks = np.zeros(edits.shape), np.zeros(edits.shape)
    for row, source in enumerate(written):
        for column, target in enumerate(read):
            way, count = route(source, target, limits)
            transposes[row, column], blocks[row, column] = way is Way.TRANSPOSE, way is Way.BLOCKS
            if (source, target) != (written[0], read[0]):
                barred = _barred(way, source, target, allowed)
                edits[row, column] = np.inf if barred else 1j * count
    return edits, transposes, blocks


class Problem:
    """The variables and factors of one region. The first variables are its layers."""

    def __init__(self, layers: Sequence[Layer], nets: Sequence[Net], weight: float) -> None:
        """`weight` is what a Transpose costs, as a multiple of all the bytes moved at present."""
        self.variables = {layer: index for index, layer in enumerate(layers)}
        self.sizes = [len(layer.choices) for layer in layers]
        self.factors: list[Factor] = []
        total = sum(net.bytes * net.source.transposes for net in nets) or 1
        per_transpose = round(weight * _BYTE_LEVELS)
        self.per_penalty = max(per_transpose // PENALTIES_PER_TRANSPOSE, 1)
        for layer, variable in self.variables.items():
            costs = [choice.penalty * self.per_penalty + 1j for choice in layer.choices[1:]]
            self.factors.append(Factor((variable,), np.array([0, *costs])))
        for net in nets:
            self._add_net(net, per_transpose + round(net.bytes / total * _BYTE_LEVELS))

    def _add_net(self, net: Net, cost: int) -> None:
        """One Transpose serves all the readers that want an order, so it is charged once.

        An order that a fixed reader wants is charged to the writer alone. One that only a single
        reader can want is charged on that edge. For any other there is a helper variable, which
        says whether the order is made: a wide fan-out then needs no wide table.
        """
        writer = self.variables[net.writer.layer] if net.writer.layer else None
        fixed = {side.layouts[0].order for side in net.readers if side.layer is None}
        wanted_by: dict[Order, int] = defaultdict(int)
        for side in net.readers:
            for order in {layout.order for layout in side.layouts} - fixed:
                wanted_by[order] += 1
        charged: set[Order] = set()
        helpers: dict[Order, int] = {}
        for side in net.readers:
            edits, transposes, blocks = _edge_tables(
                net.writer.layouts, side.layouts, side.allowed, net.limits
            )
            charges = transposes * cost + blocks * self.per_penalty
            reader = self.variables[side.layer] if side.layer else None
            orders = [layout.order for layout in side.layouts]
            if reader is None:
                own = [orders[0] not in charged]
                charged.add(orders[0])
            else:
                own = [wanted_by.get(order) == 1 for order in orders]
            self._add(writer, reader, edits + charges * np.array(own))
            for order in dict.fromkeys(orders):
                if wanted_by.get(order, 0) > 1:
                    if order not in helpers:
                        helpers[order] = len(self.sizes)
                        self.sizes.append(2)
                        made = np.outer(charges[:, orders.index(order)], [0, 1])
                        self._add(writer, helpers[order], made)
                    needs = [[np.inf if each == order else 0, 0] for each in orders]
                    self._add(reader, helpers[order], np.array(needs))

    def _add(self, row: int | None, column: int | None, table: NDArray[Any]) -> None:
        if row is not None and column is not None and row != column:
            self.factors.append(Factor((row, column), table))
        elif row is not None:
            self.factors.append(Factor((row,), table[:, 0] if column is None else table.diagonal()))
        elif column is not None:
            self.factors.append(Factor((column,), table[0]))

"""A region's costs as the solver's tables, and the price of the choices that come back."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutopt.ir.dims import atoms_of, static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.orders import UNCHANGED, Layout, Order, natural
from layoutopt.plan.candidates import Candidates, End, Layer
from layoutopt.plan.cost_model import LAYER_EDIT, CostModel, Price, Rates, edits
from layoutopt.plan.edges import Limits, Route, allowance, is_fused, limits_of, route, scatters
from layoutopt.plan.solver import Factor
from layoutopt.plan.strip import EdgeOps, Source, Use
from layoutopt.rules.traits import LARGE_BYTES

_Layouts = tuple[Layout, ...]
_Flags = tuple[bool, ...]


class _Side(NamedTuple):
    """One end of an edge: its layout under each choice of its layer, if it has a choice."""

    layer: Layer | None
    layouts: tuple[Layout, ...]
    allowed: EdgeOps = EdgeOps.TRANSPOSE
    becomes_reshape: bool = False
    """The Transposes on its edge keep the order, so Reshapes replace them if nothing changes."""

    def pick(self, picks: Mapping[Layer, int]) -> Layout:
        return self.layouts[picks[self.layer] if self.layer else 0]


def _side(end: End | None, own: Layout) -> _Side:
    if end is not None:
        layer, port = end
        layouts = tuple([each[port] for each in layer.layouts])
        if layouts.count(own) < len(layouts):
            return _Side(layer, layouts)
    return _Side(None, (own,))


def _reader(end: End | None, use: Use) -> _Side:
    layer, layouts, *_ = _side(end, use.layout)
    becomes_reshape = use.alias.crossed is EdgeOps.TRANSPOSE and not use.alias.order
    return _Side(layer, layouts, allowance(use), becomes_reshape)


class TensorEdges:
    """A source with the ends of all its edges."""

    __slots__ = ("bytes", "limits", "readers", "runs", "scattering", "source", "traits", "writer")

    def __init__(self, source: Source, candidates: Candidates) -> None:
        stripped = candidates.stripped
        self.source, self.limits = source, limits_of(source, stripped)
        self.runs = stripped.runs[source.graph]
        self.bytes = nominal_bytes(source.value) * self.runs
        self.writer = _side(candidates.writers.get(source.value), natural(source.value))
        self.readers = [_reader(candidates.readers.get(use.slot), use) for use in source.uses]
        self.traits = ("parts-fused-pair",) * is_fused(source)
        scattered = any(scatters(UNCHANGED, use.alias.order) for use in source.uses)
        self.scattering = ("scattering-transpose",) * (self.bytes >= LARGE_BYTES and not scattered)

    @property
    def has_known_bytes(self) -> bool:
        """Whether at most a batch is dynamic. Other bytes cannot be traded between regions."""
        atoms = (atom for dim in self.source.value.shape or () for atom in atoms_of(dim))
        return self.runs == 1 and all(atom.nominal == 1 for atom in atoms)

    def transposes(self, picks: Mapping[Layer, int]) -> int | None:
        """How many Transposes the picks need here. None if they cannot be met."""
        written, orders = self.writer.pick(picks), set()
        for reader in self.readers:
            read = reader.pick(picks)
            way, _ = route(written, read, self.limits)
            if _barred(way, written, read, reader.allowed) and self.changes(picks):
                return None
            if way in (Route.TRANSPOSE, Route.NONE):
                orders.add(read.order)
        return len(orders)

    def changes(self, picks: Mapping[Layer, int]) -> bool:
        return any(side.pick(picks) != side.layouts[0] for side in (self.writer, *self.readers))


def _barred(way: Route, written: Layout, read: Layout, allowed: EdgeOps) -> bool:
    if way is Route.SAME_ORDER:
        return allowed is EdgeOps.NOTHING and written.shape != read.shape
    return way is Route.NONE or allowed is not EdgeOps.TRANSPOSE


def price(tensors: Sequence[TensorEdges], counts: Sequence[int], penalty: int = 0) -> Price:
    return Price(
        sum(counts),
        sum(tensor.bytes * count for tensor, count in zip(tensors, counts)),
        sum(count for tensor, count in zip(tensors, counts) if tensor.runs > 1),
        sum(
            count
            for tensor, count in zip(tensors, counts)
            if static(tensor.source.value.shape) is None
        ),
        penalty,
    )


_Table = NDArray[Any]
_cached = lru_cache(maxsize=1 << 12)  # layers that look alike share their tables


@_cached
def _edge_table(
    written: _Layouts,
    read: _Layouts,
    allowed: EdgeOps,
    becomes_reshape: bool,
    limits: Limits,
    rates: Rates,
    own: _Flags,
) -> _Table:
    """The cost of an edge, for each pair of layouts. It pays for the orders that are its `own`."""
    rows = []
    for source in written:
        row = []
        for target, pays in zip(read, own):
            way, reshapes = route(source, target, limits)
            cost = complex(_rate(source, target, limits, rates) if pays else 0)
            if source != written[0] or target != read[0]:
                cost += np.inf if _barred(way, source, target, allowed) else edits(reshapes)
            elif becomes_reshape:
                cost += edits(reshapes)
            row.append(cost)
        rows.append(row)
    return np.array(rows)


@_cached
def _making_table(written: _Layouts, target: Layout, limits: Limits, rates: Rates) -> _Table:
    """The cost of leaving an order unmade, and of making it, from each written layout."""
    return np.array([[0, _rate(each, target, limits, rates)] for each in written], complex)


@_cached
def _needing_table(needs: _Flags) -> _Table:
    """Bars each choice that needs an order which is left unmade."""
    return np.array([[np.inf if need else 0, 0] for need in needs], complex)


@_cached
def _layer_table(penalties: tuple[int, ...], rate: int) -> _Table:
    return np.array([0, *(penalty * rate + LAYER_EDIT for penalty in penalties[1:])])


def _rate(written: Layout, read: Layout, limits: Limits, rates: Rates) -> int:
    way, _ = route(written, read, limits)
    if way is Route.TRANSPOSE:
        return rates.scatter if scatters(written.order, read.order) else rates.transpose
    return rates.blocks if way is Route.BLOCKS else 0


class Problem:
    """The variables and factors of one region. The first variables are its layers."""

    def __init__(
        self,
        layers: Sequence[Layer],
        tensors: Sequence[TensorEdges],
        costs: CostModel,
        weight: float,
    ) -> None:
        """`weight` is what a Transpose costs, as a multiple of all the bytes moved at present."""
        self.variables = {layer: index for index, layer in enumerate(layers)}
        self.sizes = [len(layer.choices) for layer in layers]
        self.factors: list[Factor] = []
        total = sum(tensor.bytes * tensor.source.transposes for tensor in tensors) or 1
        unit = costs.per_penalty(weight)
        for layer, variable in self.variables.items():
            self.factors.append(Factor((variable,), _layer_table(tuple(layer.penalties), unit)))
        for each in tensors:
            self._add_tensor(
                each, costs.rates(weight, each.bytes / total, each.traits, each.scattering)
            )

    def _add_tensor(self, tensor: TensorEdges, rates: Rates) -> None:
        """One Transpose serves all the readers that want an order, so it is charged once.

        An order that a fixed reader wants is charged to the writer alone. One that only a single
        reader can want is charged on that edge. For any other there is a helper variable, which
        says whether the order is made: a wide fan-out then needs no wide table.
        """
        written = tensor.writer.layouts
        writer = self.variables[tensor.writer.layer] if tensor.writer.layer else None
        unpaid = {side.layouts[0].order for side in tensor.readers if side.layer is None}
        wanted_by: Counter[Order] = Counter()
        for side in tensor.readers:
            if side.layer:
                wanted_by.update({layout.order for layout in side.layouts} - unpaid)
        helpers: dict[Order, int] = {}
        for side in tensor.readers:
            reader = self.variables[side.layer] if side.layer else None
            orders = [layout.order for layout in side.layouts]
            if reader is None:
                own: _Flags = (orders[0] in unpaid,)
                unpaid.discard(orders[0])
            else:
                own = tuple([wanted_by.get(order) == 1 for order in orders])
            table = _edge_table(
                written, side.layouts, side.allowed, side.becomes_reshape, tensor.limits, rates, own
            )
            self._add(writer, reader, table)
            for order, layout in dict(zip(orders, side.layouts)).items():
                if wanted_by.get(order, 0) > 1:
                    if order not in helpers:
                        helpers[order] = len(self.sizes)
                        self.sizes.append(2)
                        making = _making_table(written, layout, tensor.limits, rates)
                        self._add(writer, helpers[order], making)
                    needs = tuple([each == order for each in orders])
                    self._add(reader, helpers[order], _needing_table(needs))

    def _add(self, row: int | None, column: int | None, table: _Table) -> None:
        if row is not None and column is not None and row != column:
            self.factors.append(Factor((row, column), table))
        elif row is not None:
            self.factors.append(Factor((row,), table[:, 0] if column is None else table.diagonal()))
        elif column is not None:
            self.factors.append(Factor((column,), table[0]))

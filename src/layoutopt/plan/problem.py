"""A region's costs as the solver's tables."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutopt.ir.orders import Layout, Order
from layoutopt.plan.cost_model import LAYER_EDIT, CostModel, EdgeRates, Scale
from layoutopt.plan.layers import Layer, Layouts
from layoutopt.plan.routes import Limits
from layoutopt.plan.solver import Costs
from layoutopt.plan.strip import EdgeOps
from layoutopt.plan.tensors import TensorEdges, Terms, Work, new_work, work_as_before

_Flags = tuple[bool, ...]


_Table = NDArray[Any]
_cached = lru_cache(maxsize=1 << 12)  # layers that look alike share their tables


@_cached
def _edge_table(
    written: Layouts, read: Layouts, terms: Terms, limits: Limits, rates: EdgeRates, own: _Flags
) -> _Table:
    """The cost of an edge, for each pair of layouts. It pays for the orders that are its `own`."""
    kinds, cells = _edge_work(written, read, terms, limits)
    costs = np.array([_costs(kind, rates) for kind in kinds], complex)
    table: _Table = costs[cells, np.array(own, int)].squeeze()
    return table


@_cached
def _edge_work(
    written: Layouts, read: Layouts, terms: Terms, limits: Limits
) -> tuple[list[Work | None], _Table]:
    """The kinds of work that an edge can have, and which of them each pair of layouts has."""
    kinds: dict[Work | None, int] = {}
    rows, allowed = {}, terms.allowed
    for source in dict.fromkeys(written):
        row = {}
        for target in dict.fromkeys(read):
            if source is written[0] and target is read[0]:
                kind: Work | None = work_as_before(source, target, terms, limits)
            else:
                kind = new_work(source, target, allowed, limits)
            row[target] = kinds.setdefault(kind, len(kinds))
        rows[source] = [*map(row.get, read)]
    return list(kinds), np.array([*map(rows.get, written)], np.int16)


@_cached
def _costs(work: Work | None, rates: EdgeRates) -> tuple[complex, complex]:
    """Where another edge pays for the order, and where this one does."""
    if work is None:
        return np.inf, np.inf
    cost = work.is_fault * rates.fault + (work.reshapes and work.reshapes * rates.reshape)
    return cost + work.edits, cost + _rate(work, rates) + work.edits


def _rate(work: Work, rates: EdgeRates) -> float:
    """The cost of making an order. A rate may be infinite, so one that is not used is left out."""
    if work.is_kept:
        return work.transposes * (rates.absorbed if work.is_absorbed else rates.transpose)
    counts = work.transposes, work.blocks, work.high_rank, work.scatters
    each = rates.transpose, rates.blocks, rates.high_rank, rates.scattering
    return sum([count * rate for count, rate in zip(counts, each) if count])


@_cached
def _making_table(
    written: Layouts, target: Layout, terms: Terms | None, limits: Limits, rates: EdgeRates
) -> _Table:
    """The cost of leaving an order unmade, and of making it, from each written layout.

    `terms` are those of an edge that has this order in the input model, if one does.
    """
    costs = []
    for each in written:
        if terms is not None and each is written[0]:
            work: Work | None = work_as_before(each, target, terms, limits)
        else:
            work = new_work(each, target, EdgeOps.TRANSPOSE, limits)
        costs.append([0, _rate(work, rates) if work else 0])
    return np.array(costs, complex).squeeze()


@_cached
def _needing_table(needs: _Flags) -> _Table:
    """Bars each choice that needs an order which is left unmade."""
    return np.array([[np.inf if need else 0, 0] for need in needs], complex)


@_cached
def _layer_table(penalties: tuple[float, ...], scale: Scale, size: int) -> _Table:
    costs = [scale.penalty(penalty, size) for penalty in penalties]
    return np.array([costs[0], *(cost + LAYER_EDIT for cost in costs[1:])])


class Problem:
    """The variables and tables of one region. The first variables are its layers."""

    def __init__(
        self,
        layers: Sequence[Layer],
        tensors: Sequence[TensorEdges],
        costs: CostModel,
        weight: float,
    ) -> None:
        """`weight` is what a Transpose costs, as a multiple of all the bytes moved at present."""
        self.variables = {layer: index for index, layer in enumerate(layers)}
        self.tables = Costs([len(layer.menu.choices) for layer in layers])
        scale = costs.scale(weight, sum(each.bytes * each.source.transposes for each in tensors))
        for layer, variable in self.variables.items():
            table = _layer_table(tuple(layer.menu.penalties), scale, layer.bytes * costs.by_rates)
            self.tables.add(variable, variable, table)
        for each in tensors:
            self._add_tensor(
                each, costs.edge_rates(scale, each.bytes, each.traits, each.scattering)
            )

    def _add_tensor(self, tensor: TensorEdges, rates: EdgeRates) -> None:
        """One Transpose serves all the readers that want an order, so it is charged once.

        An order that a fixed reader wants is charged to the writer alone. One that only a single
        reader can want is charged on that edge. For any other there is a helper variable, which
        says whether the order is made: a wide fan-out then needs no wide table.
        """
        written = tensor.writer.layouts
        writer = self.variables[tensor.writer.layer] if tensor.writer.layer else None
        if len(tensor.readers) == 1:  # by far the commonest case, and it pays for every order
            (side,) = tensor.readers
            pays = (True,) * len(side.layouts)
            table = _edge_table(written, side.layouts, side.terms, tensor.limits, rates, pays)
            self._add(writer, self.variables[side.layer] if side.layer else None, table)
            return
        unpaid = {side.layouts[0].order for side in tensor.readers if side.layer is None}
        wanted_by: Counter[Order] = Counter()
        for side in tensor.readers:
            if side.layer:
                wanted_by.update({layout.order for layout in side.layouts} - unpaid)
        helpers: dict[Order, int] = {}
        first_readers = {side.layouts[0].order: side for side in reversed(tensor.readers)}
        for side in tensor.readers:
            reader = self.variables[side.layer] if side.layer else None
            orders = [layout.order for layout in side.layouts]
            if reader is None:
                own: _Flags = (orders[0] in unpaid,)
                unpaid.discard(orders[0])
            else:
                own = tuple([wanted_by.get(order) == 1 for order in orders])
            table = _edge_table(written, side.layouts, side.terms, tensor.limits, rates, own)
            self._add(writer, reader, table)
            for order, layout in dict(zip(orders, side.layouts)).items():
                if wanted_by.get(order, 0) > 1:
                    if order not in helpers:
                        helpers[order] = len(self.tables.sizes)
                        self.tables.sizes.append(2)
                        before = first_readers.get(order)
                        made = (before.layouts[0], before.terms) if before else (layout, None)
                        making = _making_table(written, *made, tensor.limits, rates)
                        self._add(writer, helpers[order], making)
                    needs = tuple([each == order for each in orders])
                    self._add(reader, helpers[order], _needing_table(needs))

    def _add(self, row: int | None, column: int | None, table: _Table) -> None:
        """An end that has no choice has no variable, and no axis in `table`."""
        if row is not None and column is not None:
            self.tables.add(row, column, table.diagonal() if row == column else table)
        elif (only := column if row is None else row) is not None:
            self.tables.add(only, only, table)

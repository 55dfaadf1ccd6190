"""A region's costs as the solver's tables."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from layoutopt.ir.orders import Layout, Move, Order
from layoutopt.plan.candidates import Layer
from layoutopt.plan.cost_model import LAYER_EDIT, CostModel, EdgeRates, Scale, edits
from layoutopt.plan.routes import Limits, scatters
from layoutopt.plan.solver import Factor
from layoutopt.plan.tensors import TensorEdges, Terms, Work, work

_Layouts = tuple[Layout, ...]
_Flags = tuple[bool, ...]


_Table = NDArray[Any]
_cached = lru_cache(maxsize=1 << 12)  # layers that look alike share their tables


@_cached
def _edge_table(
    written: _Layouts, read: _Layouts, terms: Terms, limits: Limits, rates: EdgeRates, own: _Flags
) -> _Table:
    """The cost of an edge, for each pair of layouts. It pays for the orders that are its `own`."""
    rows = []
    for source in written:
        row = []
        for target, pays in zip(read, own):
            as_before = source == written[0] and target == read[0]
            if (needed := work(source, target, terms, limits, as_before)) is None:
                row.append(complex(np.inf))
                continue
            cost = complex(needed.is_fault * rates.fault)
            cost += needed.reshapes * rates.reshape if needed.reshapes else 0
            cost += _rate(source, target, needed, limits, rates, as_before) if pays else 0
            if needed.route and (not as_before or (terms.transposes and not target.order)):
                cost += edits(needed.route.reshapes)
            row.append(cost)
        rows.append(row)
    return np.array(rows)


@_cached
def _making_table(
    written: _Layouts, target: Layout, terms: Terms | None, limits: Limits, rates: EdgeRates
) -> _Table:
    """The cost of leaving an order unmade, and of making it, from each written layout.

    `terms` are those of an edge that has this order in the input model, if one does.
    """
    costs = []
    for each in written:
        as_before = terms is not None and each == written[0]
        needed = work(each, target, terms if terms and as_before else Terms(), limits, as_before)
        costs.append([0, _rate(each, target, needed, limits, rates, as_before) if needed else 0])
    return np.array(costs, complex)


@_cached
def _needing_table(needs: _Flags) -> _Table:
    """Bars each choice that needs an order which is left unmade."""
    return np.array([[np.inf if need else 0, 0] for need in needs], complex)


@_cached
def _layer_table(penalties: tuple[float, ...], scale: Scale, size: int) -> _Table:
    costs = [scale.penalty(penalty, size) for penalty in penalties]
    return np.array([costs[0], *(cost + LAYER_EDIT for cost in costs[1:])])


def _rate(
    written: Layout, read: Layout, needed: Work, limits: Limits, rates: EdgeRates, as_before: bool
) -> float:
    if needed.route is None:
        return needed.transposes * (rates.absorbed if needed.is_absorbed else rates.transpose)
    cost = 0.0
    for step in needed.route.steps:
        cost += rates.transpose if isinstance(step, Move) else rates.blocks
        if len(step.shape) > limits.usual_rank and not as_before:
            cost += rates.high_rank
    return (
        cost + rates.scattering
        if needed.transposes and scatters(written.order, read.order)
        else cost
    )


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
        scale = costs.scale(weight, sum(each.bytes * each.source.transposes for each in tensors))
        for layer, variable in self.variables.items():
            table = _layer_table(tuple(layer.penalties), scale, layer.bytes * costs.by_rates)
            self.factors.append(Factor((variable,), table))
        rates = cache(partial(costs.edge_rates, scale))
        for each in tensors:
            self._add_tensor(each, rates(each.bytes, each.traits, each.scattering))

    def _add_tensor(self, tensor: TensorEdges, rates: EdgeRates) -> None:
        """One Transpose serves all the readers that want an order, so it is charged once.

        An order that a fixed reader wants is charged to the writer alone. One that only a single
        reader can want is charged on that edge. For any other there is a helper variable, which
        says whether the order is made: a wide fan-out then needs no wide table.
        """
        written = tensor.writer.layouts
        writer = self.variables[tensor.writer.layer] if tensor.writer.layer else None
        if len(tensor.readers) == 1:  # by far the commonest case, and it pays for every order
            ((layer, read, terms),) = tensor.readers
            table = _edge_table(written, read, terms, tensor.limits, rates, (True,) * len(read))
            self._add(writer, self.variables[layer] if layer else None, table)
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
                        helpers[order] = len(self.sizes)
                        self.sizes.append(2)
                        before = first_readers.get(order)
                        made = (before.layouts[0], before.terms) if before else (layout, None)
                        making = _making_table(written, *made, tensor.limits, rates)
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

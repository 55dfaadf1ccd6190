"""Turns a region into a pairwise cost network, whose variables are its layers.

Each table holds a whole `Price` in every cell. `Problem.solve` weighs those into the numbers that
the solver takes, and adds up the prices of the cells that it picks.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutopt.ir.orders import Layout, Order
from layoutopt.plan.edges import Conversion, Tensor, conversion
from layoutopt.plan.layers import Layer, Layouts
from layoutopt.plan.price import FREE, CostModel, Price, total
from layoutopt.plan.solver import Costs, solve
from layoutopt.plan.strip import EdgeOps, Source

Weigh = Callable[[Price], complex]
_Flags = tuple[bool, ...]
_Order = tuple[Order, bool]
_order: Callable[[Layout], _Order] = attrgetter("order", "is_blocked")


class Endpoint(NamedTuple):
    """One end of an edge, with its layout under each candidate of its layer."""

    layer: Layer | None
    """None if its layout cannot change."""
    layouts: Layouts
    allowed: EdgeOps = EdgeOps.TRANSPOSE
    own: Conversion | None = None
    """For a reader, the price of its edge while both ends stay as they are."""
    inherits: bool = False
    """A reader can be blocked only if it is given a blocked tensor."""


class Edges(NamedTuple):
    """A source with all the ends of its edges."""

    source: Source
    tensor: Tensor
    writer: Endpoint
    readers: Sequence[Endpoint]
    activations: tuple[Price, ...]
    """The price of the activations on its edges, for each layout that may be written."""


class Solution(NamedTuple):
    picks: Sequence[int]
    """The index of a candidate for each layer, and then the values of the helper variables."""
    price: Price
    proven: bool = True


class _Table:
    """A price for each pair of picks. None stands for a pair that is impossible."""

    __slots__ = ("cells", "prices")

    def __init__(self, prices: Iterable[Price | None], shape: tuple[int, ...] = (-1,)) -> None:
        numbers: dict[Price | None, int] = {}
        cells = [numbers.setdefault(price, len(numbers)) for price in prices]
        self.cells = np.array(cells, np.int16).reshape(shape)
        self.prices = [FREE if price == FREE else price for price in numbers]


_cached = lru_cache(maxsize=1 << 12)  # layers that look alike share their tables


@_cached
def _conversions(
    written: Layouts, read: Layouts, allowed: EdgeOps, tensor: Tensor, costs: CostModel
) -> list[Conversion | None]:
    """The price of an edge for each pair of layouts, row by row."""
    known = _known_conversions(allowed, tensor, costs)
    for pair in {*product(written, read)}.difference(known):
        known[pair] = conversion(*pair, allowed, tensor, costs, True)
    return [known[pair] for pair in product(written, read)]


@lru_cache(maxsize=1 << 6)
def _known_conversions(*context: object) -> dict[tuple[Layout, Layout], Conversion | None]:
    """Tensors that look alike share the conversions that have been priced so far."""
    return {}


@_cached
def _edge_table(
    written: Layouts, reader: Endpoint, pays: _Flags, tensor: Tensor, costs: CostModel
) -> _Table:
    """`pays` says for each layout of the reader whether this edge pays for making its order."""
    conversions = iter(_conversions(written, reader.layouts, reader.allowed, tensor, costs))
    sums: dict[Conversion, Price] = {}
    prices = []
    for source in written:
        for target, pay, found in zip(reader.layouts, pays, conversions):
            if source is written[0] and target is reader.layouts[0]:
                found = reader.own
            elif reader.inherits and target.is_blocked and source is not target:
                found = None
            if found and pay and found not in sums:
                sums[found] = total(found)
            prices.append(found and (sums[found] if pay else found.reshaping))
    return _Table(prices, (len(written), len(pays)))


@_cached
def _making_table(
    written: Layouts, target: Layout, own: Conversion | None, tensor: Tensor, costs: CostModel
) -> _Table:
    """The price of leaving an order unmade, and of making it, from each written layout.

    `own` is the price of an edge that has this order in the input model, if one does.
    """
    found = _conversions(written, (target,), EdgeOps.TRANSPOSE, tensor, costs)
    made = (own if own and layout is written[0] else new for layout, new in zip(written, found))
    return _Table((p for each in made for p in (FREE, each.reordering if each else FREE)), (-1, 2))


@_cached
def _needing_table(needs: _Flags) -> _Table:
    """Bars each candidate that needs an order which is left unmade."""
    return _Table((price for need in needs for price in (None if need else FREE, FREE)), (-1, 2))


@_cached
def _column(prices: tuple[Price, ...]) -> _Table:
    return _Table(prices, (-1, 1))


class Problem:
    """The variables and tables of one region. An end that has no choice has no variable."""

    def __init__(self, layers: Sequence[Layer], sources: Sequence[Edges], costs: CostModel) -> None:
        self.costs = costs
        self.variables = {layer: index for index, layer in enumerate(layers)}
        self.sizes = [len(layer.domain.entries) for layer in layers]
        self.rows: list[int | None] = []
        self.columns: list[int | None] = []
        self.tables: list[_Table] = []
        for layer, variable in self.variables.items():
            self._add(variable, None, _column(tuple([e.price for e in layer.domain.entries])))
        self.starts = []
        """Where the tables of each source begin."""
        for edges in sources:
            self.starts.append(len(self.tables))
            self._add_edges(edges)
        self.starts.append(len(self.tables))

    def _add(self, row: int | None, column: int | None, table: _Table) -> None:
        self.rows.append(row)
        self.columns.append(column)
        self.tables.append(table)

    def _add_edges(self, edges: Edges) -> None:
        """One Transpose serves all the readers that want an order, so it is charged once.

        An order that a fixed reader wants, or that only one reader can want, is charged on that
        edge. For any other there is a helper variable, which says whether the order is made. A
        wide fan-out then needs no wide table.
        """
        written, context = edges.writer.layouts, (edges.tensor, self.costs)
        writer = self.variables[edges.writer.layer] if edges.writer.layer else None
        if edges.activations:
            self._add(writer, None, _column(edges.activations))
        unpaid = {_order(end.layouts[0]) for end in edges.readers if end.layer is None}
        wanted_by: Counter[_Order] = Counter()
        for end in edges.readers if len(edges.readers) > 1 else ():
            if end.layer:
                wanted_by.update({*map(_order, end.layouts)} - unpaid)
        helpers: dict[_Order, int] = {}
        for end in edges.readers:
            reader = self.variables[end.layer] if end.layer else None
            orders = [*map(_order, end.layouts)]
            if len(edges.readers) == 1:  # by far the commonest case
                pays: _Flags = (True,) * len(orders)
            elif reader is None:
                pays = (orders[0] in unpaid,)
                unpaid.discard(orders[0])
            else:
                pays = tuple([wanted_by[order] == 1 for order in orders])
            unowned = Endpoint(None, *end[1:])
            self._add(writer, reader, _edge_table(written, unowned, pays, *context))
            for order, layout in dict(zip(orders, end.layouts)).items() if wanted_by else ():
                if wanted_by[order] > 1:
                    if order not in helpers:
                        helpers[order] = len(self.sizes)
                        self.sizes.append(2)
                        had = (e for e in edges.readers if _order(e.layouts[0]) == order)
                        made = next(((e.layouts[0], e.own) for e in had), (layout, None))
                        self._add(writer, helpers[order], _making_table(written, *made, *context))
                    needs = tuple([each == order for each in orders])
                    self._add(reader, helpers[order], _needing_table(needs))

    def prices(self, picks: Sequence[int], start: int = 0, end: int | None = None) -> list[Any]:
        """The price that each table, or each of a run of them, has for these picks."""
        found = []
        for number in range(len(self.tables))[start:end]:
            row, column, table = self.rows[number], self.columns[number], self.tables[number]
            cell = 0 if row is None else picks[row], 0 if column is None else picks[column]
            found.append(table.prices[table.cells[cell]])
        return found

    def solve(self, weigh: Weigh, as_it_stands: bool = False) -> Solution | None:
        """The picks of least weight among those that break the fewest limits. None if none fit.

        A first solution, for violations alone, shows where they cannot be avoided. Any other
        violation is then a constraint, and is never traded against a cost.
        """
        allowed = [0] * len(self.tables)
        if self.costs.has_limits and any(
            p and p.violations for t in {*self.tables} for p in t.prices
        ):
            network = self._network(lambda p: p.violations + 1j * weigh(p).real, None, as_it_stands)
            allowed = [p.violations if p else 0 for p in self.prices(solve(network).choices)]
        picks, proven = solve(self._network(weigh, allowed, as_it_stands))
        prices = self.prices(picks)
        return None if None in prices else Solution(picks, total(prices), proven)

    def _network(self, weigh: Weigh, allowed: list[int] | None, as_it_stands: bool) -> Costs:
        """With `as_it_stands`, each layer has its first candidate alone."""
        sizes = [1] * len(self.variables) if as_it_stands else []
        network = Costs(sizes + self.sizes[len(sizes) :])
        weighed: dict[tuple[_Table, float], NDArray[Any]] = {}
        for number, (row, column, table) in enumerate(zip(self.rows, self.columns, self.tables)):
            most = allowed[number] if allowed else np.inf
            if (cells := weighed.get((table, most))) is None:
                weights = [weigh(p) if p and p.violations <= most else np.inf for p in table.prices]
                cells = weighed[table, most] = np.array(weights, complex)[table.cells]
            if as_it_stands:
                cells = cells[tuple(slice(v is None or network.sizes[v]) for v in (row, column))]
            if row is not None and column is not None:
                network.add(row, column, cells.diagonal() if row == column else cells)
            elif (only := column if row is None else row) is not None:
                network.add(only, only, cells.ravel())
        return network

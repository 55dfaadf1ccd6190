"""Minimizes a sum of cost tables over discrete variables. It knows nothing of ONNX.

Variable elimination is exact, and linear in the number of variables when each has few neighbours
at the moment that it is eliminated. Costs may be complex: numpy orders those by real part first,
which makes the imaginary part a tie-breaker.

>>> costs = Costs([2, 2])
>>> costs.add(0, 1, np.array([[5.0, 1.0], [0.0, 5.0]]))
>>> costs.add(0, 0, np.array([0.0, 2.0]))
>>> solve(costs)
Solution(choices=[0, 1], proven=True)
"""

import heapq
import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TABLE = 1 << 18
"""The most cells that an exact elimination step may need."""

_FALLBACK_TABLE = 1 << 15
_KEPT_CELLS, _KEPT_CELLS_PER_VARIABLE = 1 << 21, 32
_MAX_SWEEPS = 8
_HUB = 32

_Scope = tuple[int, ...]
_Table = NDArray[Any]


@dataclass
class Costs:
    """Tables of costs of 0 or more, each for the choices of one variable or of a pair.

    They lie in parallel lists, since a record for each would take five times the memory.
    """

    sizes: list[int]
    """How many choices each variable has."""
    rows: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)
    tables: list[_Table] = field(default_factory=list)

    def add(self, row: int, column: int, table: _Table) -> None:
        """If both variables are the same, the table has one axis."""
        if row != column and 1 in table.shape:  # or scopes would grow past numpy's limit of axes
            row = column = row if table.shape[0] > 1 else column
            table = table.ravel()
        self.rows.append(row)
        self.columns.append(column)
        self.tables.append(table)

    def along(self, number: int, variable: int, choices: Sequence[int]) -> _Table:
        """One table's cost for each choice of `variable`, with the other one as in `choices`."""
        row, column, table = self.rows[number], self.columns[number], self.tables[number]
        if row == column:
            return table
        return table[:, choices[column]] if row == variable else table[choices[row], :]

    def total(self, choices: Sequence[int]) -> Any:
        return sum(
            table[choices[row]] if row == column else table[choices[row], choices[column]]
            for row, column, table in zip(self.rows, self.columns, self.tables)
        )


class Solution(NamedTuple):
    choices: list[int]
    proven: bool
    """No other choices cost less."""


def solve(costs: Costs, limit: int = MAX_TABLE) -> Solution:
    """Picks a choice for each variable.

    If that needs a table of more than `limit` cells, or too many large ones, the result is not
    proven. It is then the best of three local searches: from all zeros, from all ones (where no
    single change pays, but all together do), and from an approximate elimination. The last takes
    by far the most time and memory, and is left out if another ends at a real cost of 0.
    """
    order, fits = _elimination_order(costs, limit)
    eliminated = _eliminate(costs, order, limit) if fits else None
    if eliminated and eliminated.proven:
        return eliminated
    starts = [0] * len(costs.sizes), [min(size - 1, 1) for size in costs.sizes]
    found = [_descend(costs, start) for start in starts]
    if eliminated or all(costs.total(each).real for each in found):
        eliminated = eliminated or _eliminate(costs, order, min(limit, _FALLBACK_TABLE))
        found.append(_descend(costs, eliminated.choices))
    totals = np.array([costs.total(each) for each in found])
    return Solution(found[int(totals.argmin())], False)


def _elimination_order(costs: Costs, limit: int) -> tuple[Sequence[int], bool]:
    """Greedily the variable with the smallest table, and whether every table fits `limit`."""
    sizes = costs.sizes
    neighbours: list[Any] = [[] for _ in sizes]
    for row, column in zip(costs.rows, costs.columns):
        if row != column:
            neighbours[row].append(column)
            neighbours[column].append(row)
    # Integer logarithms, updated in place: a hub's table size is never summed again.
    bits = [_bits(size) for size in sizes]
    weights = array("q", bits)
    for variable, listed in enumerate(neighbours):
        neighbours[variable] = group = _compact(set(listed))
        weights[variable] += sum(map(bits.__getitem__, group))
    count = len(sizes)
    heap = [weight * count + variable for variable, weight in enumerate(weights)]
    heapq.heapify(heap)
    order, fits, most = array("q"), True, math.log2(limit) * 1024
    while heap:
        weight, variable = divmod(heapq.heappop(heap), count)
        if weight != weights[variable]:
            continue
        order.append(variable)
        weights[variable] = -1
        fits = fits and weight <= most
        around, neighbours[variable] = set(neighbours[variable]), ()
        for other in around:
            group = held if isinstance(held := neighbours[other], set) else set(held)
            group.discard(variable)
            weights[other] -= bits[variable]
            if weight <= most and (added := around.difference(group, (other,))):
                group |= added
                weights[other] += sum(map(bits.__getitem__, added))
            neighbours[other] = _compact(group)
            heapq.heappush(heap, weights[other] * count + other)
    return order, fits


def _compact(group: set[int]) -> Collection[int]:
    """A set takes ten times the memory of a tuple, and only a hub needs its speed."""
    return group if len(group) > _HUB else tuple(group)


@cache
def _bits(size: int) -> int:
    return round(math.log2(size) * 1024)


def _eliminate(costs: Costs, order: Sequence[int], limit: int) -> Solution:
    """Bucket elimination. A bucket past `limit` is split, which makes the result approximate.

    The tables that are kept for the way back share a budget, so time and memory stay linear.
    """
    rank = [0] * len(order)  # from here on, a variable goes by its rank
    for index, variable in enumerate(order):
        rank[variable] = index
    extent = [costs.sizes[variable] for variable in order]
    waiting = [array("i") for _ in order]
    for number, (row, column) in enumerate(zip(costs.rows, costs.columns)):
        waiting[min(rank[row], rank[column])].append(number)
    made: dict[int, dict[_Scope, _Table]] = defaultdict(dict)
    budget, exact = _KEPT_CELLS, True
    for index, size in enumerate(extent):
        bucket: dict[_Scope, _Table] = {}
        for number in waiting[index]:
            _put(bucket, *_ranked(costs, number, rank))
        for scope, table in made.get(index, {}).items():
            _put(bucket, scope, table)
        budget += _KEPT_CELLS_PER_VARIABLE
        groups = _groups(
            bucket, extent, min(limit, size * max(budget // 8, _KEPT_CELLS_PER_VARIABLE))
        )
        exact = exact and len(groups) <= 1
        for joint, members in groups:
            if len(joint) > 1:
                least = np.minimum.reduce(_joined(bucket, members, joint, extent))
                budget -= least.size
                _put(made[joint[1]], joint[1:], least)
    # The way back. In each table, the one variable that has no choice yet keeps its whole axis.
    picked: list[Any] = [slice(None)] * len(order)  # by rank
    choices = picked.copy()  # by variable
    for index in reversed(range(len(order))):
        rows = [costs.along(number, order[index], choices) for number in waiting.pop()]
        for scope, table in made.pop(index, {}).items():
            rows.append(table[tuple(map(picked.__getitem__, scope))])
        best = int(sum(rows[1:], rows[0]).argmin()) if rows else 0
        choices[order[index]] = picked[index] = best
    return Solution(choices, exact)


def _put(bucket: dict[_Scope, _Table], scope: _Scope, table: _Table) -> None:
    bucket[scope] = bucket[scope] + table if scope in bucket else table


def _ranked(costs: Costs, number: int, rank: list[int]) -> tuple[_Scope, _Table]:
    """One table, with its variables replaced by their ranks, and in that order."""
    row, column, table = rank[costs.rows[number]], rank[costs.columns[number]], costs.tables[number]
    if row == column:
        return (row,), table
    return ((row, column), table) if row < column else ((column, row), table.T)


def _joined(
    bucket: dict[_Scope, _Table], members: Iterable[_Scope], joint: _Scope, extent: list[int]
) -> _Table:
    """The sum of some tables, with an axis for each variable of `joint`. Small ones go first."""
    tables = [
        bucket[scope].reshape([extent[v] if v in scope else 1 for v in joint])
        for scope in sorted(members, key=len)
    ]
    return sum(tables[1:], tables[0])


def _groups(
    bucket: dict[_Scope, _Table], extent: list[int], limit: int
) -> Sequence[tuple[_Scope, Iterable[_Scope]]]:
    """The bucket's scopes, in as few runs as keep each joint table within `limit`."""
    if math.prod(map(extent.__getitem__, whole := {*chain(*bucket)})) <= limit:
        return [(tuple(sorted(whole)), bucket)]
    groups: list[tuple[set[int], list[_Scope]]] = []
    for scope in bucket:
        if groups and math.prod(map(extent.__getitem__, groups[-1][0].union(scope))) <= limit:
            groups[-1][0].update(scope)
            groups[-1][1].append(scope)
        else:
            groups.append((set(scope), [scope]))
    return [(tuple(sorted(joint)), members) for joint, members in groups]


def _descend(costs: Costs, start: list[int]) -> list[int]:
    """Changes one variable at a time for as long as that lowers the cost.

    It goes from the last to the first, so helpers that are listed last adapt to `start` first.
    """
    choices = list(start)
    touching = [array("i") for _ in start]
    for number, pair in enumerate(zip(costs.rows, costs.columns)):
        for variable in set(pair):
            touching[variable].append(number)
    pending = [bool(own) for own in touching]  # only a change beside it can move a variable again
    for _ in range(_MAX_SWEEPS):
        for variable in reversed(range(len(start))):
            if not pending[variable]:
                continue
            rows = [costs.along(number, variable, choices) for number in touching[variable]]
            sums = sum(rows[1:], rows[0])
            if sums[best := int(sums.argmin())] != sums[choices[variable]]:
                choices[variable] = best
                for number in touching[variable]:
                    pending[costs.rows[number]] = pending[costs.columns[number]] = True
            pending[variable] = False
    return choices

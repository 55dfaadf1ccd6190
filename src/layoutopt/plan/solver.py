"""Minimizes a sum of cost tables over discrete variables. It knows nothing of ONNX.

Variable elimination is exact, and linear in the number of variables when each has few neighbours
at the moment that it is eliminated. Costs may be complex: numpy orders those by real part first,
which makes the imaginary part a tie-breaker.

>>> unlike = np.array([[5.0, 1.0], [0.0, 5.0]])
>>> solve([2, 2], [Factor((0, 1), unlike), Factor((0,), np.array([0.0, 2.0]))])
Solution(choices=[0, 1], proven=True)
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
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


class Factor(NamedTuple):
    """A cost of 0 or more for each combination of choices, with an axis for each of `variables`."""

    variables: tuple[int, ...]
    table: NDArray[Any]


class Solution(NamedTuple):
    choices: list[int]
    proven: bool
    """No other choices cost less."""


def solve(sizes: Sequence[int], factors: Sequence[Factor], limit: int = MAX_TABLE) -> Solution:
    """Picks a choice below ``sizes[v]`` for each variable `v`.

    If that needs a table of more than `limit` cells, or too many large ones, the result is not
    proven. It is then the best of three local searches: from all zeros, from all ones (where no
    single change pays, but all together do), and from an approximate elimination. The last takes
    by far the most time and memory, and is left out if another ends at a real cost of 0.
    """
    order, fits = _elimination_order(sizes, factors, limit)
    eliminated = _eliminate(sizes, factors, order, limit) if fits else None
    if eliminated and eliminated.proven:
        return eliminated
    starts = [0] * len(sizes), [min(size - 1, 1) for size in sizes]
    found = [_descend(sizes, factors, start) for start in starts]
    if eliminated or all(total_cost(factors, each).real for each in found):
        eliminated = eliminated or _eliminate(sizes, factors, order, min(limit, _FALLBACK_TABLE))
        found.append(_descend(sizes, factors, eliminated.choices))
    totals = np.array([total_cost(factors, each) for each in found])
    return Solution(found[int(totals.argmin())], False)


def total_cost(factors: Sequence[Factor], choices: Sequence[int]) -> Any:
    return sum(table[tuple(map(choices.__getitem__, variables))] for variables, table in factors)


def _elimination_order(
    sizes: Sequence[int], factors: Sequence[Factor], limit: int
) -> tuple[list[int], bool]:
    """Greedily the variable with the smallest table, and whether every table fits `limit`."""
    neighbours: list[Any] = [[] for _ in sizes]  # each variable is among its own
    for variables, _ in factors:
        for variable in variables:
            neighbours[variable] += variables
    for variable, listed in enumerate(neighbours):
        neighbours[variable] = _compact(set(listed))
    # Integer logarithms, updated in place: a hub's table size is never summed again.
    bits = [_bits(size) for size in sizes]
    weights = [sum(map(bits.__getitem__, group or [v])) for v, group in enumerate(neighbours)]
    count = len(sizes)
    heap = [weight * count + variable for variable, weight in enumerate(weights)]
    heapq.heapify(heap)
    order, fits, most = [], True, math.log2(limit) * 1024
    while heap:
        weight, variable = divmod(heapq.heappop(heap), count)
        if weight != weights[variable]:
            continue
        order.append(variable)
        weights[variable] = -1
        fits = fits and weight <= most
        around, neighbours[variable] = set(neighbours[variable]), ()
        around.discard(variable)
        for other in around:
            group = held if isinstance(held := neighbours[other], set) else set(held)
            group.discard(variable)
            weights[other] -= bits[variable]
            if weight <= most and (added := around - group):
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


def _eliminate(
    sizes: Sequence[int], factors: Sequence[Factor], order: list[int], limit: int
) -> Solution:
    """Bucket elimination. A bucket past `limit` is split, which makes the result approximate.

    The tables that are kept for the way back share a budget, so time and memory stay linear.
    """
    rank = [0] * len(order)  # from here on, a variable goes by its rank
    for index, variable in enumerate(order):
        rank[variable] = index
    extent = [sizes[variable] for variable in order]
    waiting: list[list[Factor]] = [[] for _ in order]
    for factor in factors:
        waiting[min(map(rank.__getitem__, factor.variables))].append(factor)
    made: dict[int, dict[_Scope, _Table]] = defaultdict(dict)
    budget, exact = _KEPT_CELLS, True
    for index, size in enumerate(extent):
        bucket: dict[_Scope, _Table] = {}
        for factor in waiting[index]:
            _put(bucket, *_ranked(factor, rank))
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
        rows = [table[tuple(map(choices.__getitem__, scope))] for scope, table in waiting.pop()]
        for scope, table in made.pop(index, {}).items():
            rows.append(table[tuple(map(picked.__getitem__, scope))])
        best = int(sum(rows[1:], rows[0]).argmin()) if rows else 0
        choices[order[index]] = picked[index] = best
    return Solution(choices, exact)


def _put(bucket: dict[_Scope, _Table], scope: _Scope, table: _Table) -> None:
    bucket[scope] = bucket[scope] + table if scope in bucket else table


def _ranked(factor: Factor, rank: list[int]) -> tuple[_Scope, _Table]:
    """With its variables replaced by their ranks, and in that order."""
    ranks = [*map(rank.__getitem__, factor.variables)]
    if (scope := sorted(ranks)) == ranks:
        return tuple(scope), factor.table
    return tuple(scope), factor.table.transpose([*map(ranks.index, scope)])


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


def _descend(sizes: Sequence[int], factors: Sequence[Factor], start: list[int]) -> list[int]:
    """Changes one variable at a time for as long as that lowers the cost.

    It goes from the last to the first, so helpers that are listed last adapt to `start` first.
    """
    choices = list(start)
    touching: list[list[Factor]] = [[] for _ in sizes]
    for factor in factors:
        for variable in factor.variables:
            touching[variable].append(factor)
    unsettled = [bool(own) for own in touching]  # only a change beside it can move a variable again
    for _ in range(_MAX_SWEEPS):
        for variable in reversed(range(len(sizes))):
            if not unsettled[variable]:
                continue
            rows = [
                table[tuple([slice(None) if v == variable else choices[v] for v in variables])]
                for variables, table in touching[variable]
            ]
            costs = sum(rows[1:], rows[0])
            if costs[best := int(costs.argmin())] != costs[choices[variable]]:
                choices[variable] = best
                for other in chain.from_iterable(each.variables for each in touching[variable]):
                    unsettled[other] = True
            unsettled[variable] = False
    return choices

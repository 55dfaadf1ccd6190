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
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TABLE = 1 << 18
"""The most cells that an exact elimination step may need."""

_FALLBACK_TABLE = 1 << 15
_KEPT_CELLS, _KEPT_CELLS_PER_VARIABLE = 1 << 21, 32
_MAX_SWEEPS = 8


class Factor(NamedTuple):
    """A cost for each combination of choices. `table` has an axis for each of `variables`."""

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
    single change pays, but all together do), and from an approximate elimination.
    """
    order, fits = _elimination_order(sizes, factors, limit)
    choices, proven = _eliminate(
        sizes, factors, order, limit if fits else min(limit, _FALLBACK_TABLE)
    )
    if proven:
        return Solution(choices, True)
    starts = [0] * len(sizes), [min(size - 1, 1) for size in sizes], choices
    found = [_descend(sizes, factors, start) for start in starts]
    totals = np.array([total_cost(factors, each) for each in found])
    return Solution(found[int(totals.argmin())], False)


def total_cost(factors: Sequence[Factor], choices: Sequence[int]) -> Any:
    return sum(table[tuple(choices[v] for v in variables)] for variables, table in factors)


def _elimination_order(
    sizes: Sequence[int], factors: Sequence[Factor], limit: int
) -> tuple[list[int], bool]:
    """Greedily the variable with the smallest table, and whether every table fits `limit`."""
    neighbours: list[set[int]] = [set() for _ in sizes]
    for variables, _ in factors:
        for variable in variables:
            neighbours[variable].update(variables)
    # Integer logarithms, updated in place: a hub's table size is never summed again.
    bits = [round(math.log2(size) * 1024) for size in sizes]
    weights = [sum(bits[other] for other in group | {v}) for v, group in enumerate(neighbours)]
    for variable, group in enumerate(neighbours):
        group.discard(variable)
    heap = [(weight, variable) for variable, weight in enumerate(weights)]
    heapq.heapify(heap)
    order, fits, most = [], True, math.log2(limit) * 1024
    while heap:
        weight, variable = heapq.heappop(heap)
        if weight != weights[variable]:
            continue
        order.append(variable)
        weights[variable] = -1
        fits = fits and weight <= most
        for other in neighbours[variable]:
            group = neighbours[other]
            group.discard(variable)
            weights[other] -= bits[variable]
            if weight <= most:
                added = neighbours[variable] - group - {other}
                group |= added
                weights[other] += sum(bits[each] for each in added)
            heapq.heappush(heap, (weights[other], other))
    return order, fits


def _eliminate(
    sizes: Sequence[int], factors: Sequence[Factor], order: list[int], limit: int
) -> Solution:
    """Bucket elimination. A bucket past `limit` is split, which makes the result approximate.

    The tables that are kept for the way back share a budget, so time and memory stay linear.
    """
    rank = {variable: index for index, variable in enumerate(order)}
    buckets: list[dict[tuple[int, ...], NDArray[Any]]] = [{} for _ in order]

    def put(scope: tuple[int, ...], table: NDArray[Any]) -> None:
        bucket = buckets[scope[0]]
        bucket[scope] = bucket[scope] + table if scope in bucket else table

    for variables, table in factors:  # from here on, a variable goes by its rank
        ranks = [rank[variable] for variable in variables]
        scope = sorted(ranks)
        put(tuple(scope), table if scope == ranks else table.transpose([*map(ranks.index, scope)]))
    extent = [sizes[variable] for variable in order]
    budget, exact = _KEPT_CELLS, True
    for bucket, size in zip(buckets, extent):
        budget += _KEPT_CELLS_PER_VARIABLE
        groups = _groups(
            bucket, extent, min(limit, size * max(budget // 8, _KEPT_CELLS_PER_VARIABLE))
        )
        exact = exact and len(groups) <= 1
        for joint, members in groups:
            if len(joint) > 1:
                tables = [
                    bucket[member].reshape([extent[v] if v in member else 1 for v in joint])
                    for member in members
                ]
                best = np.minimum.reduce(sum(tables[1:], tables[0]))
                budget -= best.size
                put(joint[1:], best)
    picked = [0] * len(order)
    for index in reversed(range(len(order))):
        rows = [
            table.T[tuple([picked[v] for v in scope[:0:-1]])]
            for scope, table in buckets[index].items()
        ]
        if rows:
            picked[index] = int(sum(rows[1:], rows[0]).argmin())
    return Solution([picked[rank[variable]] for variable in range(len(sizes))], exact)


def _groups(
    bucket: dict[tuple[int, ...], NDArray[Any]], extent: list[int], limit: int
) -> list[tuple[tuple[int, ...], list[tuple[int, ...]]]]:
    """The bucket's scopes, in as few runs as keep each joint table within `limit`."""
    groups: list[tuple[set[int], list[tuple[int, ...]]]] = []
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
    for _ in range(_MAX_SWEEPS):
        before = list(choices)
        for variable, own in reversed(list(enumerate(touching))):
            rows = [
                table[tuple(slice(None) if v == variable else choices[v] for v in variables)]
                for variables, table in own
            ]
            if rows:
                costs = sum(rows[1:], rows[0])
                if costs[best := int(costs.argmin())] != costs[choices[variable]]:
                    choices[variable] = best
        if choices == before:
            break
    return choices

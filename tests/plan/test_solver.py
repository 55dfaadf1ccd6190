import itertools

import numpy as np
import pytest

from layoutopt.plan.solver import Costs, solve


def random_problem(rng):
    sizes = rng.integers(1, 5, rng.integers(1, 8)).tolist()
    costs = Costs(sizes)
    for _ in range(rng.integers(1, 20)):
        variables = tuple(rng.permutation(len(sizes))[: rng.integers(1, 3)].tolist())
        shape = [sizes[variable] for variable in variables]
        table = rng.integers(0, 4, shape) + 1j * rng.integers(0, 9, shape)
        table[rng.random(shape) < 0.1] = np.inf
        table[(0,) * len(shape)] = 3
        costs.add(variables[0], variables[-1], table)
    return costs


def rank(cost):
    return cost.real, cost.imag


@pytest.mark.parametrize("seed", range(150))
def test_matches_brute_force(seed):
    costs = random_problem(np.random.default_rng(seed))
    best = min(rank(costs.total(each)) for each in itertools.product(*map(range, costs.sizes)))
    solution = solve(costs)
    assert solution.proven
    assert rank(costs.total(solution.choices)) == best


def test_the_fallback_is_never_worse_than_the_start_and_says_so():
    unproven = 0
    for seed in range(150):
        costs = random_problem(np.random.default_rng(seed))
        solution = solve(costs, limit=4)
        unproven += not solution.proven
        start = costs.total([0] * len(costs.sizes))
        assert rank(costs.total(solution.choices)) <= rank(start)
    assert unproven > 50


def test_the_fallback_flips_a_whole_mesh():
    """No single change helps here, so a local search from the start alone would stall."""
    side, alike = 24, np.array([[0.0, 9.0], [9.0, 0.0]])
    costs = Costs([2] * side * side)
    for cell in range(side * side):
        costs.add(cell, cell, np.array([1.0, 0.0]))
    for row, column in itertools.product(range(side), range(side - 1)):
        costs.add(row * side + column, row * side + column + 1, alike)
        costs.add(column * side + row, (column + 1) * side + row, alike)
    solution = solve(costs, limit=256)
    assert solution == ([1] * side * side, False)


def test_the_fallback_eliminates_where_neither_start_is_free():
    """Each half of this mesh must flip as a whole, and each to another choice."""
    side, alike = 8, 9 - 9 * np.eye(4)
    costs = Costs([4] * 2 * side * side)
    for half, best in enumerate((2, 3)):
        cells = half * side * side + np.arange(side * side).reshape(side, side)
        for cell in cells.ravel().tolist():
            costs.add(cell, cell, 1 - np.eye(4)[best])
        for line in (*cells.tolist(), *cells.T.tolist()):
            for pair in itertools.pairwise(line):
                costs.add(*pair, alike)
    solution = solve(costs, limit=256)
    assert solution == ([2] * side * side + [3] * side * side, False)


def test_a_variable_may_have_any_number_of_neighbours_without_a_choice():
    costs = Costs([3, *[1] * 100])
    for other in range(1, 101):
        costs.add(0, other, np.array([[2.0], [1.0], [3.0]]))
        for third in range(1, other):
            costs.add(third, other, np.zeros((1, 1)))
    assert solve(costs) == ([1, *[0] * 100], True)

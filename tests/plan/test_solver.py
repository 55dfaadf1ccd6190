import itertools

import numpy as np
import pytest

from layoutopt.plan.solver import Factor, solve, total_cost


def random_problem(rng):
    sizes = rng.integers(1, 5, rng.integers(1, 8)).tolist()
    factors = []
    for _ in range(rng.integers(1, 12)):
        variables = tuple(rng.permutation(len(sizes))[: rng.integers(1, 4)].tolist())
        shape = [sizes[variable] for variable in variables]
        table = rng.integers(0, 4, shape) + 1j * rng.integers(0, 9, shape)
        table[rng.random(shape) < 0.1] = np.inf
        table[(0,) * len(shape)] = 3
        factors.append(Factor(variables, table))
    return sizes, factors


def rank(cost):
    return cost.real, cost.imag


@pytest.mark.parametrize("seed", range(150))
def test_matches_brute_force(seed):
    sizes, factors = random_problem(np.random.default_rng(seed))
    best = min(rank(total_cost(factors, each)) for each in itertools.product(*map(range, sizes)))
    solution = solve(sizes, factors)
    assert solution.proven
    assert rank(total_cost(factors, solution.choices)) == best


def test_the_fallback_is_never_worse_than_the_start_and_says_so():
    unproven = 0
    for seed in range(150):
        sizes, factors = random_problem(np.random.default_rng(seed))
        solution = solve(sizes, factors, limit=4)
        unproven += not solution.proven
        start = total_cost(factors, [0] * len(sizes))
        assert rank(total_cost(factors, solution.choices)) <= rank(start)
    assert unproven > 50


def test_the_fallback_flips_a_whole_mesh():
    """No single change helps here, so a local search from the start alone would stall."""
    side, alike = 24, np.array([[0.0, 9.0], [9.0, 0.0]])
    factors = [Factor((cell,), np.array([1.0, 0.0])) for cell in range(side * side)]
    for row, column in itertools.product(range(side), range(side - 1)):
        factors.append(Factor((row * side + column, row * side + column + 1), alike))
        factors.append(Factor((column * side + row, (column + 1) * side + row), alike))
    solution = solve([2] * side * side, factors, limit=256)
    assert solution == ([1] * side * side, False)


def test_the_fallback_eliminates_where_neither_start_is_free():
    """Each half of this mesh must flip as a whole, and each to another choice."""
    side, alike = 8, 9 - 9 * np.eye(4)
    factors = []
    for half, best in enumerate((2, 3)):
        cells = half * side * side + np.arange(side * side).reshape(side, side)
        factors += [Factor((cell,), 1 - np.eye(4)[best]) for cell in cells.ravel().tolist()]
        for line in (*cells.tolist(), *cells.T.tolist()):
            factors += [Factor(pair, alike) for pair in itertools.pairwise(line)]
    solution = solve([4] * 2 * side * side, factors, limit=256)
    assert solution == ([2] * side * side + [3] * side * side, False)

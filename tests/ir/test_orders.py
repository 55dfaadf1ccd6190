"""Symbolic dims against integers, and orders against numpy."""

import math
import operator
import random

import numpy as np
import pytest

from layoutopt.ir import dims
from layoutopt.ir.orders import Layout, between, compose, finest_move, invert, move, permuted


def elements(order, count):
    """The numbers of a tensor's elements, as `order` stores them."""
    numbers = np.zeros(1, int)
    for size, stride in order or [(count, 1)]:
        numbers = np.add.outer(numbers, np.arange(size) * stride).ravel()
    return numbers


def random_view(rng, count):
    shape, rest = [], count
    while rest > 1:
        shape.append(rng.choice([size for size in range(1, rest + 1) if rest % size == 0]))
        rest //= shape[-1]
    return tuple(shape), tuple(rng.sample(range(len(shape)), len(shape)))


@pytest.mark.parametrize("count", [24, 64, 210, 360])
def test_orders_agree_with_numpy(count):
    rng, composed = random.Random(count), 0
    for _ in range(300):
        (shape, perm), (next_shape, next_perm) = random_view(rng, count), random_view(rng, count)
        first, second = permuted(shape, perm), permuted(next_shape, next_perm)
        once = np.arange(count).reshape(shape).transpose(perm)
        other = np.arange(count).reshape(next_shape).transpose(next_perm)
        assert elements(first, count).tolist() == once.ravel().tolist()
        assert (first == second) == (once.ravel().tolist() == other.ravel().tolist())
        assert compose(first, invert(first)) == ()
        if both := compose(first, second):
            composed += 1
            step, twice = finest_move(both), once.reshape(next_shape).transpose(next_perm).ravel()
            assert (
                np.arange(count).reshape(step.shape).transpose(step.perm).ravel() == twice
            ).all()
        if between(first, second):
            step = move(Layout(first, once.shape), Layout(second, other.shape))
            assert (once.reshape(step.shape).transpose(step.perm).ravel() == other.ravel()).all()
    assert composed > 100


def value_of(dim, sizes):
    if isinstance(dim, int):
        return dim
    return dim.coefficient * math.prod(atom_value(atom, sizes) for atom in dim.atoms)


def atom_value(atom, sizes):
    if atom.kind == "symbol":
        return sizes[atom.name]
    arguments = [value_of(argument, sizes) for argument in atom.args]
    if atom.kind == "sum":
        return sum(arguments)
    return {"floordiv": operator.floordiv, "min": min}[atom.kind](*arguments)


@pytest.mark.parametrize("seed", range(40))
def test_symbolic_arithmetic_agrees_with_integers(seed):
    rng = random.Random(seed)
    sizes = {"h": rng.randrange(30), "w": rng.randrange(30)}
    known = [(dims.symbol(name), size) for name, size in sizes.items()] + [(3, 3), (-1, -1)]
    for _ in range(14):
        (a, x), (b, y), divisor = rng.choice(known), rng.choice(known), rng.randrange(2, 5)
        dim, expected = rng.choice(
            [
                (a + b, x + y),
                (a - b, x - y),
                (a * b, x * y),
                (a % divisor, x % divisor),
                (dims.floordiv(a, divisor), x // divisor),
                (dims.minimum(a, b), min(x, y)),
            ]
        )
        assert value_of(dim, sizes) == expected
        assert expected >= 0 or not dims.never_negative(dim)
        known.append((dim, expected))


def test_two_unknowns_are_neither_equal_nor_factors():
    a, b = dims.symbol("same"), dims.symbol("same")
    assert a != b
    assert dims.divide(a * 4, b) is None
    assert dims.divide(a * 4, 8) is None

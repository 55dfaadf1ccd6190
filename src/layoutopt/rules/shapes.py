"""What shape functions and constant evaluators are written with."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Dim, Shape, broadcast, symbol
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Mismatch, Unknown, input_shape

ShapeFunction = Callable[[Node, Facts], Shape | list[Shape] | list[Shape | None]]
"""Gives the first output's shape or a list for all outputs, or raises `Unknown`."""


Evaluator = Callable[..., Any]
"""Takes a node, its first output's shape and its inputs' arrays. It gives the first output's array
or a list for all outputs, or raises `Unknown`. The result must be exact, so that a folded constant
is bit for bit what a runtime computes. An array of objects holds symbolic dims."""


def unknown_dims(rank: int) -> Shape:
    return tuple(symbol() for _ in range(rank))


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    return reduce(_broadcast_pair, shapes)


def _broadcast_pair(left: Shape, right: Shape) -> Shape:
    if left == right or not right:
        return left
    if len(left) < len(right):
        left, right = right, left
    lead = len(left) - len(right)
    for a, b in zip(left[lead:], right):
        if a != b and 1 not in (a, b) and isinstance(a, int) and isinstance(b, int):
            raise Mismatch("its operands do not broadcast")
    return (*left[:lead], *map(broadcast, left[lead:], right))


def same(node: Node, facts: Facts) -> Shape:
    return input_shape(node)


def concrete(array: Array) -> Array:
    if array.dtype == object:
        raise Unknown("a value is symbolic")
    return array

"""Reads a node's arguments, whether its opset has them as attributes or as inputs."""

from __future__ import annotations

from typing import Any

from layoutopt.ir.dims import Dim, Shape, static
from layoutopt.ir.model import Node, Value


class Unknown(Exception):
    """Something about a node is not known, or does not add up. The message says what.

    This is a normal result, and never the model's fault: an If branch that is not taken may hold
    nodes that could not run on the shapes at hand.
    """


def operand(node: Node, index: int) -> Value:
    value = node.input(index)
    if value is None:
        raise Unknown(f"it has no input {index}")
    return value


def shape_of(value: Value | None) -> Shape:
    if value is None or value.shape is None:
        raise Unknown("the rank of an operand is not known")
    return value.shape


def input_shape(node: Node, index: int = 0) -> Shape:
    return shape_of(node.input(index))


def numbers(node: Node, name: str, index: int) -> list[Any] | None:
    """The argument that is attribute `name` or input `index`, flattened; None if omitted."""
    value = node.input(index)
    if value is None:
        given = node.attribute(name)
        return given if given is None or isinstance(given, list) else [given]
    if value.data is None:
        raise Unknown(f"its {name} input is not a constant")
    if value.data.dtype.kind not in ("f" if name == "scales" else "iO"):
        raise Unknown(f"its {name} input is of the wrong type")
    flat: list[Any] = value.data.ravel().tolist()
    return flat


def integers(node: Node, name: str, index: int) -> list[int] | None:
    """Like `numbers`, for an argument that must not be symbolic."""
    given: list[Dim] | None = numbers(node, name, index)
    if given is None:
        return None
    if (plain := static(given)) is None:
        raise Unknown(f"its {name} input is not a constant")
    return list(plain)


def wrap_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknown(f"axis {axis} is out of range")
    return axis % rank


def wrap_axes(axes: list[int], rank: int) -> list[int]:
    wrapped = [wrap_axis(axis, rank) for axis in axes]
    if len(set(wrapped)) != len(wrapped):
        raise Unknown("it names an axis twice")
    return wrapped


def axis_of(node: Node, default: int, rank: int) -> int:
    return wrap_axis(node.attribute("axis", default), rank)


def axes_or_all(axes: list[int] | None, rank: int) -> list[int]:
    return list(range(rank)) if axes is None else wrap_axes(axes, rank)


def perm_of(transpose: Node, rank: int) -> tuple[int, ...]:
    perm = transpose.attribute("perm") or range(rank - 1, -1, -1)
    if len(perm) != rank:
        raise Unknown("its perm does not fit the rank of its input")
    return tuple(perm)


def reduced_axes(node: Node, rank: int) -> list[int]:
    axes = integers(node, "axes", 1)
    if axes:
        return wrap_axes(axes, rank)
    return [] if node.attribute("noop_with_empty_axes", 0) else list(range(rank))


def slice_ranges(node: Node, rank: int) -> list[tuple[int, Dim, Dim, Dim]]:
    """A Slice's (axis, start, end, step), for each axis that it names."""
    starts, ends = numbers(node, "starts", 1) or [], numbers(node, "ends", 2) or []
    axes = integers(node, "axes", 3)
    axes = wrap_axes(list(range(len(starts))) if axes is None else axes, rank)
    steps = numbers(node, "steps", 4) or [1] * len(axes)
    if not len(axes) == len(starts) == len(ends) == len(steps):
        raise Unknown("its starts, ends and axes differ in length")
    return list(zip(axes, starts, ends, steps))


def resize_argument(node: Node) -> tuple[str, int]:
    """The name and input index of what gives a Resize's or Upsample's output size."""
    if node.op == "Upsample" or node.opset < 11:
        return "scales", 1
    sizes = node.input(3)
    return ("sizes", 3) if sizes is not None and sizes.shape != (0,) else ("scales", 2)


def einsum_terms(node: Node) -> tuple[list[list[str]], list[str]]:
    """An Einsum's labels for each input and for the output. An ellipsis becomes digits."""
    left, arrow, right = node.attribute("equation", "").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(node.inputs):
        raise Unknown("its equation does not fit its inputs")
    ranks = [len(input_shape(node, index)) for index in range(len(terms))]
    hidden = [rank - len(term.replace("...", "")) for rank, term in zip(ranks, terms)]
    if not arrow:
        once = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        if any(map(str.isupper, once)) and any(map(str.islower, once)):
            raise Unknown("runtimes order its implicit output differently")
        right = "..." + "".join(once)
    dots = "0123456789"[: max(0, *hidden)]
    inputs = [list(t.replace("...", dots[len(dots) - n :])) for t, n in zip(terms, hidden)]
    output = list(right.replace("...", dots))
    labels = {label for term in inputs for label in term}
    if list(map(len, inputs)) != ranks or "." in labels or not labels.issuperset(output):
        raise Unknown("its equation does not fit its inputs")
    return inputs, output


def matrix_operands(node: Node) -> tuple[int, int]:
    """The input indexes of a matrix product's or a convolution's data and weights."""
    return (0, 3) if node.op.startswith(("QLinear", "com.microsoft.QGemm")) else (0, 1)


def behind_identities(value: Value) -> Value:
    while (node := value.producer) and node.op == "Identity" and (source := node.input(0)):
        value = source
    return value

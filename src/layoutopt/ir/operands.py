"""Reads a node's arguments, whether its opset has them as attributes or as inputs."""

from typing import Any

from layoutopt.ir.dims import Shape, static
from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ir.names import Perm


class Unknown(Exception):
    """Something about a node is not known, or does not add up. The message says what.

    This is a normal result, and never the model's fault: an If branch that is not taken may hold
    nodes that could not run on the shapes at hand.
    """


class Mismatch(Unknown):
    """A node is sure to fail on the sizes that reach it."""


def operand(node: Node, index: int) -> Value:
    value = node.input(index)
    if value is None:
        raise Unknown(f"it has no input {index}")
    return value


def shape_of(value: Value | None, least_rank: int = 0) -> Shape:
    if value is None or value.shape is None or len(value.shape) < least_rank:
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
    given = numbers(node, name, index)
    if given and static(given) is None:
        raise Unknown(f"its {name} input is not a constant")
    return given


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


def behind_identities(value: Value) -> Value:
    while (node := value.producer) and node.op == "Identity" and (source := node.input(0)):
        value = source
    return value


def unchanged_states(loop: Node, body: Graph) -> dict[Value, Value]:
    """Maps each input of a Loop's body that every trip hands back to the value it starts as."""
    triples = zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:])
    return {new: old for old, new, end in triples if old and behind_identities(end) is new}


def transpose_perm(node: Node) -> Perm:
    """The perm of a Transpose, which by default reverses the axes."""
    source = node.input(0)
    rank = len(source.shape or ()) if source else 0
    return tuple(node.attribute("perm") or reversed(range(rank)))


def taken_branch(node: Node) -> Graph | None:
    """The body that an If runs, if its condition is known."""
    condition = node.inputs[0].data if node.inputs and node.inputs[0] else None
    if condition is None or condition.size != 1 or condition.dtype != bool or node.proto is None:
        return None
    names = [each.name for each in node.proto.attribute if each.HasField("g")]
    return dict(zip(names, node.bodies)).get("then_branch" if condition.item() else "else_branch")

"""Collects the nodes and constants of one scope as it is built anew."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutopt.files.weights import Array, ArrayWeight, Weight
from layoutopt.ir.dims import Shape
from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ir.names import Namer
from layoutopt.shapes.values import FoldingBudget, set_stored

Inputs = Sequence[Value | None]


class Builder:
    def __init__(self, graph: Graph, namer: Namer, takes_initializers: bool) -> None:
        """A function, and a body in IR 3, hold their constants in Constant nodes."""
        self.opset, self.namer, self.takes_initializers = graph.opset, namer, takes_initializers
        self.nodes: list[Node] = []
        self.initializers = dict(graph.initializers)
        self.defined: set[Value] = set(graph.initializers)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Value] = {}

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.defined.update(filter(None, node.outputs))

    def writes(self, value: Value) -> bool:
        return any(value in node.outputs for node in reversed(self.nodes))

    def value(self, hint: str, dtype: int = 0, shape: Shape | None = None) -> Value:
        return Value(self.namer.fresh(hint), dtype=dtype, shape=shape, described=True)

    def add(self, op: str, inputs: Inputs, output: Value, /, **attributes: Any) -> Value:
        self.append(self.node(op, inputs, output, **attributes))
        return output

    def node(self, op: str, inputs: Inputs, output: Value, /, **attributes: Any) -> Node:
        name = self.namer.fresh(f"{output.name}/{op}")
        return Node(op, name, [*inputs], [output], self.opset, edits=attributes)

    def store(self, name: str, weight: Weight) -> Value:
        """A constant under a name that is free."""
        value = Value(name, weight)
        set_stored(value, FoldingBudget())
        if self.takes_initializers:
            self.initializers[value] = weight
            self.defined.add(value)
        elif self.opset < 9 and (wide := _as_doubles(value.data)) is not None:
            value.weight = None  # such a Constant holds only floating-point numbers
            doubles = self.store(self.namer.fresh(name), ArrayWeight(wide))
            self.add("Cast", [doubles], value, to=weight.dtype)
        else:
            self.add("Constant", [], value, value=weight)
        return value

    def constant(self, array: Array, hint: str) -> Value:
        """A small constant. Equal ones are stored once."""
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.store(self.namer.fresh(hint), ArrayWeight(np.array(array)))
        return self._constants[key]

    def integers(self, numbers: Sequence[int] | int, hint: str) -> Value:
        return self.constant(np.array(numbers, np.int64), hint)

    def with_axes(self, op: str, data: Value, axes: list[int], output: Value) -> Value:
        """A Squeeze or Unsqueeze, as this opset spells it."""
        if self.opset < 13:
            return self.add(op, [data], output, axes=axes)
        return self.add(op, [data, self.integers(axes, "axes")], output)


def _as_doubles(array: Array | None) -> Array | None:
    """Integers or booleans as doubles, if that loses nothing."""
    if array is None or array.dtype.kind == "f":
        return None
    doubles = array.astype(np.float64)
    return doubles if (np.abs(doubles) < 2**53).all() else None

"""Tells activations from weights and from arithmetic on shapes.

An activation depends on the contents of a graph input. Everything else is prepared on the side,
out of stored constants and shapes. A stored constant is a parameter of the layer where it meets
an activation as data, whatever was done to it on the way: so a Conv owns the weight behind its
DequantizeLinear, and the shape that a Reshape reads belongs to nobody.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onnx import TensorProto

from layoutopt.ir.dims import Dim, static
from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ir.operands import unchanged_states
from layoutopt.ops.registry import OPS
from layoutopt.tools.summary.loops import body_runs

_READS_NO_CONTENTS = frozenset({"EyeLike", "Shape", "Size"})
_INDEX_TYPES = frozenset(
    {TensorProto.INT32, TensorProto.INT64, TensorProto.UINT32, TensorProto.UINT64}
    | {TensorProto.BOOL, TensorProto.STRING}
)


@dataclass(frozen=True)
class Use:
    """A layer applies the stored constant `weight`, which reaches it as `operand`."""

    weight: Value
    shape: tuple[int, ...]
    operand: Value
    role: str | None


@dataclass(frozen=True, eq=False)
class Traced:
    """A node, and the part that it plays."""

    node: Node
    parent: Node | None
    """The Loop, Scan or If whose body holds it."""
    runs: Dim | None
    """How often it runs in one run of the model; None if that depends on the data."""
    active: bool
    """Whether the node's outputs are activations."""
    uses: tuple[Use, ...]


def trace(graph: Graph) -> list[Traced]:
    """Every node but the Constants, in running order, each followed by those in its bodies.

    Shapes must have been inferred. An initializer that an input can override is a weight.
    """
    tracer = _Tracer({value for value in graph.inputs if value not in graph.initializers})
    return list(tracer.scope(graph, None, 1))


class _Tracer:
    def __init__(self, activations: set[Value]) -> None:
        self.activations = activations
        self.made_of: dict[Value, dict[Value, tuple[int, ...]]] = {}
        """For a tensor that is no activation, the stored constants in it, and their shapes."""

    def scope(self, graph: Graph, parent: Node | None, runs: Dim | None) -> Iterator[Traced]:
        for value, weight in graph.initializers.items():
            self.made_of[value] = {value: weight.shape}
        results = set() if parent and parent.op == "Loop" else set(graph.outputs)
        for node in graph.nodes:
            outputs = list(filter(None, node.outputs))
            active = self._is_active(node)
            if active:
                self.activations.update(outputs)
            else:
                self.made_of.update({value: self._ingredients(node, value) for value in outputs})
            if node.op != "Constant":
                applies = active or not results.isdisjoint(outputs)
                yield Traced(node, parent, runs, active, tuple(self._uses(node)) if applies else ())
            for body in node.bodies:
                self._enter(node, body)
                each = body_runs(node, body)
                total = None if runs is None or each is None else runs * each
                yield from self.scope(body, node, total)

    def _is_active(self, node: Node) -> bool:
        if node.bodies or OPS[node.op].random:
            return True
        reads = node.reads()[:1] if node.op == "CastLike" else node.reads()
        return node.op not in _READS_NO_CONTENTS and not self.activations.isdisjoint(reads)

    def _ingredients(self, node: Node, output: Value) -> dict[Value, tuple[int, ...]]:
        if node.op in ("Constant", "ConstantOfShape"):
            shape = static(output.shape)
            return {} if shape is None else {output: shape}
        parts = (self.made_of.get(value, {}) for value, _ in data_inputs(node))
        return {weight: shape for part in parts for weight, shape in part.items()}

    def _enter(self, node: Node, body: Graph) -> None:
        same = {capture.inner: capture.outer for capture in node.captures}
        if node.op == "Loop":
            same |= unchanged_states(node, body)
        self.activations.update(value for value in body.inputs if value not in same)
        for inner, outer in same.items():
            if outer in self.activations:
                self.activations.add(inner)
            else:
                self.made_of[inner] = self.made_of.get(outer, {})

    def _uses(self, node: Node) -> Iterator[Use]:
        for operand, role in data_inputs(node):
            parts = self.made_of.get(operand, {})
            expected = role is not None or _is_bias(node, operand)
            for weight, shape in () if _is_filler(node, operand) else parts.items():
                if (expected and len(parts) == 1) or _looks_learned(weight, shape, operand):
                    yield Use(weight, shape, operand, role)


def _is_bias(node: Node, operand: Value) -> bool:
    """Tells whether `operand` is one number added to a product, as the bias of one neuron is."""
    if node.op != "Add" or operand.shape != (1,):
        return False
    return any(
        value.producer and OPS[value.producer.op].weights and (value.shape or ())[-1:] == (1,)
        for value in node.reads()
    )


def _is_filler(node: Node, operand: Value) -> bool:
    """Tells whether `operand` is the ones or zeros that exporters use to write a group norm."""
    made_up = operand.producer is not None and operand.producer.op == "Constant"
    if node.op != "InstanceNormalization" or not made_up or operand.data is None:
        return False
    return set(operand.data.flat) in ({0}, {1})


def _looks_learned(weight: Value, shape: tuple[int, ...], operand: Value) -> bool:
    """Guesses if a constant was trained. A scalar, a filled tensor or a list of indices was not."""
    if math.prod(shape) == 1 or (weight.producer and weight.producer.op == "ConstantOfShape"):
        return False
    dequantized = operand.producer is not None and operand.producer.op == "DequantizeLinear"
    return dequantized or weight.dtype not in _INDEX_TYPES


def data_inputs(node: Node) -> Iterator[tuple[Value, str | None]]:
    """The inputs that may hold parameters, each with its role if it is meant for a weight."""
    roles, data = OPS[node.op].weights, OPS[node.op].data
    count = len(node.inputs)
    if node.op == "Scan":
        indices = list(range(max(count - node.attribute("num_scan_inputs", 0), 0), count))
    else:
        indices = sorted({0, *roles} if roles else range(count) if data is None else data)
    for index in indices:
        if value := node.input(index):
            yield value, roles.get(index)

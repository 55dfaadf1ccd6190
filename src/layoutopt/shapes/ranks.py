"""Ranks that nothing declares, but that the perm of a later Transpose gives away."""

from functools import cached_property

from layoutopt.ir.dims import symbol
from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ops.registry import OPS
from layoutopt.rules.shapes import same, unknown_dims


class Ranks:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.witnesses: set[Node] = set()
        """The Transposes that have given a rank away."""

    def fill(self, value: Value, is_model_input: bool = False) -> None:
        """Gives `value` unknown dims if it has no shape, and its rank can be told."""
        if value.shape is None and (transpose := self._transposes.get(value)):
            dims = unknown_dims(len(transpose.attribute("perm")))
            value.shape = (symbol(nominal=1), *dims[1:]) if is_model_input else dims
            self.witnesses.add(transpose)

    @cached_property
    def _transposes(self) -> dict[Value | None, Node]:
        """For a value, a Transpose that reads it, perhaps by way of ops that keep its shape."""
        found: dict[Value | None, Node] = {}
        for node in reversed(self._graph.nodes):
            if node.opaque:
                continue
            if node.op == "Transpose" and node.attribute("perm"):
                found[node.input(0)] = node
            elif OPS[node.op].shape is same and (later := found.get(node.output(0))):
                found.setdefault(node.input(0), later)
        return found

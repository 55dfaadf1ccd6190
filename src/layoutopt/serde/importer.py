"""Converts ONNX protos to the IR. Weights are referenced, and never read or copied."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import cache

import networkx as nx
import numpy as np
import onnx
from onnx import AttributeProto

from layoutopt.errors import ModelError
from layoutopt.files.load import Loaded
from layoutopt.files.weights import ArrayWeight, SparseWeight, StoredWeight, Weight
from layoutopt.ir.model import Capture, FunctionKey, Graph, Model, Node, Value
from layoutopt.ops.registry import OPS
from layoutopt.serde.sealing import seal

MAX_NODES = 2_000_000
MAX_DEPTH = 24
"""How deep bodies, and separately function calls, may nest."""

OLDEST_OPSET = 7
NEWEST_OPSET = 29
"""The last opset whose operators the rules were written against."""

_STANDARD = ("", "ai.onnx")
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_PLAIN_CONSTANTS = ("value_float", "value_floats", "value_int", "value_ints")


def import_model(loaded: Loaded) -> Model:
    """Builds the IR of a model. Raises ModelError if its graph is malformed or past a limit."""
    return _Importer(loaded).run()


def standard_opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> list[int]:
    """The versions of the standard domain that a model or function imports, as listed."""
    return [entry.version for entry in owner.opset_import if entry.domain in _STANDARD]


def standard_opset(owner: onnx.ModelProto | onnx.FunctionProto) -> int:
    """Returns the highest imported version of the standard domain, or 0 if there is none."""
    return max(standard_opsets(owner), default=0)


@cache
def _is_known(op: str, opset: int) -> bool:
    """Whether the version of `op` in force at `opset` is one that the rules were written for."""
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        return False
    try:
        return bool(onnx.defs.get_schema(op, opset).since_version <= NEWEST_OPSET)
    except onnx.defs.SchemaError:
        return False


@dataclass
class _Scope:
    """The names visible in one graph."""

    parent: _Scope | None = None
    captures: list[Capture] = field(default_factory=list)
    names: dict[str, Value] = field(default_factory=dict)

    def find(self, name: str) -> Value | None:
        value = self.names.get(name)
        if value is None and self.parent and (outer := self.parent.find(name)):
            value = self.names[name] = Value(name)
            self.captures.append(Capture(outer, value))
        return value

    def define(self, name: str) -> Value:
        if name in self.names:
            raise ModelError(f"the tensor {name!r} is defined twice")
        value = self.names[name] = Value(name)
        return value


class _Importer:
    def __init__(self, loaded: Loaded) -> None:
        self.proto, self.folder = loaded.proto, loaded.folder
        self.function_protos = {(f.domain, f.name, f.overload): f for f in self.proto.functions}
        self.calls = nx.DiGraph()
        self.calls.add_nodes_from(self.function_protos)
        self.caller: FunctionKey | None = None
        self.node_count, self.has_bodies = 0, False

    def run(self) -> Model:
        opset = standard_opset(self.proto)
        graph = self._graph(self.proto.graph, _Scope(), opset, 0)
        functions = {}
        for key, proto in self.function_protos.items():
            self.caller = key
            functions[key] = self._function(proto, standard_opset(proto) or opset)
        if not nx.is_directed_acyclic_graph(self.calls):
            raise ModelError(f"the function {nx.find_cycle(self.calls)[0][0][1]!r} calls itself")
        if nx.dag_longest_path_length(self.calls) >= MAX_DEPTH:
            raise ModelError(f"functions nest more than {MAX_DEPTH} deep, which is the limit")
        ordered = {key: functions[key] for key in nx.topological_sort(self.calls)}
        model = Model(self.proto, self.folder, graph, ordered, self.has_bodies)
        seal(model)
        return model

    def _function(self, proto: onnx.FunctionProto, opset: int) -> Graph:
        scope = _Scope()
        graph = Graph(proto, opset, [scope.define(name) for name in proto.input], [], [], [])
        self._fill(graph, list(proto.output), scope, 0)
        return graph

    def _graph(self, proto: onnx.GraphProto, scope: _Scope, opset: int, depth: int) -> Graph:
        if depth > MAX_DEPTH:
            raise ModelError(f"subgraphs nest more than {MAX_DEPTH} deep, which is the limit")
        weights: list[tuple[str, Weight]] = [
            *((t.name, StoredWeight(t, self.folder)) for t in proto.initializer),
            *((t.values.name, SparseWeight(t, self.folder)) for t in proto.sparse_initializer),
        ]
        baked = {name for name, _ in weights} if self.proto.ir_version < 4 else ()
        fed = [info for info in proto.input if info.name not in baked]
        inputs = [scope.define(info.name) for info in fed]
        graph = Graph(proto, opset, inputs, [], fed, list(proto.output), captures=scope.captures)
        overridable = set(inputs)
        for name, weight in weights:
            if isinstance(weight, SparseWeight) and min(weight.shape, default=0) < 0:
                raise ModelError(f"the initializer {name!r} has a negative dimension")
            # Of initializers that share a name, runtimes use the last.
            value = scope.names.get(name) or scope.define(name)
            graph.initializers[value] = weight
            if value not in overridable:
                value.weight = weight
        self._fill(graph, [info.name for info in proto.output], scope, depth)
        return graph

    def _fill(self, graph: Graph, outputs: list[str], scope: _Scope, depth: int) -> None:
        self.node_count += len(graph.proto.node)
        if self.node_count > MAX_NODES:
            raise ModelError(f"the model has more than {MAX_NODES:,} nodes, which is the limit")
        graph.nodes = [self._declare(proto, scope, graph.opset) for proto in graph.proto.node]
        in_order = True
        waiting = set(graph.nodes)
        for node in graph.nodes:
            self._connect(node, scope, depth)
            for value in node.reads() if node.bodies else node.inputs:
                if value and value.producer in waiting:
                    in_order = False
            waiting.remove(node)
        graph.outputs = [_need(scope, name, "a graph output") for name in outputs]
        if not in_order:
            graph.nodes = _running_order(graph)

    def _declare(self, proto: onnx.NodeProto, scope: _Scope, opset: int) -> Node:
        op, domain = proto.op_type, proto.domain
        outputs = [scope.define(name) if name else None for name in proto.output[:]]
        node = Node(sys.intern(op), proto.name, [], outputs, opset, proto)
        if domain in _STANDARD:
            node.opaque = OPS[op].is_standard and not _is_known(op, opset)
        else:
            node.op = f"{domain}.{op}"
        if (family := OPS[node.op]).rule and not node.opaque and (given := node.stored.protos):
            node.opaque = bool(given.keys() - family.attributes.split())
        if self.function_protos:
            if (key := (domain, op, proto.overload)) in self.function_protos:
                node.callee, node.opaque = key, True
                if self.caller:
                    self.calls.add_edge(self.caller, key)
            if self.caller and any(attribute.ref_attr_name for attribute in proto.attribute):
                node.opaque |= not OPS[node.op].ignores_attributes
        for value in outputs:
            if value:
                value.producer = node
        if node.op == "Constant" and not node.opaque and (value := node.output(0)):
            value.weight = self._constant(proto)
        return node

    def _connect(self, node: Node, scope: _Scope, depth: int) -> None:
        assert node.proto is not None
        known = scope.names.get
        node.inputs = [
            (known(name) or _need(scope, name, node)) if name else None
            for name in node.proto.input[:]
        ]
        plain = not node.opaque and node.op not in _CONTROL_FLOW and "." not in node.op
        if not plain and (bodies := graph_attributes(node.proto)):
            self.has_bodies = True
            node.bodies = tuple(
                self._graph(body, _Scope(scope), node.opset, depth + 1) for body in bodies
            )
        if node.op == "Transpose" and not node.opaque:
            _check_transpose(node)

    def _constant(self, proto: onnx.NodeProto) -> Weight | None:
        for attribute in proto.attribute[:]:
            if attribute.type == AttributeProto.TENSOR:
                return StoredWeight(attribute.t, self.folder)
            if attribute.type == AttributeProto.SPARSE_TENSOR:
                return SparseWeight(attribute.sparse_tensor, self.folder)
            if attribute.name in _PLAIN_CONSTANTS:
                dtype = np.int64 if "int" in attribute.name else np.float32
                return ArrayWeight(np.array(onnx.helper.get_attribute_value(attribute), dtype))
        return None


def graph_attributes(proto: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The bodies that a node holds, in order."""
    bodies = []
    for attribute in proto.attribute:
        kind = attribute.type
        if kind == AttributeProto.GRAPH and not attribute.ref_attr_name:
            bodies.append(attribute.g)
        elif kind == AttributeProto.GRAPHS:
            bodies += attribute.graphs
    return bodies


def _need(scope: _Scope, name: str, reader: Node | str) -> Value:
    value = scope.find(name)
    if value is None:
        raise ModelError(f"{reader} reads {name!r}, which nothing defines")
    return value


def _check_transpose(node: Node) -> None:
    if len(node.inputs) != 1 or len(node.outputs) != 1 or None in (*node.inputs, *node.outputs):
        raise ModelError(f"{node} must have one input and one output")
    perm = node.attribute("perm", [])
    integers = isinstance(perm, list) and set(map(type, perm)) <= {int}
    if not integers or sorted(perm) != list(range(len(perm))):
        raise ModelError(f"{node} has an invalid perm: {perm}")


def _running_order(graph: Graph) -> list[Node]:
    """Sorts the nodes so that producers come first, and otherwise keeps their order."""
    layers = graph.layers()
    position = {node: index for index, node in enumerate(graph.nodes)}
    try:
        return list(nx.lexicographical_topological_sort(layers, key=position.__getitem__))
    except nx.NetworkXUnfeasible:
        raise ModelError(f"the graph has a cycle through {nx.find_cycle(layers)[0][0]}") from None

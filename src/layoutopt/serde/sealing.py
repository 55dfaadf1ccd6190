"""Marks the nodes and graphs that must stay as they are, because of how others use them."""

import onnx
from onnx import AttributeProto

from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ops.registry import OPS, UNKNOWN

_GRAPH_TYPES = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


def seal(model: Model) -> None:
    """Sets `sealed` and `opaque` where they follow from the model as a whole."""
    for function in model.functions.values():
        # A new node would have to be valid at both opsets. A graph that is passed as an attribute
        # may read any tensor of the function by name.
        if function.opset != model.graph.opset or _takes_a_graph(function):
            _seal_scope(function)
    omitted: set[Value | None] = {None}
    for graph in model.scopes():  # callers come before the functions that they call
        omitted.update(inner for outer, inner in graph.captures if outer in omitted)
        for node in graph.nodes:
            if node.callee:
                formals = enumerate(model.functions[node.callee].inputs)
                omitted.update(formal for i, formal in formals if node.input(i) in omitted)
            elif len(omitted) > 1 and not omitted.isdisjoint(filter(None, node.inputs)):
                node.opaque = True  # what it does depends on the caller
            if node.bodies and (node.opaque or OPS[node.op] is UNKNOWN):
                _seal_node(node)  # a kernel may find the tensors of its bodies by name
    if model.proto.configuration:
        for node in model.nodes():  # a sharding spec names tensors and axes
            if node.proto and node.proto.device_configurations:
                _seal_node(node)


def _takes_a_graph(function: Graph) -> bool:
    nodes = (node for graph in function.scopes() for node in graph.nodes)
    attributes = (each for node in nodes for each in node.stored.protos.values())
    return any(each.ref_attr_name and each.type in _GRAPH_TYPES for each in attributes)


def _seal_scope(graph: Graph) -> None:
    graph.sealed = True
    for node in graph.nodes:
        _seal_node(node)


def _seal_node(node: Node) -> None:
    node.sealed = True
    for body in node.bodies:
        _seal_scope(body)


def annotated_names(model: Model) -> set[str]:
    """The tensors that quantization annotations refer to."""
    protos = (graph.proto for graph in model.scopes() if isinstance(graph.proto, onnx.GraphProto))
    return {
        name
        for proto in protos
        for each in proto.quantization_annotation
        for name in (each.tensor_name, *(p.value for p in each.quant_parameter_tensor_names))
    }

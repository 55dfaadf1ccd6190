"""Gives each reader of a DequantizeLinear its own copy for planning, and merges them after.

Nothing may come between a DequantizeLinear and its reader, so readers that want different layouts
can have them only from copies. The same goes for a Cast or ConstantOfShape that makes a weight,
where a copy is cheaper than a Transpose.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from layoutopt.ir.copying import copy_of
from layoutopt.ir.model import Capture, Graph, Model, Node, Value
from layoutopt.ir.names import Namer
from layoutopt.ops.registry import OPS, is_constant


def unshare(model: Model, keep: Collection[str]) -> tuple[Model, set[int]]:
    """A model with such nodes copied, and the ids of the protos that the copies share."""
    copied: set[int] = set()
    model = copy_of(model) if any(map(_is_wrapper, model.nodes())) else model
    for graph in model.scopes():
        wrappers = {
            value: node
            for node in graph.nodes
            if _is_wrapper(node) and (value := node.output(0)) and value.name not in keep
        }
        if wrappers and not graph.sealed:
            _unshare(graph, wrappers, copied)
    return model, copied


def _is_wrapper(node: Node) -> bool:
    if node.proto is None or node.opaque or node.sealed or len(node.outputs) != 1:
        return False
    makes_weight = node.op in ("Cast", "ConstantOfShape") and is_constant(node.input(0))
    output = node.outputs[0]
    return (OPS[node.op].dequantizes or makes_weight) and bool(output and output.data is None)


def _unshare(graph: Graph, wrappers: dict[Value, Node], copied: set[int]) -> None:
    readers = Counter(graph.outputs)
    readers.update(capture.outer for node in graph.nodes for capture in node.captures)
    copies: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        for value in dict.fromkeys(value for value in node.inputs if value in wrappers and value):
            readers[value] += 1
            if readers[value] > 1 and not node.sealed:
                original, twin = wrappers[value], replace(value)
                twin.producer = replace(original, inputs=[*original.inputs], outputs=[twin])
                copies.setdefault(original, []).append(twin.producer)
                copied.add(id(original.proto))
                node.inputs = [twin if each is value else each for each in node.inputs]
    graph.nodes = [each for node in graph.nodes for each in (node, *copies.get(node, ()))]


def reshare(model: Model, copied: set[int], namer: Namer, keep: Collection[str]) -> None:
    """Merges, in place, the copies that have come out alike."""
    for graph in model.scopes() if copied else ():
        first: dict[object, Node] = {}
        merged: dict[Value | None, Value | None] = {}
        seen: set[int] = set()
        nodes = []
        for node in graph.nodes:
            node.inputs = [merged.get(value, value) for value in node.inputs]
            for body in node.bodies:
                body.captures = [Capture(merged.get(o) or o, inner) for o, inner in body.captures]
            if id(node.proto) in copied:
                key = id(node.proto), *node.inputs, repr(node.edits or {})
                twin = first.setdefault(key, node)
                result = node.outputs[0]
                is_named = not result or result in graph.outputs or result.name in keep
                if twin is not node and not is_named:
                    merged[result] = twin.outputs[0]
                    continue
                if id(node.proto) in seen and node.name:
                    node.name = namer.fresh(node.name)
                seen.add(id(node.proto))
            nodes.append(node)
        graph.nodes = nodes

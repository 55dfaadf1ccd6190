"""Moves the bias of a product that became a Conv into that Conv, where runtimes fuse it."""

from collections.abc import Collection

from layoutopt.ir.model import Graph, Node, Value, readers_of
from layoutopt.ir.names import moved
from layoutopt.rewrite.builder import Builder


def fold_biases(graph: Graph, builder: Builder, named: Collection[Value]) -> None:
    """`graph` holds the nodes of `builder`, and is edited in place. Values in `named` must stay."""
    convs = [n for n in graph.nodes if n.op == "Conv" and n.proto is None and len(n.inputs) == 2]
    if not convs:
        return
    readers, nodes = readers_of(graph.nodes), list(graph.nodes)
    folded: dict[Node, list[Node]] = {}
    for conv in convs:
        product = conv.outputs[0]
        if not product or not product.shape or product in named or len(readers[product]) != 1:
            continue
        (add,) = readers[product]
        bias = next((value for value in add.reads() if value is not product), product)
        if add.op != "Add" or add.sealed or not (bias.weight and bias.weight.readable):
            continue
        shape = (1,) * (len(product.shape) - len(bias.weight.shape)) + bias.weight.shape
        if shape == (1, product.shape[1], *[1] * (len(product.shape) - 2)):
            start = len(builder.nodes)
            vector = builder.constant(bias.weight.read().ravel(), moved(bias.name, None))
            fused = conv.rewired([*conv.inputs, vector], add.outputs)
            folded[conv], folded[add] = [], [*builder.nodes[start:], fused]
    graph.nodes = [each for node in nodes for each in folded.get(node, [node])]

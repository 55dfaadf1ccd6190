"""Copies a model, so that no two models share a node or a value, and frees such copies."""

from dataclasses import replace
from typing import Any

from layoutopt.ir.model import Capture, Graph, Model, Node, Value


def copy_of(model: Model) -> Model:
    """An equal model whose values point at their producers. Weights and protos are not copied."""
    copies: dict[Value | None, Any] = {None: None}

    def value(old: Value, producer: Node | None = None) -> Value:
        new = Value(old.name, old.weight, old.dtype, old.shape, old.data, producer, old.described)
        copies[old], new.outer = new, old.outer
        return new

    def scope(old: Graph) -> Graph:
        captures = [Capture(copies[outer], value(inner)) for outer, inner in old.captures]
        for each in dict.fromkeys((*old.inputs, *old.initializers)):
            value(each)
        nodes = []
        for node in old.nodes:
            new = node.rewired([copies[each] for each in node.inputs], [])
            new.bodies = tuple(map(scope, node.bodies)) if node.bodies else ()
            new.outputs = [each and value(each, new) for each in node.outputs]
            nodes.append(new)
        return replace(
            old,
            inputs=[copies[each] for each in old.inputs],
            outputs=[copies[each] for each in old.outputs],
            input_types=[*old.input_types],
            output_types=[*old.output_types],
            nodes=nodes,
            initializers={copies[each]: weight for each, weight in old.initializers.items()},
            captures=captures,
        )

    return replace(
        model,
        graph=scope(model.graph),
        functions={key: scope(function) for key, function in model.functions.items()},
        metadata=dict(model.metadata),
    )


def release(model: Model) -> None:
    """Breaks the cycles of a model that is done with, so that its memory is free at once."""
    for node in model.nodes():
        for output in node.outputs:
            if output:
                output.producer = None

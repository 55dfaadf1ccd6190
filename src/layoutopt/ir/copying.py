"""Copies a model, so that no two models share a node or a value; compares and frees copies."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, starmap, zip_longest
from operator import eq
from typing import Any

from layoutopt.ir.model import Capture, Graph, Model, Node, Value


def copy_of(model: Model) -> Model:
    """An equal model whose values point at their producers. Weights and protos are not copied."""
    copies: dict[Value | None, Any] = {None: None}

    def value(old: Value, producer: Node | None = None) -> Value:
        new = Value(old.name, old.weight, old.dtype, old.shape, old.data, producer, old.described)
        copies[old] = new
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
        symbols=dict(model.symbols),
    )


def have_one_form(first: Model, second: Model) -> bool:
    """Whether two versions of one model have the same nodes, joined alike, under any names."""
    return all(starmap(eq, zip_longest(_form(first), _form(second))))


def _form(model: Model) -> Iterator[object]:
    """Each node and the outputs of each scope, with values numbered as they are first met."""
    numbers: dict[Value, int] = {}

    def described(value: Value | None) -> object:
        if value is None:
            return None
        if value in numbers:
            return numbers[value]
        numbers[value] = len(numbers)
        if (data := value.data) is None:
            return value.dtype, value.shape, value.weight
        return value.dtype, value.shape, data.tolist() if data.dtype.hasobject else data.tobytes()

    for graph in model.scopes():
        yield [described(value) for value in (*graph.inputs, *chain(*graph.captures))]
        for node in graph.nodes:
            operands = [*map(described, node.inputs)], [*map(described, node.outputs)]
            yield node.op, node.stored.protos, node.edits or None, node.sealed, *operands
        yield [*map(described, graph.outputs)]


def release(model: Model) -> None:
    """Breaks the cycles of a model that is done with, so that its memory is free at once."""
    for node in model.nodes():
        for output in node.outputs:
            if output:
                output.producer = None

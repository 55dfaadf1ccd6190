"""Finds every scope and every tensor of a model, however deep, without recursion."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import AttributeProto

Scope = onnx.GraphProto | onnx.FunctionProto

_NESTING = frozenset(
    number
    for name, number in AttributeProto.AttributeType.items()
    if "TENSOR" in name or "GRAPH" in name
)


def contents(model: onnx.ModelProto) -> Iterator[Scope | onnx.TensorProto]:
    """Yields each graph and function with its tensors. The main initializers come last of all."""
    main = model.graph
    pending: list[Scope] = [*model.functions, main]
    for info in model.training_info:
        pending += [info.initialization, info.algorithm]
    while pending:
        scope = pending.pop()
        yield scope
        holders = [a for node in scope.node for a in node.attribute[:] if a.type in _NESTING]
        if isinstance(scope, onnx.GraphProto):
            yield from () if scope is main else scope.initializer
            sparse = list(scope.sparse_initializer)
        else:
            holders += scope.attribute_proto
            sparse = []
        for attribute in holders:
            yield from (*_present(attribute, "t"), *attribute.tensors)
            pending += (*_present(attribute, "g"), *attribute.graphs)
            sparse += (*_present(attribute, "sparse_tensor"), *attribute.sparse_tensors)
        for item in sparse:
            yield from _present(item, "values", "indices")
    yield from main.initializer


def _present(message: Any, *fields: str) -> list[Any]:
    return [getattr(message, field) for field in fields if message.HasField(field)]


def nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for item in contents(model) if isinstance(item, Scope) for node in item.node)


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (item for item in contents(model) if isinstance(item, onnx.TensorProto))

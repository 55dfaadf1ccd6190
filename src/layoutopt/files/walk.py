"""Finds every scope and every tensor of a model, however deep, without recursion."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message
from onnx import AttributeProto

Scope = onnx.GraphProto | onnx.FunctionProto

_NESTING = frozenset(
    number
    for name, number in AttributeProto.AttributeType.items()
    if "TENSOR" in name or "GRAPH" in name
)


def contents(model: onnx.ModelProto) -> Iterator[Scope | onnx.TensorProto]:
    """Each graph and function, followed by its tensors: initializers, attributes, sparse parts."""
    pending: list[Scope] = [*model.functions, model.graph]
    for info in model.training_info:
        pending += [info.initialization, info.algorithm]
    while pending:
        scope = pending.pop()
        yield scope
        holders = [a for node in scope.node for a in node.attribute[:] if a.type in _NESTING]
        if isinstance(scope, onnx.GraphProto):
            yield from scope.initializer
            sparse = list(scope.sparse_initializer)
        else:
            holders += scope.attribute_proto
            sparse = []
        for attribute in holders:
            for field, content in attribute.ListFields():
                if field.message_type is None:
                    continue
                for item in [content] if isinstance(content, Message) else content:
                    if isinstance(item, onnx.TensorProto):
                        yield item
                    elif isinstance(item, onnx.GraphProto):
                        pending.append(item)
                    elif isinstance(item, onnx.SparseTensorProto):
                        sparse.append(item)
        for item in sparse:
            yield from (
                getattr(item, part) for part in ("values", "indices") if item.HasField(part)
            )


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (item for item in contents(model) if isinstance(item, onnx.TensorProto))

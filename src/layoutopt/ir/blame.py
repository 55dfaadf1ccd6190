"""Turns an unexpected exception at a node into an error that says whose fault it is."""

import onnx

from layoutopt.errors import InternalError, LayoutoptError, ModelError
from layoutopt.ir.model import Node


def blame(node: Node, error: Exception) -> Exception:
    """A ModelError if onnx's checker finds `node` malformed, and otherwise an InternalError."""
    if isinstance(error, LayoutoptError | MemoryError):
        return error
    if complaint := _complaint(node):
        return ModelError(f"{node} is malformed: {complaint}")
    return InternalError(repr(node), f"{type(error).__name__}: {error}")


def _complaint(node: Node) -> str | None:
    if node.proto is None or node.bodies or not onnx.defs.has(node.op):
        return None
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": node.opset}
    try:
        onnx.checker.check_node(node.proto, context)
    except (onnx.checker.ValidationError, ValueError) as complaint:
        return str(complaint).splitlines()[0]
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    for value, formal in zip(node.inputs, onnx.defs.get_schema(node.op, node.opset).inputs):
        if value and value.dtype and f"tensor({names.get(value.dtype)})" not in formal.types:
            return f"its input {formal.name} cannot be of type {names.get(value.dtype)}"
    return None

"""Turns an unexpected exception at a node into an error that says whose fault it is."""

from __future__ import annotations

import onnx

from layoutopt.errors import InternalError, LayoutoptError, ModelError
from layoutopt.graph.ir import Node


def blame(node: Node, error: Exception) -> Exception:
    """A ModelError if onnx's checker finds `node` malformed, and otherwise an InternalError."""
    if isinstance(error, LayoutoptError | MemoryError):
        return error
    if node.proto is not None and not node.bodies:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": node.opset}
        try:
            if "." not in node.op:
                onnx.checker.check_node(node.proto, context)
        except (onnx.checker.ValidationError, ValueError) as complaint:
            return ModelError(f"{node} is malformed: {str(complaint).splitlines()[0]}")
    return InternalError(repr(node), f"{type(error).__name__}: {error}")

"""Which nodes runtimes run as one kernel, so that no new node should come between them."""

from collections.abc import Mapping

from onnx import TensorProto

from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import transpose_perm
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.target.model import Target

_ARITHMETIC = ("Add", "Div", "Mul")


def is_fused_pair(writer: Node, reader: Node, is_direct: bool) -> bool:
    """Whether they are a layer and its bias or scale, or two steps of a formula such as Gelu's.

    `is_direct` says that not even an activation lies between them.
    """
    has_constant = is_direct and any(map(is_constant, reader.inputs))
    return reader.op in _ARITHMETIC and (writer.op in _ARITHMETIC or has_constant)


def is_signed_pair(codes: Value, reader: Node) -> bool:
    """Whether `codes` are int8, and go from a QuantizeLinear to a DequantizeLinear.

    onnxruntime has kernels for signed codes only where it finds those two side by side.
    """
    if codes.dtype != TensorProto.INT8 or not codes.producer or is_constant(codes):
        return False
    return OPS[codes.producer.op].quantizes and OPS[reader.op].dequantizes


def is_in_dynamic_kernel(writer: Node) -> bool:
    """Whether it is one of DynamicQuantizeLinear, an integer product and Cast, which fuse."""
    if writer.op == "Cast" and (read := writer.input(0)) and read.producer:
        writer = read.producer
    return OPS[writer.op].dynamic_kernel


def is_absorbed(
    transpose: Node, readers: Mapping[Value, list[Node]], target: Target, past_reshape: bool = True
) -> bool:
    """Whether it swaps the last two axes for MatMuls alone, which can read either order.

    A scaling may lie in between, and so may the Reshape by which PyTorch parts the batch.
    """
    past_scaling = "matmul-operand" in target.absorbs

    def only_products(value: Value) -> bool:
        nodes = [node for node in readers[value] if node.op != "Shape"]
        for node in (node for node in nodes if node.op != "MatMul"):
            result, others = node.output(0), [each for each in node.reads() if each is not value]
            if not result or not result.shape or not value.shape or not others:
                return False
            scales = node.op in ("Div", "Mul") and all(numel(x.shape or ()) == 1 for x in others)
            regroups = node.op == "Reshape" and result.shape[-2:] == value.shape[-2:]
            is_first = value.producer is not None and value.producer.op != node.op
            passes = (scales and past_scaling) or (regroups and past_reshape)
            if not (is_first and passes and only_products(result)):
                return False
        return bool(nodes)

    perm, result = transpose_perm(transpose), transpose.output(0)
    swaps = perm == (*range(len(perm) - 2), len(perm) - 1, len(perm) - 2)
    absorbs = past_scaling or "bare-matmul-operand" in target.absorbs
    return absorbs and swaps and result is not None and only_products(result)

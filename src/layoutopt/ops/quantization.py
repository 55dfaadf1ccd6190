"""Conversions between real numbers and their integer codes."""

from onnx import TensorProto as Types

from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axis_of, input_shape
from layoutopt.ops.elementwise import UNARY, unary
from layoutopt.ops.registry import ANY_LAYOUT, Family, define, fixed_types, type_of
from layoutopt.rules.axiswise import Form, axiswise, on_axis, vector, whole
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Rule
from layoutopt.rules.shapes import same


def _rule(node: Node, context: Context) -> Rule:
    """``a b c, s, s -> a b c``, where ``s`` is nothing, one label, or all of them (blocked)."""
    data, scale = whole(node.input(0)), input_shape(node, 1)
    blocked = node.attribute("block_size", 0)
    if not blocked and numel(scale) == 1:
        return unary(node, context)
    axis = axis_of(node, 1, len(data.labels))
    if node.opset < 13 and "." not in node.op:
        raise Unknown("before opset 13, nothing can say along which axis its scales lie")
    inputs = {0: data}
    for index in filter(node.input, (1, 2)):
        given = node.input(index)
        inputs[index] = whole(given, data.labels) if blocked else vector(given, axis)
    form, kinds = Form(on_axis(node, axis)), {axis: Kind.WHOLE if blocked else Kind.ONE_AXIS}
    return axiswise(node, context, form, inputs=inputs, kinds=kinds, same_rank=bool(blocked))


def _code_type(node: Node) -> list[int]:
    return [type_of(node, 2) if node.input(2) else node.attribute("output_dtype") or Types.UINT8]


def _real_type(node: Node) -> list[int]:
    return [node.attribute("output_dtype") or type_of(node, 1)]


_LINEAR = Family(
    f"{ANY_LAYOUT}: per tensor, per axis or blocked",
    _rule,
    shape=same,
    data=(0,),
    wraps=True,
    attributes="axis block_size output_dtype precision saturate",
)
define("QuantizeLinear ms.QuantizeLinear", _LINEAR, types=_code_type, quantizes=True)
define("DequantizeLinear ms.DequantizeLinear", _LINEAR, types=_real_type, dequantizes=True)
define(
    "DynamicQuantizeLinear",
    UNARY,
    dynamic_kernel=True,
    shape=lambda node, facts: [input_shape(node), (), ()],
    types=fixed_types(Types.UINT8, Types.FLOAT, Types.UINT8),
)

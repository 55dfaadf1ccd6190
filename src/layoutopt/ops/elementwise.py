"""Ops that work element by element."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import Shape, minimum
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape, shape_of
from layoutopt.ops.registry import ANY_LAYOUT, OPS, Family, define, fixed_types, like, type_of
from layoutopt.rules import arithmetic
from layoutopt.rules.arithmetic import pointwise
from layoutopt.rules.axiswise import (
    Form,
    aligned,
    axiswise,
    lie_last,
    own_layout,
    pointwise_rule,
    trait_if,
    vector,
    whole,
)
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Rule
from layoutopt.rules.shapes import broadcast_shapes, same


def unary(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``"""
    return pointwise_rule(((0, own_layout(node.input(0))),), own_layout(node.output(0)))


def _with_layout(node: Node, indexes: Iterable[int], rank: int) -> list[int]:
    """The inputs that have a layout. A lone number fits any."""
    lone = [(), (1,)] if rank > 1 else [()]
    return [index for index in indexes if input_shape(node, index) not in lone]


def _operands(node: Node) -> Sequence[int]:
    """The inputs that broadcast. An integer op's others are scalar scales and zero points."""
    return OPS[node.op].data or range(max(len(node.inputs), 1))


def _broadcasting(node: Node, context: Context) -> Rule:
    """``n h w c, c -> n h w c``"""
    result = own_layout(node.output(0))
    indexes = _with_layout(node, _operands(node), len(result.shape))
    return pointwise_rule(tuple([(i, own_layout(node.inputs[i])) for i in indexes]), result)


def _prelu(node: Node, context: Context) -> Rule:
    """``n c h w, c 1 1 -> n c h w``"""
    rank = len(shape_of(node.output(0)))
    inputs = {i: aligned(node.input(i), rank) for i in _with_layout(node, (0, 1), rank)}
    sloped = [label for label, size in zip(*inputs[1][:2]) if size != 1] if 1 in inputs else []
    moved = trait_if("prelu-channels-last", lambda a: bool(sloped) and a.positions(sloped) != [1])
    return axiswise(node, context, Form(traits=moved), inputs=inputs)


def _broadcast_shape(node: Node, facts: Facts) -> Shape:
    return broadcast_shapes([input_shape(node, index) for index in _operands(node)])


def _biased_activation(node: Node, context: Context) -> Rule:
    """``a b c, c -> a b c``, with ``c`` last."""
    if node.input(1) is None:
        return unary(node, context)
    last = len(input_shape(node)) - 1
    form = Form(fits=lie_last(last))
    inputs = {0: whole(node.input(0)), 1: vector(node.input(1), last)}
    return axiswise(node, context, form, inputs=inputs, kinds={last: Kind.ONE_AXIS})


def _dropout(node: Node, context: Context) -> Rule:
    """``a b c -> a b c, a b c``, when it drops nothing."""
    training = node.input(2)
    if training and (training.data is None or training.data.dtype == object or training.data.any()):
        raise Unknown("in training mode, it draws its mask in storage order")
    return axiswise(node, context, Form())


def is_elementwise(op: str) -> bool:
    return OPS[op].rule in (unary, _broadcasting) or OPS[op].quantizes or OPS[op].dequantizes


UNARY = Family(ANY_LAYOUT, unary, shape=same)
_ACTIVATION = replace(UNARY, activation=True, ignores_attributes=True)
define(
    """Acos Acosh Asin Asinh Atan Atanh BitwiseNot Celu Cos Cosh Elu Erf Exp Expm1 Gelu HardSigmoid
    HardSwish LeakyRelu Log Log1p Mish Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
    ms.Gelu ms.QuickGelu ms.QLinearLeakyRelu ms.QLinearSigmoid""",
    _ACTIVATION,
    attributes="alpha approximate beta bias gamma lambd",
)
define("Abs", _ACTIVATION, evaluate=pointwise(np.abs))
define("Ceil", _ACTIVATION, evaluate=pointwise(np.ceil))
define("Floor", _ACTIVATION, evaluate=pointwise(np.floor))
define("Neg", _ACTIVATION, evaluate=pointwise(np.negative, operator.neg))
define("Not", _ACTIVATION, evaluate=pointwise(np.logical_not))
define("Clip", _ACTIVATION, attributes="max min", data=(0,))

_CAST = replace(
    UNARY, attributes="round_mode saturate to", types=lambda node: [node.attribute("to", 0)]
)
define("Cast", _CAST, evaluate=arithmetic.cast, ignores_attributes=True, copies=True, wraps=True)
define("BitCast", _CAST)
define("CastLike", _CAST, tables=[1], reads_type=[1], types=like(1), data=(0,))
_TEST = replace(
    UNARY, attributes="detect_negative detect_positive pattern", types=fixed_types(Types.BOOL)
)
define("IsNaN RegexFullMatch", _TEST)
define("IsInf", _TEST, ignores_attributes=True)

BROADCASTING = Family(
    f"{ANY_LAYOUT}, with its broadcast operands realigned", _broadcasting, shape=_broadcast_shape
)
define("BitwiseAnd BitwiseOr BitwiseXor Mean Pow StringConcat Sum Xor", BROADCASTING)
define("GeGLU SwiGLU", BROADCASTING, attributes="alpha approximate")
define("Add", BROADCASTING, evaluate=pointwise(np.add, operator.add))
define("Sub", BROADCASTING, evaluate=pointwise(np.subtract, operator.sub))
define("Mul", BROADCASTING, evaluate=pointwise(np.multiply, operator.mul))
define("Div", BROADCASTING, evaluate=pointwise(arithmetic.divide_arrays, arithmetic.divide_dims))
define("Mod", BROADCASTING, attributes="fmod", evaluate=arithmetic.modulo)
define("Max", BROADCASTING, evaluate=pointwise(np.maximum, lambda a, b: a + b - minimum(a, b)))
define("Min", BROADCASTING, evaluate=pointwise(np.minimum, minimum))
define("And", BROADCASTING, evaluate=pointwise(np.logical_and))
define("Or", BROADCASTING, evaluate=pointwise(np.logical_or))
define("BitShift", BROADCASTING, attributes="direction", ignores_attributes=True)
define("PRelu", BROADCASTING, rule=_prelu, weights={1: "slope"})
define("Where", BROADCASTING, types=like(1), evaluate=lambda n, s, *a: np.where(*a), copies=True)
define("ms.QLinearAdd ms.QLinearMul", BROADCASTING, data=(0, 3))
define("ms.QLinearWhere", BROADCASTING, types=like(1), data=(0, 1, 4))

_COMPARISON = replace(BROADCASTING, types=fixed_types(Types.BOOL), data=())
define("Equal", _COMPARISON, evaluate=pointwise(np.equal, arithmetic.equal_dims))
define("Greater", _COMPARISON, evaluate=pointwise(np.greater))
define("GreaterOrEqual", _COMPARISON, evaluate=pointwise(np.greater_equal))
define("Less", _COMPARISON, evaluate=pointwise(np.less))
define("LessOrEqual", _COMPARISON, evaluate=pointwise(np.less_equal))

_BIAS_LAST = "needs the axis of its bias last"
define(
    "ms.BiasGelu ms.FastGelu",
    Family(_BIAS_LAST, _biased_activation, lambda _: _BIAS_LAST, shape=same),
)
define(
    "Dropout",
    Family(f"{ANY_LAYOUT}, except in training mode", _dropout, attributes="ratio seed", data=(0,)),
    shape=lambda node, facts: [input_shape(node)] * 2,
    types=lambda node: [type_of(node), Types.BOOL if node.opset >= 10 else type_of(node)],
)


define("ms.BiasAdd", Family(_BIAS_LAST, shape=same))
define(
    "ms.BiasSplitGelu",
    Family(_BIAS_LAST),
    shape=lambda node, facts: (
        *input_shape(node)[:-1],
        facts.quotient(shape_of(node.input(0), 1)[-1], 2),
    ),
)

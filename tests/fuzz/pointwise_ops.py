"""Generators for the ops that work element by element, and for quantization."""

from dataclasses import replace

from onnx import TensorProto as Types

from .builder import DTYPES, FLOATS, require, schema_of
from .generators import generates
from .operands import (
    argument,
    cast,
    clipped,
    dequantized,
    operand,
    partner,
    quantization,
    transpose,
    typed_for,
)

MICROSOFT = "com.microsoft."


def shared(b, x):
    """`x`, perhaps with a second reader. Only then does an activation of it need a rule."""
    if b.chance(0.7):
        b.loose.append(x)
    return x


@generates("""Abs Asinh Atan BitwiseNot Ceil Celu Elu Erf Floor Gelu HardSigmoid HardSwish
    LeakyRelu Mish Neg Not Relu Round Selu Shrink Sigmoid Sign Softplus Softsign Swish Tanh
    ThresholdedRelu""")
def unary(b, x, op):
    x = shared(b, typed_for(b, x, op))
    alpha = 0.75 if "alpha" in schema_of(op, b.opset).attributes and b.chance(0.5) else None
    return b.op(op, x, alpha=alpha)


@generates("Acos Asin Atanh Cos Cosh Exp Expm1 Log1p Sin Sinh Tan")
def unary_near_zero(b, x, op):
    return b.op(op, shared(b, clipped(b, typed_for(b, x, op, FLOATS), -0.75, 0.75)))


@generates("Acosh Log Reciprocal Sqrt")
def unary_above_one(b, x, op):
    return b.op(op, shared(b, positive(b, typed_for(b, x, op, FLOATS))))


@generates("IsInf IsNaN")
def is_not_finite(b, x, op):
    require(not x.noisy)
    x = clipped(b, cast(b, x, Types.FLOAT), 0, 1)
    quotient = b.op("Div", x if op == "IsNaN" else b.constant(1, x.dtype), x)
    b.tensors.remove(quotient)  # nothing else may read it
    return b.op(op, replace(quotient, noisy=False))


def positive(b, x):
    return clipped(b, b.op("Add", x, b.constant(4, x.dtype), like=x), 2, 9)


@generates("Gelu QuickGelu FastGelu BiasGelu", MICROSOFT)
def contrib_activation(b, x, op):
    x = shared(b, cast(b, x, Types.FLOAT))
    require(x.rank)
    biased = op.endswith("BiasGelu") or (op.endswith("FastGelu") and b.chance(0.6))
    return b.op(op, x, operand(b, x.dtype, x.shape[-1:], constant=0.9) if biased else None, like=x)


@generates("Clip")
def clip(b, x, op):
    x = typed_for(b, x, op)
    if b.opset < 11:
        return clipped(b, x, 0, 1)
    low = argument(b, 0, x.dtype) if b.chance(0.7) else None
    return b.op(op, x, low, argument(b, 2, x.dtype))


@generates("Cast")
def conversion(b, x, op):
    if b.opset >= 19 and x.dtype == Types.FLOAT and not x.noisy and x.rank > 1 and b.chance(0.3):
        narrow = b.op(op, x, to=b.pick(Types.BFLOAT16, Types.FLOAT8E4M3FN))
        if narrow.dtype == Types.BFLOAT16:
            narrow = transpose(b, narrow, b.rng.sample(range(x.rank), x.rank))
        return b.op(op, narrow, to=x.dtype)
    return cast(b, x, b.pick(*(dtype for dtype in DTYPES[:-1] if dtype != x.dtype)))


@generates("CastLike")
def cast_like(b, x, op):
    require(x.dtype != Types.STRING)
    if x.dtype in FLOATS and b.chance(0.5):
        return b.op("Mul", typed_for(b, x, "Mul"), b.op(op, b.constant(0.5, Types.FLOAT), x))
    return b.op(op, x, partner(b, x, b.pick(*FLOATS)))


@generates("BitCast")
def bit_cast(b, x, op):
    return b.op(op, cast(b, x, Types.INT8), to=Types.UINT8)


@generates("RegexFullMatch")
def regex(b, x, op):
    return b.op(op, cast(b, x, Types.STRING), pattern=".*[0-3]")


@generates("Dropout")
def dropout(b, x, op):
    x, extras = typed_for(b, x, op), []
    if b.opset >= 12 and b.chance(0.5):
        extras = [b.constant(0.5, Types.FLOAT), argument(b, False, Types.BOOL)]
    y, *mask = b.node(op, [x, *extras], {}, b.pick(1, 2) if b.opset >= 12 else 1)
    b.loose += mask
    return y


@generates("""Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual
    Mul Or StringConcat Sub Xor""")
def binary(b, x, op):
    x = typed_for(b, x, op)
    shape = [b.pick(1, 1, 3) if dim == 1 else dim for dim in x.shape]
    other = partner(b, x, shape=shape)
    if b.chance(0.08):  # the result has a higher rank
        other = operand(b, x.dtype, [b.pick(1, 2), *shape], [-1, *x.home])
    return b.op(op, *b.rng.sample([x, other], 2))


@generates("Max Mean Min Sum")
def variadic(b, x, op):
    x = typed_for(b, x, op)
    others = [
        partner(b, x) if b.opset >= 8 else operand(b, x.dtype, x.shape, x.home)
        for _ in range(b.pick(0, 1, 1, 2))
    ]
    return b.op(op, x, *others)


@generates("Div Mod")
def quotient(b, x, op):
    x = typed_for(b, x, op, (*FLOATS, Types.INT32, Types.INT64))
    fmod = 1 if op == "Mod" and x.dtype in FLOATS else None
    return b.op(op, x, positive(b, partner(b, x)), fmod=fmod)


@generates("Pow")
def power(b, x, op):
    x = typed_for(b, x, op, FLOATS)
    return b.op(op, positive(b, x), clipped(b, partner(b, x), -1, 1))


@generates("BitShift")
def bit_shift(b, x, op):
    x = cast(b, x, Types.UINT8)
    return b.op(op, x, clipped(b, partner(b, x), 0, 3), direction=b.pick("LEFT", "RIGHT"))


@generates("PRelu")
def prelu(b, x, op):
    x = typed_for(b, x, op, FLOATS)
    return b.op(op, x, partner(b, x))


@generates("GeGLU SwiGLU")
def gated(b, x, op):
    x = typed_for(b, x, op)
    return b.op(op, x, operand(b, x.dtype, x.shape, x.home))


@generates("Where")
def where(b, x, op):
    require(x.dtype in (Types.FLOAT, Types.INT32, Types.INT64, Types.UINT8, Types.STRING))
    return b.op(op, partner(b, x, Types.BOOL), *b.rng.sample([x, partner(b, x)], 2))


def quantized(b, x, domain=""):
    """`x` in 8 bits, and the parameters that it was quantized with."""
    x, dtype = cast(b, x, Types.FLOAT), b.pick(Types.INT8, Types.UINT8)
    scale, zero, attributes = parameters = quantization(b, x, dtype)
    require(not domain or list(attributes) == ["axis"] * scale.rank)
    like = replace(x, dtype=dtype)
    return b.op(domain + "QuantizeLinear", x, scale, zero, like=like, **attributes), parameters


@generates("QuantizeLinear DequantizeLinear")
@generates("QuantizeLinear DequantizeLinear", MICROSOFT)
def quantize(b, x, op):
    domain = MICROSOFT if "." in op else ""
    y, parameters = quantized(b, x, domain)
    if op.endswith("QuantizeLinear") and b.chance(0.5):
        return y
    return dequantized(b, y, parameters, domain)


@generates("DynamicQuantizeLinear")
def dynamic_quantize(b, x, op):
    y, scale, zero = b.node(op, [cast(b, x, Types.FLOAT)], {}, 3)
    return b.op("DequantizeLinear", y, replace(scale, noisy=False), zero)

"""Families of ops that treat their axes alike. Shape inference and the rules both read these."""

from __future__ import annotations


def _ops(names: str, domain: str = "") -> frozenset[str]:
    return frozenset(domain + name for name in names.split())


_MICROSOFT = "com.microsoft."

ACTIVATIONS = _ops("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Expm1
    Floor Gelu HardSigmoid HardSwish LeakyRelu Log Log1p Mish Neg Not Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu
""") | _ops("Gelu QuickGelu QLinearLeakyRelu QLinearSigmoid", _MICROSOFT)
"""Pointwise in the first input, whose type they keep. Any other input is a scalar."""

CONVERSIONS = _ops("BitCast Cast CastLike Identity IsInf IsNaN RegexFullMatch")
"""Pointwise in the first input, but not activations."""

COMPARISONS = _ops("Equal Greater GreaterOrEqual Less LessOrEqual")

BROADCASTING = COMPARISONS | _ops("""
    Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div GeGLU Max Mean Min Mod Mul Or PRelu Pow
    StringConcat Sub Sum SwiGLU Where Xor
""")
"""Pointwise in all their inputs."""

QUANTIZED_BROADCASTING = {
    _MICROSOFT + "QLinearAdd": (0, 3),
    _MICROSOFT + "QLinearMul": (0, 3),
    _MICROSOFT + "QLinearWhere": (0, 1, 4),
}
"""Pointwise in the listed inputs. The rest are scalar scales and zero points."""

BIASED_ACTIVATIONS = _ops("BiasGelu FastGelu", _MICROSOFT)

QUANTIZE = frozenset({"QuantizeLinear", _MICROSOFT + "QuantizeLinear"})
DEQUANTIZE = frozenset({"DequantizeLinear", _MICROSOFT + "DequantizeLinear"})

REDUCTIONS = _ops("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")

SOFTMAXES = _ops("Hardmax LogSoftmax Softmax")

GLOBAL_POOLS = _ops("GlobalAveragePool GlobalLpPool GlobalMaxPool")

POOLS = _ops("AveragePool LpPool MaxPool")

RESHAPES = _ops("Flatten Identity Reshape Squeeze Unsqueeze")
"""They keep every element where it is."""

"""Generators for the ops that compute on 8-bit integers."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto as Types

from .builder import INTEGERS, each, require
from .case import noise
from .generators import generates
from .layer_ops import factors
from .operands import any_axis, cast, operand, partner, spelled, with_dim
from .pointwise_ops import MICROSOFT, shared


def eight_bit(b, x):
    return x if x.dtype in INTEGERS[2:] else cast(b, x, b.pick(*INTEGERS[2:]))


def grid(b, x):
    """A scale and zero point on which 8-bit arithmetic has no ties to round."""
    return [b.constant(0.25, Types.FLOAT), b.constant(b.pick(0, 1, 3), x.dtype)]


@generates("QLinearLeakyRelu QLinearSigmoid", MICROSOFT)
def quantized_activation(b, x, op):
    x = shared(b, eight_bit(b, x))
    return b.op(op, x, *grid(b, x), *grid(b, x), like=x)


@generates("QLinearAdd QLinearMul", MICROSOFT)
def quantized_binary(b, x, op):
    x = eight_bit(b, x)
    first, second = b.rng.sample([x, partner(b, x)], 2)
    whole = [b.constant(1.0, Types.FLOAT), b.constant(1, x.dtype)]
    return b.op(op, first, *whole, second, *grid(b, x), *grid(b, x), like=x)


@generates("QLinearWhere", MICROSOFT)
def quantized_where(b, x, op):
    x = eight_bit(b, x)
    operands = [x, *grid(b, x), partner(b, x), *grid(b, x)]
    return b.op(op, partner(b, x, Types.BOOL), *operands, *grid(b, x), like=x)


@generates("QLinearConcat", MICROSOFT)
def quantized_concat(b, x, op):
    x, axis = eight_bit(b, x), any_axis(b, x.rank)
    require(isinstance(x.shape[axis], int))
    other = operand(b, x.dtype, with_dim(x.shape, axis, 2), x.home)
    like = replace(x, shape=with_dim(x.shape, axis, x.shape[axis] + 2))
    return b.op(op, *grid(b, x), x, *grid(b, x), other, *grid(b, x), axis=axis, like=like)


@generates("QLinearAveragePool QLinearGlobalAveragePool", MICROSOFT)
def quantized_pool(b, x, op):
    x, last = eight_bit(b, x), b.pick(0, 1)
    require(3 <= x.rank <= 5 and 0 not in x.shape_at(0))
    image, attributes = x.shape[1:-1] if last else x.shape[2:], {"channels_last": last}
    if "Global" in op:
        image = [1] * len(image)
    else:
        kernel = attributes["kernel_shape"] = [b.pick(1, 2) if np.min(d) > 1 else 1 for d in image]
        image = [each(lambda n, k: n - k + 1, dim, size) for dim, size in zip(image, kernel)]
    for trial in b.trials:
        if 0 in x.shape_at(trial)[1:]:
            b.give_up(trial)
    shape = (x.shape[0], *image, x.shape[-1]) if last else (*x.shape[:2], *image)
    # On this scale no mean is a tie, which each layout's kernel would round in its own way.
    result = [b.constant(0.25 / 1.00137, Types.FLOAT), b.constant(1, x.dtype)]
    return b.op(op, x, *grid(b, x), *result, like=replace(x, shape=shape), **attributes)


@generates("QLinearSoftmax", MICROSOFT)
def quantized_softmax(b, x, op):
    """At times the caller declares its rule, as for a custom op."""
    x, opset = eight_bit(b, x), min(b.opset, 13)
    if opset == 13 and b.chance(0.3):
        b.keywords["rules"] = {op: {"axis_attributes": ["axis"]}}
    result = [b.constant(1 / 256, Types.FLOAT), b.constant(0, x.dtype)]
    axis = spelled(b, any_axis(b, x.rank), x.rank)
    return b.op(op, x, *grid(b, x), *result, axis=axis, opset=opset, like=x)


@generates("QGemm", MICROSOFT)
def quantized_gemm(b, x, op):
    x = b.op("Flatten", eight_bit(b, x), axis=any_axis(b, x.rank))
    flips, size = {"transA": b.pick(0, 0, 1), "transB": b.pick(0, 1)}, b.pick(1, 2, 3)
    rows, inner = x.shape[:: -1 if flips["transA"] else 1]
    require(np.min(inner))
    shape = [inner, size][:: -1 if flips["transB"] else 1]
    weights = operand(b, x.dtype, shape, constant=0.9)
    bias = operand(b, Types.INT32, [size], constant=0.9) if b.chance(0.5) else None
    inputs = [x, *grid(b, x), weights, *grid(b, weights), bias]
    like = replace(x, shape=(rows, size))
    if b.chance(0.5):
        return b.op(op, *inputs, *grid(b, x), like=like, **flips)
    return b.op(op, *inputs, like=replace(like, dtype=Types.FLOAT), **flips)


@generates("MatMulInteger QLinearMatMul")
def integer_matmul(b, x, op):
    first, second = factors(b, eight_bit(b, x))
    if op == "QLinearMatMul":
        return b.op(op, first, *grid(b, first), second, *grid(b, second), *grid(b, first))
    zero = grid(b, second)[1]
    if second.rank == 2 and isinstance(second.shape[1], int) and b.chance(0.3):
        zero = b.constant(noise(b.name("zero"), np.uint8, second.shape[1:]), second.dtype)
    return b.op(op, first, second, grid(b, first)[1], zero)

"""Generators for the products and norms that onnxruntime's quantizer and optimizer write."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto as Types

from .builder import require
from .case import noise
from .generators import generates
from .integer_ops import eight_bit, grid
from .layer_ops import EPSILON, parameter
from .operands import any_axis, cast, operand, spelled, stored, transpose
from .pointwise_ops import MICROSOFT


def _rows(b, x):
    """The length of the rows of `x`, which must be fixed."""
    require(x.rank > 1 and isinstance(x.shape[-1], int))
    return x.shape[-1]


def _product(x, columns):
    return replace(x, dtype=Types.FLOAT, shape=(*x.shape[:-1], columns))


def _scales(b, shape):
    return b.constant(2.0 ** -(noise(b.name("scale"), np.uint8, shape) % 3 + 1.0), Types.FLOAT)


def _bias(b, columns):
    return operand(b, Types.FLOAT, [columns], constant=0.9) if b.chance(0.5) else None


@generates("MatMulNBits MatMulBnb4", MICROSOFT)
def four_bit_matmul(b, x, op):
    x, columns = cast(b, x, Types.FLOAT), b.pick(2, 3, 4, 6)
    depth = _rows(b, x)
    attributes = {"K": depth, "N": columns, "block_size": 16, "like": _product(x, columns)}
    if op.endswith("Bnb4"):
        packed = stored(b, Types.UINT8, [(depth * columns + 1) // 2])
        largest = _scales(b, [(depth * columns + 15) // 16])
        return b.op(op, x, packed, largest, quant_type=b.pick(0, 1), **attributes)
    blocks = (depth + 15) // 16
    packed, scales = stored(b, Types.UINT8, [columns, blocks, 8]), _scales(b, [columns * blocks])
    return b.op(op, x, packed, scales, None, None, _bias(b, columns), bits=4, **attributes)


@generates("DynamicQuantizeMatMul MatMulIntegerToFloat", MICROSOFT)
def eight_bit_matmul(b, x, op):
    depth, columns = _rows(b, x), b.pick(1, 2, 3, 4, 6)
    batch = x.shape[-3:-2] if b.chance(0.15) else ()
    weights = operand(b, Types.UINT8, [*batch, depth, columns], constant=0.9)
    scales = _scales(b, b.pick((), () if batch else [columns]))
    zeros = stored(b, Types.UINT8, scales.shape) if b.chance(0.6) else None
    if isinstance(x.shape[-2], int) and b.chance(0.2):  # as onnxruntime's own fusion may write it
        scales, zeros = _scales(b, [x.shape[-2], 1]), None
    like = _product(x, columns)
    if "Dynamic" in op:
        inputs = [cast(b, x, Types.FLOAT), weights, scales, zeros]
    else:
        x = cast(b, eight_bit(b, x), Types.UINT8)
        scale, zero = grid(b, x)
        if all(isinstance(dim, int) for dim in x.shape) and b.chance(0.15):
            scale = _scales(b, (*x.shape[:-1], 1))
        inputs = [x, weights, scale, scales, zero, zeros]
    return b.op(op, *inputs, _bias(b, columns), like=like)


@generates("GemmFastGelu", MICROSOFT)
def gemm_gelu(b, x, op):
    x, columns = cast(b, x, Types.FLOAT), b.pick(1, 2, 3, 4, 6)
    weights = parameter(b, x, [_rows(b, x), columns])
    return b.op(op, x, weights, _bias(b, columns), like=_product(x, columns))


@generates("SimplifiedLayerNormalization")
def simplified_norm(b, x, op):
    x, axis = cast(b, x, Types.FLOAT), b.pick(x.rank - 1, x.rank - 1, any_axis(b, x.rank))
    _rows(b, x)
    statistics = replace(x, shape=(*x.shape[:axis], *[1] * (x.rank - axis)))
    attributes = {"axis": spelled(b, axis, x.rank), "epsilon": EPSILON}
    inputs, like = [x, parameter(b, x, x.shape[axis:])], [x, statistics][: b.pick(1, 1, 2)]
    y, *others = b.node(op, inputs, attributes, like=like)
    b.loose += others
    return y


@generates("SkipLayerNormalization SkipSimplifiedLayerNormalization", MICROSOFT)
def skip_norm(b, x, op):
    require(x.rank in (2, 3))
    x, depth = cast(b, x, Types.FLOAT), _rows(b, x)
    shape = b.pick(x.shape, x.shape, x.shape, x.shape[-2:], (1, *x.shape[1:])[-x.rank :])
    require(shape[-2:] == x.shape[-2:])
    skip = operand(b, x.dtype, shape, x.home[-len(shape) :], constant=0.1)
    count = b.rng.randint(1, 2 if "Simplified" in op else 3)
    inputs = [x, skip, *(parameter(b, x, [depth]) for _ in range(count))]
    y, *others = b.node(op, inputs, {"epsilon": EPSILON}, like=[x] * b.pick(1, 4))
    if others:  # the statistics are for training, and the last is the sum
        b.graph.node[-1].output[1:3] = ["", ""]
        del b.tensors[-3:-1]
        b.loose.append(others[-1])
    return y


@generates("FusedMatMul", MICROSOFT)
def fused_matmul(b, x, op):
    require(x.rank > 1)
    x, flags = cast(b, x, Types.FLOAT), {"alpha": b.pick(None, 0.5)}
    batch, rows, depth, columns = x.shape[:-2], *x.shape[-2:], b.pick(2, 3, 5)
    shared = batch if b.chance(0.8) else ()
    factors = [x, operand(b, Types.FLOAT, (*shared, depth, columns))]
    for index, name in enumerate("AB"):
        perm = list(range(factors[index].rank))
        if b.chance(0.5):
            flags[f"trans{name}"], perm[-2:] = 1, perm[:-3:-1]
        if shared and b.chance(0.5):
            flags[f"transBatch{name}"], perm = 1, [perm[-2], *perm[:-2], perm[-1]]
        factors[index] = transpose(b, factors[index], perm)
    b.avoid_empty(*factors)
    return b.op(op, *factors, like=replace(x, shape=(*batch, rows, columns)), **flags)

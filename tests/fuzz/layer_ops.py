"""Generators for normalizations, windows and matrix products, and for some ops that are fixed."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto as Types

from .builder import FLOATS, each, require
from .case import noise
from .generators import generates
from .operands import (
    any_axis,
    argument,
    cast,
    clipped,
    operand,
    partner,
    reshape,
    some_axes,
    spelled,
    transpose,
    typed_for,
)
from .views import split_axis

EPSILON = 0.5  # large, so that a tensor that barely varies does not magnify rounding errors


def parameter(b, x, shape, dtype=None):
    return operand(b, dtype or x.dtype, shape, constant=0.85)


def channels(x):
    require(x.rank > 2 and isinstance(x.shape[1], int) and x.shape[1])
    return x.shape[1]


@generates("LayerNormalization RMSNormalization")
def layer_norm(b, x, op):
    x, axis = typed_for(b, x, op), b.pick(x.rank - 1, any_axis(b, x.rank))
    inputs = [x, parameter(b, x, x.shape[axis:]) if b.chance(0.8) else partner(b, x)]
    count = b.pick(1, 1, 1, 3) if op == "LayerNormalization" else 1
    if op == "LayerNormalization" and b.chance(0.6):
        inputs.append(parameter(b, x, inputs[1].shape))
    attributes = {"axis": spelled(b, axis, x.rank), "epsilon": EPSILON}
    y, *statistics = b.node(op, inputs, attributes, count)
    if statistics and b.chance(0.3):
        b.graph.node[-1].output[1] = ""
        b.tensors.remove(statistics.pop(0))
    b.loose += statistics
    return y


@generates("MeanVarianceNormalization")
def mean_variance_norm(b, x, op):
    axes = None if x.rank == 4 and b.chance(0.3) else some_axes(b, x.rank)
    require(all(np.min(x.shape[axis]) > 1 for axis in axes or (0, 2, 3)))
    x = cast(b, x, Types.FLOAT)
    ramp = np.arange(np.prod(x.shape_at(0))).reshape(x.shape_at(0)) if len(b.trials) == 1 else None
    require(ramp is not None)  # it has no epsilon, so make sure that the input varies
    varied = b.op("Add", clipped(b, x, 0, 0.5), b.constant(ramp % 7 + ramp % 11, Types.FLOAT))
    return b.op(op, varied, axes=axes, like=x)


@generates("BatchNormalization")
def batch_norm(b, x, op):
    x = typed_for(b, x, op)
    require(x.rank > 1 and isinstance(x.shape[1], int))
    variance = b.constant(noise(b.name("variance"), np.uint8, x.shape[1:2]), x.dtype)
    vectors = [parameter(b, x, x.shape[1:2]) for _ in range(3)]
    return b.op(op, x, *vectors, variance, epsilon=EPSILON)


@generates("GroupNormalization InstanceNormalization")
def channel_norm(b, x, op):
    x, count, groups = typed_for(b, x, op), channels(x), None
    if op == "GroupNormalization":
        groups = b.pick(*(size for size in (1, 2, 3) if count % size == 0))
    vectors = [parameter(b, x, [count]) for _ in range(2)]
    return b.op(op, x, *vectors, num_groups=groups, epsilon=EPSILON, like=x)


@generates("LRN")
def local_response_norm(b, x, op):
    require(x.rank == 4)
    return b.op(op, typed_for(b, x, op), size=3, alpha=0.5)


@generates("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(b, x, op):
    require(x.rank > 2)
    return b.op(op, typed_for(b, x, op), p=b.pick(1, 2, 3) if op == "GlobalLpPool" else None)


def _window(b, x, pointwise=False):
    count = x.rank - 2
    require(1 <= count <= 3)
    kernel = [1 if pointwise else b.pick(1, 2, 3) for _ in range(count)]
    attributes = {"kernel_shape": kernel}
    if b.chance(0.1 if pointwise else 0.4):
        attributes["strides"] = [b.pick(1, 2) for _ in kernel]
    if b.chance(0.3):
        attributes["auto_pad"] = b.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    elif b.chance(0.6):
        attributes["pads"] = [b.rng.randrange(size) for size in kernel * 2]
    if not attributes.get("auto_pad", "").startswith("SAME"):
        # At other sizes than the first, the input may be smaller than the window.
        require(all(size >= reach for size, reach in zip(x.shape_at(0)[2:], kernel)))
    return attributes


@generates("AveragePool LpPool MaxPool")
def pool(b, x, op):
    x, attributes = typed_for(b, x, op), _window(b, x)
    if op == "MaxPool" and b.opset >= 10 and "auto_pad" not in attributes:
        attributes["ceil_mode"] = b.pick(0, 0, 1)
    y, *places = b.node(op, [x], attributes, b.pick(1, 1, 1, 2) if op == "MaxPool" else 1)
    b.loose += places
    return y


@generates("Conv")
def conv(b, x, op):
    x, count = typed_for(b, x, op), channels(x)
    attributes = _window(b, x, pointwise=b.chance(0.4))
    groups = b.pick(1, 1, 1, count, 2 - count % 2)
    filters = groups * b.pick(1, 1, 2) if groups > 1 else b.pick(count, count, 1, 4, 6)
    if "auto_pad" not in attributes and b.chance(0.1):
        attributes["dilations"] = [b.pick(1, 2) for _ in x.shape[2:]]
    kernel = attributes.pop("kernel_shape") if b.chance(0.3) else attributes["kernel_shape"]
    weights = parameter(b, x, [filters, count // groups, *kernel])
    bias = parameter(b, x, [filters]) if b.chance(0.6) else None
    y = b.op(op, x, weights, bias, group=groups if groups > 1 else None, **attributes)
    require(0 not in y.shape[2:])
    return y


@generates("ConvTranspose")
def conv_transpose(b, x, op):
    x, attributes = typed_for(b, x, op), _window(b, x)
    attributes.pop("pads", None)
    weights = parameter(b, x, [channels(x), 2, *attributes["kernel_shape"]])
    return b.op(op, x, weights, **attributes)


def factors(b, x):
    """`x` and a second factor, on either side of it."""
    require(x.rank)
    size, left = b.pick(1, 2, 3, 4, 6, *x.shape[-2:]), b.chance(0.75) or x.rank < 2
    shape = [x.shape[-1], size] if left else [size, x.shape[-2]]
    if b.chance(0.5):
        other = operand(b, x.dtype, shape if b.chance(0.9) else [shape[not left]], constant=0.8)
    else:
        batch = [dim if b.chance(0.75) else 1 for dim in x.shape[b.pick(0, 0, 1) : -2]]
        other = operand(b, x.dtype, batch + shape, x.home[-len(batch) - 2 :] if batch else None)
    return [x, other] if left else [other, x]


@generates("MatMul")
def matmul(b, x, op):
    x = typed_for(b, x, op)
    if x.rank > 1 and b.chance(0.15):  # a projection into attention heads
        y = split_axis(b, b.op(op, x, parameter(b, x, [x.shape[-1], 6])), x.rank - 1, 3)
        y = transpose(b, y, [*range(x.rank - 2), x.rank - 1, x.rank - 2, x.rank])
        return replace(y, home=tuple(range(y.rank)))
    y = b.op(op, *factors(b, x))
    return replace(y, home=x.home) if y.rank == x.rank else y


@generates("Gemm")
def gemm(b, x, op):
    x = typed_for(b, x, op, FLOATS)
    if x.rank != 2:
        x = b.op("Flatten", x, axis=b.rng.randint(0, x.rank))
    flips, side, size = [b.pick(0, 1), b.pick(0, 1)], b.pick(0, 0, 1), b.pick(1, 2, 3, 4, 6)
    rows, columns = x.shape[:: -1 if flips[side] else 1]
    shape, result = ([size, rows], [size, columns]) if side else ([columns, size], [rows, size])
    factors = [x, operand(b, x.dtype, shape[:: -1 if flips[not side] else 1], constant=0.7)]
    addend = partner(b, x, shape=result) if b.opset < 11 or b.chance(0.6) else None
    scales = {name: b.pick(None, None, None, 0.5) for name in ("alpha", "beta")}
    flags = {"transA": flips[0] or None, "transB": flips[1] or None}
    return b.op(op, *factors[:: -1 if side else 1], addend, **flags, **scales)


@generates("Einsum")
def einsum(b, x, op):
    x = typed_for(b, x, op)
    require(x.rank)
    hidden = b.pick(0, 0, 0, b.rng.randrange(x.rank))
    dots, dims = "..." * (hidden > 0), dict(zip("dbfcage", x.shape[hidden:]))
    terms, inputs = [dots + "".join(dims)], [x]
    if b.chance(0.75):
        shared = b.rng.sample(list(dims), b.rng.randint(1, len(dims)))
        dims["z"] = b.pick(1, 2, 3)
        labels, batched = [*shared, *"z" * b.pick(0, 1)], b.chance(0.5)
        terms.append(dots * batched + "".join(labels))
        shape = [*x.shape[: hidden * batched], *(dims[label] for label in labels)]
        inputs.append(operand(b, x.dtype, shape))
    kept = [label for label in dims if label in "".join(terms) and b.chance(0.8)]
    output = "->" + dots + "".join(b.rng.sample(kept, len(kept)))
    return b.op(op, *inputs, equation=",".join(terms) + (output if b.chance(0.85) else ""))


@generates("Trilu")
def trilu(b, x, op):
    require(x.rank > 1)
    offset = argument(b, b.pick(-1, 0, 1)) if b.chance(0.5) else None
    return b.op(op, typed_for(b, x, op), offset, upper=b.pick(0, 1))


@generates("Det")
def determinant(b, x, op):
    require(x.rank > 2 and x.shape[-1] == x.shape[-2] and np.max(x.shape[-1]) <= 4)
    return b.op(op, clipped(b, cast(b, x, Types.FLOAT), -1, 1))


@generates("DepthToSpace SpaceToDepth")
def block_move(b, x, op):
    require(x.rank == 4)
    parts = [(x.shape[1], 4)] if op == "DepthToSpace" else [(dim, 2) for dim in x.shape[2:]]
    require(all(each(int.__mod__, *part) == 0 for part in parts))
    has_mode = b.opset >= (11 if op == "DepthToSpace" else 28)
    mode = b.pick(None, "DCR", "CRD") if has_mode else None
    if op == "DepthToSpace" and mode == "CRD" and b.chance(0.6):  # DCR would save this shuffle
        split = reshape(b, x, (x.shape[0], 4, each(lambda c: c // 4, x.shape[1]), *x.shape[2:]))
        x = reshape(b, transpose(b, split, [0, 2, 1, 3, 4]), x.shape)
    return b.op(op, typed_for(b, x, op), blocksize=2, mode=mode)

"""Runs of nodes that a pattern may replace, and near misses that it must leave alone."""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto as Types

from .builder import each, require
from .generators import phrase
from .layer_ops import EPSILON, parameter
from .operands import (
    any_axis,
    argsort,
    cast,
    fitted,
    operand,
    partner,
    permutation,
    reshape,
    some_axes,
    spelled,
    stored,
    transpose,
    typed_for,
    with_axes,
    with_dim,
)
from .views import merge_axes, split_axis


def _real(b, x, op="Add"):
    return typed_for(b, cast(b, x, b.pick(*[Types.FLOAT] * 14, Types.DOUBLE, Types.FLOAT16)), op)


def _mostly(b, usual, *others):
    return usual if b.chance(0.88) else b.pick(*others)


def _sliced(b, x, axis, start, end, step=1):
    bounds = [start, end, spelled(b, axis, x.rank), *[step] * (step != 1 or b.chance(0.5))]
    return b.op("Slice", x, *(b.constant([number]) for number in bounds))


def _dense(b, x, columns):
    """A MatMul or Gemm by a weight, mostly with a bias."""
    shape, bias = [x.shape[-1], columns], _mostly(b, [columns], [1], [1, columns], [])
    bias = parameter(b, x, bias) if b.chance(0.7) else None
    if x.rank == 2 and b.chance(0.5):
        flip = b.pick(None, 1)
        scales = {name: _mostly(b, None, 0.5) for name in ("alpha", "beta")}
        weights = parameter(b, x, shape[:: -1 if flip else 1])
        return b.op("Gemm", x, weights, bias, transB=flip, **scales)
    y = b.op("MatMul", x, parameter(b, x, shape))
    return b.op("Add", *b.rng.sample([y, bias], 2)) if bias else y


@phrase("dense-layer", "fuse-bias")
def dense_layer(b, x):
    require(x.rank)
    return _dense(b, _real(b, x), b.pick(1, 2, 3, 5))


@phrase("joined-features")
def joined_features(b, x):
    x = _real(b, fitted(b, x, None, b.pick(2, 3), b.pick(1, 4), 5) if b.chance(0.7) else x)
    require(x.rank > 1)
    parts = []
    for index in range(b.pick(1, 2, 2, 3)):
        shape = (x.shape[0], *b.rng.sample([1, 2, 3, 4], b.pick(1, 2, 3)))
        home = _mostly(b, [-1, *permutation(b, len(shape) - 1)], None)
        part = operand(b, x.dtype, shape, home, constant=0.05) if index else x
        width = each(lambda *dims: math.prod(dims), *part.shape[1:])
        flat = b.chance(0.5)
        parts.append(b.op("Flatten", part) if flat else reshape(b, part, (x.shape[0], width)))
    parts += parts[:1] * b.chance(0.1)
    return _dense(b, b.op("Concat", *parts, axis=_mostly(b, spelled(b, 1, 2), 0)), b.pick(2, 3))


def _cut(b, x, axis, count):
    """`count` parts of an axis, which may overlap, leave a gap or be of unequal size."""
    size, way = x.shape[axis] // count, b.rng.randrange(3)
    if way == 0 and size == 1:
        indices = _mostly(b, range(count), range(-count, 0), [0, *range(count - 1)], [0, -1])
        nested = b.chance(0.2)
        constants = (b.constant([index] if nested else index) for index in indices)
        return [b.op("Gather", x, each, axis=spelled(b, axis, x.rank)) for each in constants]
    lengths = _mostly(b, [size] * count, [size - 1, size + 1, *[size] * (count - 2)])
    if way == 1:
        inputs = [x, b.constant(lengths) if b.opset >= 13 else None]
        attributes = {"axis": spelled(b, axis, x.rank), "split": None if inputs[1] else lengths}
        return b.node("Split", inputs, attributes, count)
    ends = np.cumsum(lengths).tolist()
    ends[-1] = _mostly(b, ends[-1], 2**62, -1)
    starts = [_mostly(b, 0, 1), *ends[:-1]]
    return [_sliced(b, x, axis, *bounds) for bounds in zip(starts, ends)]


@phrase("fused-projection", "split-projection")
def fused_projection(b, x):
    x = _real(b, fitted(b, x, *[None] * b.pick(1, 2, 2, 2), 4))
    count, heads, depth, rows = b.pick(2, 3, 3), b.pick(2, 3), b.pick(1, 2, 5), x.shape[:-1]
    y, axis = _dense(b, x, count * heads * depth), len(rows)
    if b.chance(0.65):
        inner = b.chance(0.2)
        y = reshape(b, y, (*rows, *[count, heads][:: -1 if inner else 1], depth))
        axis += inner
        if b.chance(0.8):
            usual = [axis, *range(len(rows) - 1), len(rows) + 1 - inner, len(rows) - 1, y.rank - 1]
            perm = _mostly(b, usual, permutation(b, y.rank))
            y, axis = transpose(b, y, perm), perm.index(axis)
    parts = []
    for part in _cut(b, y, axis, count):
        if part.shape[-1] == heads * depth and part.rank == x.rank:
            part = split_axis(b, part, part.rank - 1, depth)
        home = range(part.rank) if b.chance(0.5) else permutation(b, part.rank)
        parts.append(replace(part, home=tuple(home)))
    b.loose += parts[1:]
    return parts[0]


@phrase("boolean-index", "compress")
def boolean_index(b, x):
    """How many entries a mask picks is not known here, so they are summed or scattered back."""
    require(x.rank > 1 and not x.noisy and b.opset >= 13)
    x, covered = cast(b, x, Types.FLOAT), b.rng.randint(1, x.rank)
    shape = x.shape[:covered]
    if b.chance(0.15):  # a smaller mask also gives valid indices
        axis = any_axis(b, covered)
        shape = with_dim(shape, axis, each(lambda size: max(size - 1, min(size, 1)), shape[axis]))
    mask = operand(b, _mostly(b, Types.BOOL, Types.FLOAT, Types.INT64), shape, constant=0.1)
    start, positions = len(b.tensors), replace(mask, dtype=Types.INT64, shape=(covered, 1))
    indices = transpose(b, b.op("NonZero", mask, like=positions), [1, 0])
    rows = replace(x, shape=(1, *x.shape[covered:]))
    picked = b.op("GatherND", x, indices, like=rows)
    if b.chance(0.2):
        b.loose.append(b.op("Shape", indices))
    if b.chance(0.1):
        b.loose.append(b.op("ReduceSum", indices, keepdims=0))
    if b.chance(0.5):
        reduction = _mostly(b, None, "add") if b.opset >= 16 else None
        y = b.op("ScatterND", x, indices, b.op("Neg", picked), reduction=reduction, like=x)
    else:
        y = b.op("ReduceSum", picked, b.constant([0]), like=rows)
    del b.tensors[start:-1]
    b.loose[:] = [replace(tensor, values=()) for tensor in b.loose]
    return y


def _mean(b, x, axes):
    axes = [spelled(b, axis, x.rank) for axis in axes]
    if b.chance(0.8):
        return with_axes(b, "ReduceMean", x, axes, keepdims=1 if b.chance(0.97) else 0)
    count = math.prod(x.shape_at(0)[axis] for axis in axes) + (not b.chance(0.95))
    total = with_axes(b, "ReduceSum", x, axes)
    if b.chance(0.5):
        return b.op("Div", total, b.constant(count, x.dtype))
    return b.op("Mul", total, b.constant(1 / count, x.dtype))


def _squared(b, x):
    return b.op("Mul", x, x) if b.chance(0.5) else b.op("Pow", x, b.constant(2, x.dtype))


def _coefficient(b, x, axes):
    varying = b.pick(axes, axes, [1], [1, 2], [], some_axes(b, x.rank))
    shape = [dim if axis in varying else 1 for axis, dim in enumerate(x.shape)]
    while shape[:1] == [1] and b.chance(0.6):
        shape.pop(0)
    return parameter(b, x, shape if b.chance(0.97) else [1, *shape])


@phrase("spelled-norm", "fuse-norm", opsets=(11, 13, 17, 17, 18, 18, 21, 23))
def spelled_norm(b, x):
    if x.rank < 2 or 0 in x.shape_at(0) or b.chance(0.6):
        x = fitted(b, x, *b.rng.sample([1, 2, 3, 4, 5], b.pick(2, 3, 3, 4, 4, 5)))
    x = _real(b, x)
    axes = b.pick([x.rank - 1], [1], list(range(2, x.rank)) or [1], sorted(some_axes(b, x.rank)))
    mean = _mean(b, x, axes)
    centred = b.op("Sub", x, mean)
    if b.chance(0.7):
        deviations = _mostly(b, centred, x)
        variance = _mean(b, _squared(b, deviations), _mostly(b, axes, axes, some_axes(b, x.rank)))
    else:
        variance = b.op("Sub", _mean(b, _squared(b, x), axes), _squared(b, mean))
        zero = b.constant(_mostly(b, 0, 1), x.dtype)
        variance = b.op("Max", variance, zero) if b.chance(0.5) else b.op("Relu", variance)
    epsilon = np.full(_mostly(b, (), (1,), (1,) * x.rank, (1,) * (x.rank + 1)), EPSILON)
    if b.chance(0.05) and isinstance(x.shape[-1], int):
        epsilon = EPSILON + np.arange(x.shape[-1]) * b.pick(0, 1)
    epsilon = b.constant(epsilon, x.dtype)
    if b.chance(0.95):
        root = b.op("Sqrt", b.op("Add", *b.rng.sample([variance, epsilon], 2)))
    else:
        root = b.op("Add", b.op("Sqrt", b.op("Add", variance, epsilon)), epsilon)
    if b.chance(0.3):  # as TensorFlow has it
        gain = b.op("Mul", b.op("Reciprocal", root), _coefficient(b, x, axes))
        shift = b.op("Sub", _coefficient(b, x, axes), b.op("Mul", mean, gain))
        return b.op("Add", b.op("Mul", x, gain), shift)
    y = b.op("Div", _mostly(b, centred, x), root)
    for op in b.pick([], ["Mul"], ["Mul", "Add"], ["Mul", "Add"], ["Add", "Mul", "Sub"]):
        y = b.op(op, y, _coefficient(b, x, axes) if b.chance(0.9) else partner(b, y))
    return y


def _rolled(b, x, axis):
    shift = b.pick(1, 1, -1, 2)
    parts = [_sliced(b, x, axis, shift, 2**62), _sliced(b, x, axis, 0, shift)]
    parts = _mostly(b, parts, parts[:1] * 2, [*parts, parts[0]], [parts[0], b.op("Neg", parts[1])])
    return b.op("Concat", *parts, axis=spelled(b, axis, x.rank))


@phrase("rolled-windows", "rolls-as-gather")
def rolled_windows(b, x):
    if x.rank < 3 or b.chance(0.6):
        x = fitted(b, x, b.pick(1, 2), 4, 6, b.pick(1, 3, 5))
    x = _real(b, x)
    if b.chance(0.3):
        pads = [0] * 2 * x.rank
        pads[1], pads[x.rank + 1] = _mostly(b, (0, 0), (1, 1), (1, -1))
        x = b.op("Pad", x, b.constant(pads))
    for axis in _mostly(b, [1, 2][: x.rank - 2], [x.rank - 1], [0]):
        x = _rolled(b, x, axis)
    if x.rank == 4 and b.chance(0.6):
        x = split_axis(b, split_axis(b, x, 2, 2), 1, 2)
        x = transpose(b, x, _mostly(b, [0, 1, 3, 2, 4, 5], permutation(b, 6)))
        x = merge_axes(b, merge_axes(b, merge_axes(b, x, 3), 0), 0)
    return b.op("Relu", x) if b.chance(0.7) else x


@phrase("unfolded-patches", "patches-as-conv")
def unfolded_patches(b, x):
    """As MobileViT turns an image into 2x2 patches, or back."""
    n, c, h, w, size = b.pick(1, 1, 2), b.pick(1, 3, 5), b.pick(2, 3), 4, _mostly(b, 2, 3)
    image, parted = (n, c, h * size, w * size), (n, c, h, size, w, size)
    perm = _mostly(b, b.pick([0, 3, 5, 2, 4, 1], [0, 1, 3, 5, 2, 4]), permutation(b, 6))
    moved = tuple(parted[axis] for axis in perm)
    patches = (math.prod(moved[:3]), moved[3] * moved[4], moved[5])
    if b.chance(0.5):
        x = b.op("Abs", _real(b, fitted(b, x, *image)))
        y = reshape(b, transpose(b, reshape(b, x, parted), perm), patches)
    else:
        x = b.op("Abs", _real(b, fitted(b, x, *patches)))
        y = reshape(b, transpose(b, reshape(b, x, moved), list(map(perm.index, range(6)))), image)
    return b.op("Softmax", y, axis=y.rank - 1) if b.chance(0.7) else y


@phrase("products-by-head", "slice-heads")
def products_by_head(b, x):
    heads = b.pick(2, 3)
    shape = *[None] * b.pick(0, 1, 1, 2), _mostly(b, heads, 1), None, 4
    y = _real(b, fitted(b, x, *shape), "MatMul")
    batch = _mostly(b, b.pick([heads], [1, heads]), [1], [1, 1, 1, heads], y.shape[:-2])
    return b.op("MatMul", y, parameter(b, y, (*batch, 4, 5)))


@phrase("split-heads-of-convs", "split-conv", opsets=range(13, 99))
def split_heads_of_convs(b, x):
    """Convs, each with a few layers after it, whose results are joined and then cut."""
    x, parts = _real(b, fitted(b, x, None, 6, 4, 5), "Conv"), []
    for _ in range(b.pick(1, 2)):
        y = x
        for groups in [1, _mostly(b, 1, 2, 6)][: b.pick(1, 2)]:
            bias = parameter(b, x, [6]) if b.chance(0.5) else None
            y = b.op("Conv", y, parameter(b, x, [6, 6 // groups, 1, 1]), bias, group=groups)
        if b.chance(0.5):
            others = b.op("Sigmoid", y), parameter(b, x, b.pick([6, 1, 1], [5], []))
            y = b.op("Mul", y, _mostly(b, b.pick(*others), x))
        parts.append(reshape(b, y, (x.shape[0], 6, 20)))
    y, axis = b.op("Concat", *parts, axis=_mostly(b, 2, 1)), _mostly(b, 1, 2)
    if b.chance(0.5):
        first, second = _sliced(b, y, axis, 0, 2), _sliced(b, y, axis, _mostly(b, 2, 1, 3), 99)
    else:
        sizes = b.constant([2, y.shape[axis] - 2])
        first, second = b.node("Split", [y, sizes], {"axis": axis}, 2)
    b.loose.append(first)
    return second


@phrase("computed-sizes", "fold-shapes", "split-as-slices", opsets=range(13, 99))
def computed_sizes(b, x):
    x = fitted(b, x, None, 3, 5)
    parts = b.node("Split", [x, b.constant([2, 3])], {"axis": spelled(b, 2, 3)}, 2)
    y = b.op("Concat", *parts[::-1], axis=2)
    return b.op("Reshape", y, b.op("Shape", x), like=x)


@phrase("patch-embedding", "split-patch-conv")
def patch_embedding(b, x):
    kernel, count = [16, _mostly(b, 16, 20, 18, 8)], b.pick(1, 2, 3)
    x = _real(b, fitted(b, x, None, count, b.pick(16, 32, 35), b.pick(20, 41)), "Conv")
    attributes = {
        "strides": _mostly(b, kernel, [8, 8]),
        "kernel_shape": b.pick(None, kernel),
        **_mostly(b, {}, {"pads": [0, 1, 0, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "VALID"}),
    }
    bias = parameter(b, x, [2]) if b.chance(0.5) else None
    return b.op("Conv", x, stored(b, x.dtype, [2, count, *kernel]), bias, **attributes)


@phrase("blocks-then-conv", "blocks-into-conv")
def blocks_then_conv(b, x):
    """A space-to-depth with blocks of any shape, in one or two dimensions, and then a Conv."""
    blocks, count = b.pick([2, 2], [2, 2], [2, 3], [1, 2], [2], [3]), b.pick(1, 2, 3)
    lengths = [3, 4][: len(blocks)]
    x = _real(b, fitted(b, x, None, count, *(n * size for n, size in zip(lengths, blocks))), "Conv")
    y = reshape(b, x, (*x.shape[:2], *(dim for pair in zip(lengths, blocks) for dim in pair)))
    inner = b.rng.sample([1, *range(3, y.rank, 2)], len(blocks) + 1)
    y = transpose(
        b, y, _mostly(b, [0, *inner, *range(2, y.rank, 2)], [0, *range(y.rank - 1, 0, -1)])
    )
    y = reshape(b, y, (x.shape[0], count * math.prod(blocks), *lengths))
    kernel, attributes = _some_window(b, len(blocks))
    attributes["strides"] = [b.pick(1, 1, 2) for _ in kernel]
    y = b.op("Conv", y, parameter(b, x, [2, y.shape[1], *kernel]), **attributes)
    return replace(y, home=tuple(range(y.rank)))


def _some_window(b, count):
    """A kernel, and attributes that mostly leave the stride at 1."""
    kernel = [b.pick(1, 2, 3) for _ in range(count)]
    padding = b.pick(
        {},
        {"pads": [b.pick(0, 0, 1, 1, 2) for _ in kernel * 2]},
        {"auto_pad": b.pick("SAME_UPPER", "SAME_LOWER", "VALID")},
        {"pads": [1] * 2 * count, "dilations": [b.pick(1, 2) for _ in kernel]},
    )
    return kernel, {"strides": _mostly(b, None, [b.pick(1, 2) for _ in kernel]), **padding}


def _conv(b, x, filters, kernel, attributes):
    groups = b.pick(*(size for size in (1, 1, 2, 3, 4) if filters % size == x.shape[1] % size == 0))
    weights = parameter(b, x, [filters, x.shape[1] // groups, *kernel])
    bias = parameter(b, x, [filters]) if b.chance(0.5) else None
    y = b.op("Conv", x, weights, bias, group=groups, **attributes)
    require(0 not in y.shape[2:])
    return b.op("Relu", y) if b.chance(0.3) else y


def _interleaved(b, x, blocks, perm):
    """With each block moved inside its spatial axis, as by a batch-to-space or a pixel shuffle."""
    y = transpose(b, x, perm)
    for axis in range(len(blocks)):
        y = merge_axes(b, y, 2 + axis)
    return replace(y, home=tuple(range(y.rank)))


@phrase("space-to-batch", "batch-into-dilation")
def space_to_batch(b, x):
    blocks, count = b.pick([2], [3], [2, 2], [2, 3], [1, 2]), b.pick(1, 2, 4)
    lengths, rank = [4, 3][: len(blocks)], 2 * len(blocks) + 2
    x = _real(b, fitted(b, x, None, count, *(n * size for n, size in zip(lengths, blocks))), "Conv")
    y = reshape(b, x, (*x.shape[:2], *(dim for pair in zip(lengths, blocks) for dim in pair)))
    outer = b.rng.sample([0, *range(3, rank, 2)], len(blocks) + 1)
    y = transpose(b, y, perm := [*outer, 1, *range(2, rank, 2)])
    parted = y.shape[: len(outer)]
    for _ in blocks:
        y = merge_axes(b, y, 0)
    y = _conv(b, y, b.pick(count, 2 * count), *_some_window(b, len(blocks)))
    y = reshape(b, y, (*parted, *y.shape[1:]))
    return _interleaved(b, y, blocks, _mostly(b, argsort(perm), permutation(b, rank)))


@phrase("conv-then-shuffle", "conv-transpose")
def conv_then_shuffle(b, x):
    blocks, count = b.pick([2], [3], [3], [2, 2], [2, 3], [1, 2]), b.pick(1, 2, 4)
    x = _real(b, fitted(b, x, None, b.pick(1, 2, 4), *[None] * len(blocks)), "Conv")
    y = _conv(b, x, count * math.prod(blocks), *_some_window(b, len(blocks)))
    order = b.rng.sample(range(len(blocks) + 1), len(blocks) + 1)
    y = reshape(b, y, (y.shape[0], *([count, *blocks][axis] for axis in order), *y.shape[2:]))
    places = [1 + place for place in argsort(order)]
    pairs = zip(range(len(order) + 1, y.rank), places[1:])
    return _interleaved(b, y, blocks, [0, places[0], *(axis for pair in pairs for axis in pair)])


@phrase("tiled-volume")
def tiled_volume(b, x):
    """A 3-D window under a rank limit. Along some axes, it has one tap, tiles, or covers all."""
    x = _real(b, fitted(b, x, None, b.pick(1, 2, 4), b.pick(None, 4), 6, b.pick(None, 2)), "Conv")
    kernel, attributes = _some_window(b, 3)
    strides = attributes["strides"] = attributes["strides"] or [1] * 3
    for axis in some_axes(b, 3):
        kernel[axis] = b.pick(1, 1, 2, x.shape_at(0)[2 + axis])
        strides[axis] = _mostly(b, kernel[axis], 1, 2)
        if "pads" in attributes and b.chance(0.9):
            attributes["pads"][axis::3] = 0, 0
    b.keywords["max_rank"] = b.pick(4, 4, 4, 3)
    if b.chance(0.7):
        return _conv(b, x, b.pick(2, 4), kernel, attributes)
    pads = zip(attributes.get("pads", ()), kernel * 2)
    require(all(pad < size for pad, size in pads) and "dilations" not in attributes)
    return b.op(b.pick("AveragePool", "MaxPool"), x, kernel_shape=kernel, **attributes)


@phrase("spread-points")
def spread_points(b, x):
    """A broadcast along some of five or six axes, under a rank limit."""
    shape = b.rng.sample([None, 1, 2, 3, 4, 5], b.pick(5, 6))
    x = _real(b, fitted(b, x, *shape))
    b.keywords["max_rank"] = b.pick(3, 4, 4, 5)
    spread = [dim if b.chance(0.5) else 1 for dim in x.shape]
    return b.op(b.pick("Add", "Mul"), x, operand(b, x.dtype, spread, x.home))


@phrase("box-head")
def box_head(b, x):
    """The expected value of each side's distribution, as YOLOv8 takes it."""
    x = _real(b, fitted(b, x, None, 4, 3, None), "Conv")
    y = transpose(b, x, [0, 2, 1, 3])
    y = merge_axes(b, y, 2) if b.chance(0.4) else y
    y = b.op("Softmax", y, axis=_mostly(b, 1, 2, y.rank - 1))
    y = b.op("Conv", y, parameter(b, x, [_mostly(b, 1, 2), 3, *[1] * (y.rank - 2)]))
    return merge_axes(b, replace(y, home=tuple(range(y.rank))), 1)


@phrase("wide-window", "split-wide-window")
def wide_window(b, x):
    window, count = [_mostly(b, b.pick(7, 9), 5, 6), b.pick(5, 7)], b.pick(1, 2, 3)
    x = _real(b, fitted(b, x, None, count, b.pick(9, 10), 8), "Conv")
    half = window[0] // 2
    attributes = {
        "group": count,
        "strides": _mostly(b, None, [1, 2]),
        **_mostly(b, {"pads": [half, b.pick(0, 3), half, 2]}, {}, {"auto_pad": "SAME_UPPER"}),
    }
    bias = parameter(b, x, [count]) if b.chance(0.5) else None
    return b.op("Conv", x, stored(b, x.dtype, [count, 1, *window]), bias, **attributes)

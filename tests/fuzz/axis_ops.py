"""Generators for the ops whose arguments name axes, or have an entry for each."""

from dataclasses import replace
from operator import add

import numpy as np
from onnx import TensorProto as Types
from onnx import helper, numpy_helper

from .builder import FLOATS, at, each, require, schema_of
from .case import noise
from .generators import generates
from .operands import (
    any_axis,
    argument,
    away,
    cast,
    clipped,
    operand,
    sizes,
    some_axes,
    spelled,
    typed_for,
    with_axes,
    with_dim,
)
from .pointwise_ops import positive

_END = 2**63 - 1


def smallest(dim):
    """The least size of a dim in the trials that do not make it empty."""
    return dim if isinstance(dim, int) else min(filter(None, dim))


def axis_or_default(b, rank, default):
    """An axis, and its attribute, which may be left out where it has the default."""
    axis = any_axis(b, rank)
    omitted = -rank <= default < rank and axis == default % rank and b.chance(0.5)
    return axis, None if omitted else spelled(b, axis, rank)


def indices(b, shape, size, home):
    """Indices into an axis of `size`, which are all different along no axis in particular."""
    require(size)

    def make(b, dtype, shape):
        return clipped(b, cast(b, b.input(Types.UINT8, shape), Types.FLOAT), 0, size - 1)

    if all(isinstance(dim, int) for dim in shape) and b.chance(0.6):
        numbers = noise(b.name("indices"), np.int64, shape) % size
        return b.constant(numbers - size * (b.opset >= 11 and b.chance(0.3)))
    return b.op("Cast", away(b, make, Types.FLOAT, shape, home), to=Types.INT64)


@generates("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare""")
def reduction(b, x, op):
    exact = op in ("ReduceMax", "ReduceMin", "ReduceSum")
    x = typed_for(b, x, op, None if exact else FLOATS)
    if op in ("ReduceLogSum", "ReduceProd"):
        x = positive(b, x) if op == "ReduceLogSum" else clipped(b, x, -1, 1)
    axes = [spelled(b, axis, x.rank) for axis in some_axes(b, x.rank)]
    attributes = {"keepdims": b.pick(None, 0, 1)}
    if b.chance(0.12):
        axes = b.pick(None, [])
        if "noop_with_empty_axes" in schema_of(op, b.opset).attributes:
            attributes["noop_with_empty_axes"] = b.pick(0, 1)
    return with_axes(b, op, x, axes, **attributes)


@generates("ArgMax ArgMin")
def arg_reduction(b, x, op):
    last = b.pick(None, 1) if b.opset >= 12 else None
    axis = axis_or_default(b, x.rank, 0)[1]
    return b.op(op, typed_for(b, x, op), axis=axis, keepdims=b.pick(0, 1), select_last_index=last)


@generates("Hardmax LogSoftmax Softmax")
def softmax(b, x, op):
    axis = axis_or_default(b, x.rank, -1 if b.opset >= 13 else 1)[1]
    return b.op(op, typed_for(b, x, op), axis=axis)


@generates("LpNormalization")
def lp_normalization(b, x, op):
    return b.op(op, typed_for(b, x, op), axis=axis_or_default(b, x.rank, -1)[1], p=b.pick(1, 2))


@generates("CumProd CumSum LogCumSumExp")
def cumulative(b, x, op):
    x, axis = typed_for(b, x, op), spelled(b, any_axis(b, x.rank), x.rank)
    if op == "LogCumSumExp":
        return b.op(op, x, axis=axis)
    attributes = {"reverse": b.pick(0, 1), "exclusive": b.pick(0, 1)}
    x = clipped(b, x, -1, 1) if op == "CumProd" else x
    return b.op(op, x, argument(b, axis, b.pick(Types.INT32, Types.INT64)), **attributes)


@generates("TopK")
def top_k(b, x, op):
    x, (axis, attribute) = typed_for(b, x, op), axis_or_default(b, x.rank, -1)
    count = b.pick(*range(1, smallest(x.shape[axis]) + 1))
    if b.opset < 10:
        outputs = b.node(op, [x], {"axis": attribute, "k": count}, 2)
    else:
        attributes = {"axis": attribute, "largest": b.pick(0, 1) if b.opset >= 11 else None}
        outputs = b.node(op, [x, argument(b, [count])], attributes, 2)
    b.rng.shuffle(outputs)
    b.loose += outputs[1:]
    return outputs[0]


@generates("Compress")
def compress(b, x, op):
    axis = any_axis(b, x.rank)
    mask = [True, *(b.chance(0.6) for _ in range(smallest(x.shape[axis]) - 1))]
    like = replace(x, shape=with_dim(x.shape, axis, each(lambda n: sum(mask[:n]), x.shape[axis])))
    return b.op(op, x, argument(b, mask, Types.BOOL), axis=spelled(b, axis, x.rank), like=like)


@generates("Concat")
def concat(b, x, op):
    axis, parts = any_axis(b, x.rank), [x]
    for _ in range(b.pick(0, 1, 1, 1, 2)):
        dim = b.pick(x.shape[axis], x.shape[axis], 1, 2, 4, 6, b.pick(0, 3))
        parts.append(operand(b, x.dtype, with_dim(x.shape, axis, dim), x.home))
    b.rng.shuffle(parts)
    y = replace(b.op(op, *parts, axis=spelled(b, axis, x.rank)), home=x.home)
    if len(b.trials) > 1 and b.chance(0.15):  # as an empty cache with a batch of its own
        loose = [d if isinstance(d, int) else (d[0], d[1] + 1, *d[2:]) for d in y.shape]
        past = b.input(x.dtype, with_dim(loose, axis, (2, 0, 1, 0)))
        like = replace(y, shape=with_dim(y.shape, axis, each(add, y.shape[axis], past.shape[axis])))
        y = replace(b.op(op, *b.rng.sample([past, y], 2), axis=axis, like=like), home=x.home)
    return y


@generates("Split")
def split(b, x, op):
    x, (axis, attribute) = typed_for(b, x, op), axis_or_default(b, x.rank, 0)
    size, count, attributes, inputs = x.shape[axis], b.pick(2, 2, 3), {"axis": attribute}, [x]
    if isinstance(size, int) and b.chance(0.6):
        cuts = sorted(b.rng.randint(size > 2, max(size - 1, 1)) for _ in range(count - 1))
        lengths = np.diff([0, *cuts, size]).tolist()
        if b.opset < 13:
            attributes["split"] = lengths
        else:
            inputs.append(argument(b, lengths))
    elif b.opset >= 18:
        attributes["num_outputs"] = count
    parts = b.node(op, inputs, attributes, count)
    b.rng.shuffle(parts)
    if b.chance(0.4):
        return b.op("Concat", *parts, axis=axis)
    b.loose += parts[1:]
    return parts[0]


def _bounds(b, size):
    start = b.pick(0, 0, 1, 2, -1, -2, size // 2, size // 3)
    end = b.pick(_END, _END, 2**31 - 1, size, size - 1, -1, start + size // 2 + 1)
    if b.opset >= 10 and b.chance(0.15):
        return b.pick(-1, size, 1), b.pick(-_END, 0), b.pick(-1, -2)
    return start, end, b.pick(1, 1, 1, 2) if b.opset >= 10 else 1


@generates("Slice")
def slicing(b, x, op):
    axes = some_axes(b, x.rank)
    if implied := b.chance(0.2):
        axes = list(range(max(axes) + 1))
    starts, ends, steps = map(list, zip(*(_bounds(b, at(x.shape[axis], 0)) for axis in axes)))
    named = None if implied else [spelled(b, axis, x.rank) for axis in axes]
    if b.opset < 10:
        y = b.op(op, x, starts=starts, ends=ends, axes=named)
    else:
        dtype = Types.INT32 if max(map(abs, ends)) < 2**31 and b.chance(0.3) else Types.INT64
        given = [starts, ends, named, None if set(steps) == {1} and b.chance(0.6) else steps]
        inputs = [numbers and argument(b, numbers, dtype) for numbers in given]
        if dtype == Types.INT64 and b.chance(0.2):
            halves = [each(lambda n: n // 2, x.shape[axis]) for axis in axes]
            inputs[b.pick(0, 1)] = sizes(b, halves, x)
        y = b.op(op, x, *inputs)
    require(0 not in y.shape_at(0) or b.chance(0.1))
    return y


@generates("Gather")
def gather(b, x, op):
    axis, attribute = axis_or_default(b, x.rank, 0)
    shape = [b.pick(1, 2, 3) for _ in range(b.pick(0, 1, 1, 2, 2, 3))]
    picks = indices(b, shape, smallest(x.shape[axis]), b.rng.sample(range(3), len(shape)))
    home = [x.home[axis] + key / 10 for key in picks.home]
    y = b.op(op, x, picks, axis=attribute)
    return replace(y, home=(*x.home[:axis], *home, *x.home[axis + 1 :]))


@generates("GatherElements Scatter ScatterElements")
def by_elements(b, x, op):
    x, (axis, attribute) = typed_for(b, x, op), axis_or_default(b, x.rank, 0)
    shape = [dim if b.chance(0.8) else each(lambda n: min(n, 2), dim) for dim in x.shape]
    shape[axis], reduction = b.pick(1, 2, 3), None
    if op != "GatherElements":
        if b.opset >= 16 and x.dtype in (Types.FLOAT, Types.INT32) and b.chance(0.5):
            reduction = "add"
        else:
            shape[axis] = 1  # with an index twice, the result is undefined
    inputs = [x, indices(b, shape, smallest(x.shape[axis]), x.home)]
    if op != "GatherElements":
        inputs.append(operand(b, x.dtype, shape, x.home))
    return b.op(op, *inputs, axis=attribute, reduction=reduction)


@generates("OneHot")
def one_hot(b, x, op):
    x, (axis, attribute) = cast(b, x, Types.INT64), axis_or_default(b, x.rank + 1, -1)
    depth, values = b.pick(1, 3, 4), b.constant([-1, 2], Types.FLOAT)
    like = replace(x, dtype=Types.FLOAT, shape=(*x.shape[:axis], depth, *x.shape[axis:]))
    y = b.op(op, x, argument(b, depth), values, axis=attribute, like=like)
    return replace(y, home=(*x.home[:axis], b.rng.uniform(-1, x.rank), *x.home[axis:]))


@generates("Pad")
def pad(b, x, op):
    x, axes = typed_for(b, x, op), some_axes(b, x.rank)
    mode = b.pick(None, None, "edge", "reflect", "wrap" if b.opset >= 19 else "constant")
    named = b.opset >= 18 and b.chance(0.4)
    listed = axes if named else range(x.rank)

    def amount(axis):
        size = smallest(x.shape[axis]) if axis in axes else 0
        return b.pick(0, 1, 2, -(size > 2)) if size and not mode else b.pick(0, int(size > 1))

    pads = [amount(axis) for _ in range(2) for axis in listed]
    if b.opset < 11:
        return b.op(op, x, pads=pads, mode=mode, value=b.pick(None, 1.5))
    if not mode and b.chance(0.2):
        pads[-1] = each(lambda size: size // 2, x.shape[listed[-1]])
    amounts = argument(b, pads) if isinstance(pads[-1], int) else sizes(b, pads, x)
    value = b.constant(1, x.dtype) if b.chance(0.5) else None
    names = argument(b, [spelled(b, axis, x.rank) for axis in axes]) if named else None
    return b.op(op, x, amounts, value, names, mode=mode)


@generates("CenterCropPad")
def crop_pad(b, x, op):
    named = b.chance(0.7)
    axes = some_axes(b, x.rank) if named else range(x.rank)
    target = argument(b, [b.pick(1, 2, 3, 5) for _ in axes])
    names = [spelled(b, axis, x.rank) for axis in axes] if named else None
    return b.op(op, cast(b, x, Types.FLOAT), target, axes=names)


@generates("Tile")
def tile(b, x, op):
    require(x.rank)
    repeats = [b.pick(1, 1, 2, 3, b.pick(*x.shape) if dim == 1 else 1) for dim in x.shape]
    plain = all(isinstance(count, int) for count in repeats)
    return b.op(op, typed_for(b, x, op), argument(b, repeats) if plain else sizes(b, repeats, x))


@generates("Expand")
def expand(b, x, op):
    target = [b.pick(1, 2, 3, b.pick(*x.shape)) if dim == 1 else b.pick(1, dim) for dim in x.shape]
    target = b.pick(target, target, target[1:], [b.pick(1, 2), *target])
    plain = all(isinstance(dim, int) for dim in target)
    return b.op(op, typed_for(b, x, op), argument(b, target) if plain else sizes(b, target, x))


@generates("ConstantOfShape")
def constant_of_shape(b, x, op):
    x = typed_for(b, x, "Add")
    value = numpy_helper.from_array(np.array([2], helper.tensor_dtype_to_np_dtype(x.dtype)))
    filled = b.op(op, sizes(b, x.shape, x), value=value)
    if x.rank and b.chance(0.5):
        return b.op("Concat", x, filled, axis=any_axis(b, x.rank))
    return b.op("Add", x, filled)


def _resizable(b, x, mode):
    """The axes to scale: those for which onnxruntime has a kernel."""
    if mode == "nearest":
        return some_axes(b, x.rank)
    require(x.rank in (2, 4) or (mode == "linear" and x.rank in (3, 5)))
    if x.rank == 4 and mode == "linear" and b.chance(0.5):
        return [1, 2]
    return list(range(2 if x.rank > 3 else 0, x.rank))


@generates("Resize Upsample")
def resize(b, x, op):
    mode = b.pick("nearest", "nearest", "linear", "linear", "cubic" if b.opset >= 11 else "linear")
    x = typed_for(b, x, op, (Types.FLOAT, Types.UINT8) if mode != "cubic" else (Types.FLOAT,))
    axes, attributes = _resizable(b, x, mode), {"mode": mode}
    options = (1, 2, 2, 1.5, 3) if op == "Upsample" else (1, 2, 2, 1.5, 0.5, 1.1)
    if named := b.opset >= 18 and b.chance(0.3):
        attributes["axes"] = b.rng.sample(axes, len(axes))
    listed = attributes["axes"] if named else range(x.rank)
    scales = [float(b.pick(*options)) if axis in axes else 1.0 for axis in listed]
    shape = list(x.shape)
    for axis, scale in zip(listed, scales):
        shape[axis] = each(lambda size, scale=scale: int(size * scale), shape[axis])
    like = replace(x, shape=tuple(shape))
    require(0 not in like.shape_at(0))
    if b.opset < 9:
        return b.op(op, x, scales=scales, like=like, **attributes)
    if b.opset < 11:
        return b.op(op, x, argument(b, scales, Types.FLOAT), like=like, **attributes)
    mappings = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    mappings += ["tf_half_pixel_for_nn"] * (b.opset < 13) + ["half_pixel_symmetric"] * (
        b.opset > 18
    )
    mapping = attributes["coordinate_transformation_mode"] = b.pick(*mappings, "tf_crop_and_resize")
    attributes["nearest_mode"] = b.pick(None, "floor", "ceil", "round_prefer_ceil")
    if b.opset >= 18 and mode != "nearest":
        attributes["antialias"] = b.pick(None, None, 1)
    roi = nothing = b.constant([], Types.FLOAT) if b.opset < 13 else None
    if mapping == "tf_crop_and_resize":
        starts = [b.pick(0, 0.25) if axis in axes else 0 for axis in listed]
        roi = argument(b, starts + [1] * len(starts), Types.FLOAT)
    elif b.chance(0.5):
        return b.op(op, x, roi, argument(b, scales, Types.FLOAT), like=like, **attributes)
    target = sizes(b, [shape[axis] for axis in listed], x)
    if named and b.chance(0.4):
        attributes["keep_aspect_ratio_policy"], like = b.pick("not_larger", "not_smaller"), None
    return b.op(op, x, roi, nothing, target, like=like, **attributes)

"""The many ways in which a model comes by an operand, an argument or a shape."""

import math
from dataclasses import replace
from operator import add, floordiv, mul

import numpy as np
from onnx import TensorProto as Types
from onnx import helper, numpy_helper

from .builder import FLOATS, INTEGERS, Unfit, at, each, input_types, require, schema_of
from .case import noise


def permutation(b, rank):
    perm = b.rng.sample(range(rank), rank)
    if rank > 2 and b.chance(0.5):  # channels first to last, or back
        perm = b.pick([0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)])
    elif rank > 3 and b.chance(0.4):  # as ops allow that fix the first or last two axes
        ends = b.pick(slice(None, -2), slice(2, None), slice(None, -1))
        perm = list(range(rank))
        perm[ends] = perm[ends][::-1]
    return perm if perm != sorted(perm) or b.chance(0.1) else perm[::-1]


def argsort(keys):
    return sorted(range(len(keys)), key=keys.__getitem__)


def transpose(b, x, perm):
    implied = perm == list(range(x.rank))[::-1] and (not perm or b.chance(0.3))
    like = replace(x, shape=tuple(x.shape[axis] for axis in perm))
    y = b.op("Transpose", x, perm=None if implied else perm, like=like)
    return replace(y, home=tuple(x.home[axis] for axis in perm))


def go_home(b, x):
    perm = argsort(x.home)
    return x if perm == sorted(perm) else transpose(b, x, perm)


def away(b, make, dtype, shape, home):
    """A tensor that `make` stores in the order of `home`, transposed to `shape`."""
    stored = argsort(home)
    x = replace(make(b, dtype, [shape[axis] for axis in stored]), home=tuple(sorted(home)))
    return x if stored == sorted(stored) else transpose(b, x, argsort(stored))


def fed(b, dtype, shape):
    return b.input(dtype, shape)


def stored(b, dtype, shape):
    name = b.name("w")
    return b.constant(noise(name, helper.tensor_dtype_to_np_dtype(dtype), shape), name=name)


def weight(b, dtype, shape):
    """A constant, perhaps behind the ops that exporters leave, or one that a caller overrides."""
    shape, way = tuple(shape), b.rng.randrange(18)
    require(all(isinstance(dim, int) for dim in shape) and np.prod(shape) < 40_000)
    if way == 0 and dtype in FLOATS:
        return cast(b, stored(b, Types.FLOAT16, shape), dtype)
    if way == 1 and dtype == Types.FLOAT and b.opset >= 10:
        return dequantized(b, stored(b, b.pick(Types.INT8, Types.UINT8), shape))
    if way == 2 and 0 not in shape:
        return reshape(b, stored(b, dtype, [int(np.prod(shape))]), shape)
    if way == 3:
        return b.op("Identity", stored(b, dtype, shape))
    if way == 4:
        return away(b, weight, dtype, shape, permutation(b, len(shape)))
    if way == 5 and shape and shape[-1] and dtype != Types.DOUBLE:
        both = weight(b, dtype, (*shape[:-1], 2 * shape[-1]))
        count = 2 if b.opset >= 18 else None
        return b.pick(*b.node("Split", [both], {"axis": len(shape) - 1, "num_outputs": count}, 2))
    if way == 6 and dtype == Types.FLOAT and b.opset >= 21:
        nibbles = b.constant(noise(b.name("nibbles"), np.int8, shape), Types.INT4)
        return dequantized(b, nibbles)
    if way == 7 and b.ir_version > 3:
        x = b.input(dtype, shape)
        default = noise(x.name, helper.tensor_dtype_to_np_dtype(dtype), shape)
        b.root.graph.initializer.append(numpy_helper.from_array(default, x.name))
        return x
    b.tensors.append(stored(b, dtype, shape))  # from where a second reader may take it
    return b.tensors[-1]


def operand(b, dtype, shape, home=None, constant=0.4):
    """A tensor that exists, a weight, or a new input that arrives by way of a Transpose."""
    shape = tuple(shape)
    if b.chance(0.4):
        alike = [t for t in b.tensors if t.dtype == dtype and t.rank == len(shape)]
        if same := [t for t in alike if t.shape == shape]:
            return b.pick(*same)
        if turned := [t for t in alike if sorted(map(str, t.shape)) == sorted(map(str, shape))]:
            other, order = b.pick(*turned), argsort(argsort(list(map(str, shape))))
            return transpose(b, other, [argsort(list(map(str, other.shape)))[i] for i in order])
    if all(isinstance(dim, int) for dim in shape) and b.chance(constant):
        return weight(b, dtype, shape)
    if home is None or b.chance(0.1):
        home = permutation(b, len(shape))
    return away(b, fed, dtype, shape, home)


def fitted(b, x, *shape):
    """`x` if it has this shape, or else an operand that has. None stands for a dim of `x`."""
    fitting = [dim for dim in x.shape if 0 < at(dim, 0) < 10]
    spare = iter([*fitting, 2, 3, 4])
    shape = tuple(next(spare) if dim is None else dim for dim in shape)
    if shape == x.shape:
        return x
    b.loose += [x] * b.chance(0.3)
    home = range(len(shape)) if b.chance(0.6) else None
    return operand(b, Types.FLOAT, shape, home, constant=0.02)


def partner(b, x, dtype=None, shape=None):
    """An operand that broadcasts to `x`, or to `shape` with the axes of `x`."""
    shape, first = list(x.shape if shape is None else shape), 0
    if b.chance(0.6):
        first = b.rng.randint(0, len(shape)) if b.chance(0.5) else 0
        shape = [dim if b.chance(0.6) else 1 for dim in shape]
        if b.chance(0.2):  # a dynamic dim that turns out to be 1 in some trial
            shape = [d if isinstance(d, int) else (d[0], 1, *d[2:]) for d in shape]
    return operand(b, dtype or x.dtype, shape[first:], x.home[first:])


def argument(b, numbers, dtype=Types.INT64):
    """Axes, pads and the like: mostly a constant, and at times an input."""
    if b.chance(0.12):
        array = np.array(numbers, helper.tensor_dtype_to_np_dtype(dtype))
        return b.input(dtype, array.shape, array)
    return b.constant(numbers, dtype)


def with_axes(b, op, x, axes, **attributes):
    """An op that takes its axes as an attribute or an input, whichever the opset wants."""
    require(schema_of(op, b.opset))
    if "axes" in schema_of(op, b.opset).attributes:
        return b.op(op, x, axes=axes or None, **attributes)
    return b.op(op, x, None if axes is None else argument(b, axes), **attributes)


def any_axis(b, rank):
    return b.pick(*range(rank))


def some_axes(b, rank):
    require(rank)
    return b.rng.sample(range(rank), b.rng.randint(1, min(rank, 3)))


def spelled(b, axis, rank):
    """An axis, counted from either end."""
    return axis - rank if b.opset >= 11 and b.chance(0.35) else axis


def with_dim(shape, axis, dim):
    return (*shape[:axis], dim, *shape[axis + 1 :])


def cast(b, x, dtype):
    if x.dtype == dtype:
        return x
    require(Types.STRING not in (x.dtype, dtype) or x.dtype in INTEGERS)
    if x.dtype in FLOATS and dtype in INTEGERS:  # out of range, the result is undefined
        x = clipped(b, x, 0, 100)
    return b.op("Cast", x, to=dtype, like=replace(x, dtype=dtype))


def typed_for(b, x, op, among=None):
    """`x`, cast if need be to a type that `op` takes."""
    allowed = [dtype for dtype in input_types(op, b.opset) if not among or dtype in among]
    require(allowed)
    return x if x.dtype in allowed else cast(b, x, allowed[0])


def clipped(b, x, low, high):
    x = typed_for(b, x, "Clip")
    if b.opset < 11:
        return b.op("Clip", x, min=float(low), max=float(high), like=x)
    return b.op("Clip", x, b.constant(low, x.dtype), b.constant(high, x.dtype), like=x)


def quantization(b, x, dtype):
    """A scale, a zero point and attributes: per tensor, per axis or blocked."""
    shape, attributes = (), {}
    if x.rank > 1 and b.opset < 13 and isinstance(x.shape[1], int) and x.shape[1] and b.chance(0.1):
        shape = (x.shape[1],)  # onnxruntime takes this, though the standard does not
    elif b.opset >= 21 and dtype == Types.INT8 and b.chance(0.1):
        attributes = {"output_dtype": dtype}
    elif x.rank and b.opset >= 13 and b.chance(0.5):
        axis = any_axis(b, x.rank)
        shape, attributes = (x.shape[axis],), {"axis": spelled(b, axis, x.rank)}
        if attributes["axis"] == 1 and b.chance(0.5):
            attributes = {}
        if b.opset >= 21 and b.chance(0.4):
            attributes["block_size"] = 2
            shape = with_dim(x.shape, axis, each(lambda size: (size + 1) // 2, x.shape[axis]))
        if not all(isinstance(dim, int) and dim for dim in shape):
            shape, attributes = (), {}
    steps = noise(b.name("scale"), np.uint8, shape)
    zero = b.constant(steps % 4, dtype) if dtype != Types.UINT8 or b.chance(0.7) else None
    return b.constant(2.0 ** -(steps % 3 + 1.0), Types.FLOAT), zero, attributes


def dequantized(b, x, parameters=None, domain=""):
    scale, zero, attributes = parameters or quantization(b, x, x.dtype)
    attributes = {name: item for name, item in attributes.items() if name != "output_dtype"}
    like = replace(x, dtype=Types.FLOAT)
    return b.op(domain + "DequantizeLinear", x, scale, zero, like=like, **attributes)


def _measured(b, dim, x):
    """A vector of one entry that holds a dynamic dim, read off `x` or an earlier tensor."""
    holders = [t for t in b.tensors if dim in t.shape]
    holder = x if dim in x.shape and (not holders or b.chance(0.6)) else b.pick(*holders)
    axis, way = holder.shape.index(dim), b.rng.randrange(4)
    if way == 0 and b.opset >= 15:
        return b.op("Shape", holder, start=axis, end=axis + 1)
    shape = b.op("Shape", holder)
    if way == 1 and b.opset >= 10:
        if b.chance(0.5):  # as TensorFlow has it
            shape = cast(b, cast(b, shape, Types.INT32), Types.INT64)
        return b.op("Slice", shape, b.constant([axis]), b.constant([axis + 1]))
    if way == 2:
        return with_axes(b, "Unsqueeze", b.op("Gather", shape, b.constant(axis)), [0])
    return b.op("Gather", shape, b.constant([axis]))


def _computed(b, dim, x):
    if dim in x.shape or any(dim in t.shape for t in b.tensors):
        return _measured(b, dim, x)
    dynamic = [(axis, size) for axis, size in enumerate(x.shape) if not isinstance(size, int)]
    for axis, known in dynamic:
        for other in (*x.shape[:axis], *x.shape[axis + 1 :], 2, 3, 4):
            ops = {"Mul": mul, "Add": add} | ({"Div": floordiv} if np.min(other) else {})
            for op, function in ops.items():
                if each(function, known, other) == dim:
                    return b.op(op, _measured(b, known, x), sizes(b, [other], x))
    raise Unfit


def sizes(b, dims, x):
    """An int64 vector of `dims`, of which the dynamic ones are computed from shapes."""
    if all(isinstance(dim, int) for dim in dims):
        return b.constant(dims, Types.INT64)
    whole = [t for t in (x, *b.tensors) if t.shape == tuple(dims)]
    if whole and b.chance(0.6):
        vector = b.op("Shape", b.pick(*whole))
    else:
        parts = [b.constant([d]) if isinstance(d, int) else _computed(b, d, x) for d in dims]
        vector = b.op("Concat", *parts, axis=0)
    values = (np.array([at(dim, trial) for dim in dims], np.int64) for trial in b.trials)
    return replace(vector, values=tuple(values))


def _filled(shape):
    return math.prod(filter(None, shape))


def _means_what_it_says(had, has, target):
    """With allowzero, onnxruntime works a -1 beside a 0 out from the other sizes, which the
    standard forbids."""
    zeros = [axis for axis, size in enumerate(has) if size == 0 and target[axis] != -1]
    alike = _filled(had) == _filled(has)
    return not zeros or -1 not in target or (alike and len(zeros) == has.count(0))


def reshape(b, x, shape):
    """A Reshape whose target may hold a 0, a -1 and computed dims."""
    literal = b.opset >= 14 and b.chance(0.25)
    target = [
        0 if not literal and x.shape[axis : axis + 1] == (dim,) and b.chance(0.4) else dim
        for axis, dim in enumerate(shape)
    ]
    dynamic = [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]
    if shape and 0 not in shape and b.chance(0.5):
        target[b.pick(*dynamic or range(len(shape)))] = -1
    for trial in b.trials:
        had, has = x.shape_at(trial), [at(dim, trial) for dim in shape]
        require(trial or _filled(had) == _filled(has))  # or it would fit only by being empty
        if literal and 0 in had and not _means_what_it_says(had, has, target):
            b.give_up(trial)
    like = replace(x, shape=tuple(shape))
    return b.op("Reshape", x, sizes(b, target, x), allowzero=int(literal) or None, like=like)

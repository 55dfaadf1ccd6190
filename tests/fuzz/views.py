"""Transposes and Reshapes, alone or round other steps. `inner` adds those steps to a tensor."""

from dataclasses import replace
from operator import floordiv, mod, mul

from onnx import TensorProto as Types

from .builder import each, require
from .generators import generates
from .operands import (
    any_axis,
    argsort,
    cast,
    dequantized,
    go_home,
    partner,
    permutation,
    reshape,
    sizes,
    spelled,
    transpose,
    typed_for,
    with_axes,
    with_dim,
)
from .pointwise_ops import quantized


def divides(factor, dim):
    return each(bool, factor) is True and each(mod, dim, factor) == 0


def split_axis(b, x, axis, factor, outer=False):
    require(axis < x.rank and divides(factor, x.shape[axis]))
    parts = [each(floordiv, x.shape[axis], factor), factor][:: -1 if outer else 1]
    y = reshape(b, x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))
    return replace(y, home=(*x.home[: axis + 1], *x.home[axis:]))


def merge_axes(b, x, axis):
    require(0 <= axis < x.rank - 1)
    merged = each(mul, *x.shape[axis : axis + 2])
    y = reshape(b, x, (*x.shape[:axis], merged, *x.shape[axis + 2 :]))
    return replace(y, home=(*x.home[: axis + 1], *x.home[axis + 2 :]))


@generates("Reshape")
def copying_reshape(b, x, op):
    """It merges two dynamic axes behind a third, so a computed 0 may copy another dim."""
    dynamic = [not isinstance(dim, int) for dim in x.shape]
    axis = b.pick(*(a for a in range(1, x.rank - 1) if dynamic[0] and any(dynamic[a : a + 2])))
    shape = (*x.shape[:axis], each(mul, *x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    y = b.op(op, x, sizes(b, shape, x), like=replace(x, shape=shape))
    return replace(y, home=(*x.home[: axis + 1], *x.home[axis + 2 :]))


def _divisible(b, x):
    pairs = [(a, f) for a, dim in enumerate(x.shape) for f in (2, 3) if divides(f, dim)]
    return b.pick(*[(a, f) for a, f in pairs if x.shape[a] != f] or pairs)


def _shuffle(b, x, axis, factor, outer):
    y = split_axis(b, x, axis, factor, outer)
    perm = [*range(axis), axis + 1, axis, *range(axis + 2, y.rank)]
    return merge_axes(b, transpose(b, y, perm), axis)


def transposed(b, x, inner):
    return go_home(b, inner(b, transpose(b, x, permutation(b, x.rank))))


def turned(b, x, inner):
    return transpose(b, x, permutation(b, x.rank))


def merged(b, x, inner):
    """As feature maps become tokens, and tokens feature maps again."""
    axis = any_axis(b, x.rank - 1)
    y = inner(b, merge_axes(b, x, axis))
    return b.attempt(split_axis, y, axis, x.shape[axis + 1]) or y


def split(b, x, inner):
    """As channels become attention heads, and heads channels again."""
    axis, factor = _divisible(b, x)
    y = split_axis(b, x, axis, factor, b.chance(0.5))
    perm = permutation(b, y.rank) if b.chance(0.6) else None
    y = inner(b, transpose(b, y, perm) if perm else y)
    if perm and y.rank == len(perm) and b.chance(0.8):
        y = transpose(b, y, argsort(perm))
    return b.attempt(merge_axes, y, axis) or y


def shuffled(b, x, inner):
    """A channel shuffle, which may be undone."""
    axis, factor = (1, 2) if x.rank > 2 and x.shape[1] in (4, 6, 8) else _divisible(b, x)
    outer = b.chance(0.5)
    y = inner(b, _shuffle(b, x, axis, factor, outer))
    return (b.chance(0.6) and b.attempt(_shuffle, y, axis, factor, not outer)) or y


def pixel_shuffled(b, x, inner):
    """DepthToSpace or SpaceToDepth, as exporters spell them."""
    require(x.rank == 4)
    if b.chance(0.5):
        if crd := b.chance(0.5):
            y = split_axis(b, split_axis(b, x, 1, 2), 1, 2)
        else:
            y = split_axis(b, split_axis(b, x, 1, 2, True), 2, 2, True)
        y = transpose(b, y, [0, 1, 4, 2, 5, 3] if crd else [0, 3, 4, 1, 5, 2])
        return merge_axes(b, merge_axes(b, y, 4), 2)
    y = split_axis(b, split_axis(b, x, 3, 2), 2, 2)
    y = transpose(b, y, b.pick([0, 3, 5, 1, 2, 4], [0, 1, 3, 5, 2, 4]))
    return merge_axes(b, merge_axes(b, y, 1), 1)


def regrouped(b, x, inner):
    """A Reshape that cuts across the axes."""
    return reshape(b, x, b.rng.sample(x.shape, x.rank))


def flattened(b, x, inner):
    return b.op("Flatten", x, axis=spelled(b, any_axis(b, x.rank), x.rank))


def unsqueezed(b, x, inner):
    axis = any_axis(b, x.rank + 1)
    y = inner(b, with_axes(b, "Unsqueeze", x, [spelled(b, axis, x.rank + 1)]))
    return b.attempt(squeezed, y, inner) or y


def squeezed(b, x, inner):
    axis = b.pick(*(axis for axis, dim in enumerate(x.shape) if dim == 1))
    return with_axes(b, "Squeeze", x, None if b.chance(0.1) else [spelled(b, axis, x.rank)])


def grouped(b, x, inner):
    """A DequantizeLinear, op, QuantizeLinear group."""
    require(b.opset >= 10)
    y = inner(b, dequantized(b, *quantized(b, x)))
    return dequantized(b, *quantized(b, y))


def residual(b, x, inner):
    x = typed_for(b, x, "Add")
    y = inner(b, x)
    return b.op("Add", y, x) if (y.dtype, y.shape) == (x.dtype, x.shape) else y


def forked(b, x, inner):
    b.loose.append(inner(b, x))
    return x


def joined(b, x, inner):
    """Several readers of one tensor, each in a layout of its own."""
    x = typed_for(b, x, "Add")
    results = [transposed(b, x, inner) for _ in range(b.pick(2, 3))]
    total = go_home(b, x)
    for y in results:
        if (y.dtype, y.shape) == (total.dtype, total.shape):
            total = b.op("Add", total, y)
        else:
            b.loose.append(y)
    return total


def _arithmetic(b, x):
    """A vector of one entry, worked out from the sizes of `x`."""
    result = sizes(b, [b.pick(*x.shape)], x)
    for _ in range(b.pick(0, 1, 2, 3, 4)):
        op = b.pick("Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal")
        if op in ("Div", "Mod"):
            result = b.op(op, result, b.constant([b.pick(2, 3, 4, -2)]))
            continue
        pair = b.rng.sample([result, sizes(b, [b.pick(*x.shape, 1, 2, 4, -1)], x)], 2)
        result = b.op(op, *pair)
        if op == "Equal":
            result = b.op("Where", result, b.constant([7]), pair[0])
    return result


def measured(b, x, inner):
    """A shape that is itself a result, or enters the arithmetic."""
    require(b.opset >= 12)
    if b.chance(0.5):
        b.loose.append(b.op(b.pick("Shape", "Size"), x) if b.chance(0.4) else _arithmetic(b, x))
        return x
    x = cast(b, x, Types.FLOAT)
    return b.op("Add", b.op("Add", x, cast(b, _arithmetic(b, x), Types.FLOAT)), partner(b, x))


def windowed(b, x, inner):
    """Pads an axis to a multiple of 2, cuts it into windows, and undoes both, as Swin does."""
    require(b.opset >= 11)
    x, axis, two = typed_for(b, x, "Pad"), any_axis(b, x.rank), b.constant([2])
    size = sizes(b, [x.shape[axis]], x)
    amount = b.op("Mod", b.op("Sub", two, b.op("Mod", size, two)), two)
    before, after = (b.constant([0] * n, Types.INT64) for n in (x.rank + axis, x.rank - axis - 1))
    like = replace(x, shape=with_dim(x.shape, axis, each(lambda n: n + n % 2, x.shape[axis])))
    y = b.op("Pad", x, b.op("Concat", before, amount, after, axis=0), like=like)
    y = transposed(b, split_axis(b, y, axis, 2), inner)
    y = b.attempt(merge_axes, y, axis) or y
    require(axis < y.rank)
    return b.op("Slice", y, b.constant([0]), size, b.constant([axis]))


def listed(b, x, inner):
    """Into a sequence and out again, which no layout passes."""
    require(b.opset >= 11)
    sequence = b.op("SequenceConstruct", x, x, like=x)
    b.tensors.remove(sequence)
    y = b.op("SequenceAt", sequence, b.constant(1), like=x)
    return replace(y, home=x.home, noisy=x.noisy)


def copied(b, x, inner):
    return b.op("Identity", x)


MOVES = (
    *(turned, turned, merged, split, shuffled),
    *(pixel_shuffled, regrouped, flattened, unsqueezed, squeezed),
)
VIEWS = (
    *MOVES,
    *(transposed, transposed, merged, split, shuffled, grouped, grouped),
    *(residual, joined, forked, measured, windowed, listed, copied),
)

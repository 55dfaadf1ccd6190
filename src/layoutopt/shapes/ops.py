"""The output shapes of each op. An op that is not here is left to ``onnx.shape_inference``."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce

from layoutopt.ir import families
from layoutopt.ir.dims import (
    Dim,
    Shape,
    as_size,
    broadcast,
    floordiv,
    minimum,
    never_negative,
    nominal,
    numel,
    opaque,
    static,
    symbol,
)
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import (
    Unknown,
    axes_or_all,
    axis_of,
    einsum_terms,
    input_shape,
    integers,
    matrix_operands,
    numbers,
    operand,
    perm_of,
    reduced_axes,
    slice_ranges,
    wrap_axes,
    wrap_axis,
)
from layoutopt.shapes import windows

ShapeFunction = Callable[[Node, Facts], Shape | list[Shape]]
"""Gives the first output's shape or a list for all outputs, or raises `Unknown`."""

TO_THE_END = 1_000_000_000
"""A Slice bound this large is taken to reach the end of a dynamic axis, as converters mean it."""

_EXACT_FLOAT = 1024
"""Whole numbers up to this size add up exactly in float16 and wider types."""


def unknown_dims(rank: int) -> Shape:
    return tuple(symbol() for _ in range(rank))


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    return reduce(_broadcast_pair, shapes)


def _broadcast_pair(left: Shape, right: Shape) -> Shape:
    if left == right or not right:
        return left
    if len(left) < len(right):
        left, right = right, left
    lead = len(left) - len(right)
    for a, b in zip(left[lead:], right):
        if a != b and 1 not in (a, b) and isinstance(a, int) and isinstance(b, int):
            raise Unknown("its operands do not broadcast")
    return (*left[:lead], *map(broadcast, left[lead:], right))


def same(node: Node, facts: Facts) -> Shape:
    return input_shape(node)


def elementwise(node: Node, facts: Facts) -> Shape:
    indexes = families.QUANTIZED_BROADCASTING.get(node.op) or range(max(len(node.inputs), 1))
    return broadcast_shapes(input_shape(node, index) for index in indexes)


def _transpose(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    return tuple(shape[axis] for axis in perm_of(node, len(shape)))


def _reshape(node: Node, facts: Facts) -> Shape:
    source, target = operand(node, 0).shape, numbers(node, "shape", 1) or []
    dims: list[Dim] = []
    for axis, dim in enumerate(target):
        if dim == 0 and not node.attribute("allowzero", 0):
            dim = source[axis] if source and axis < len(source) else symbol()
        dims.append(dim if dim == -1 or never_negative(dim) else symbol())
    if dims.count(-1) > 1:
        raise Unknown("its shape has more than one -1")
    if -1 in dims:
        rest = numel(dim for dim in dims if dim != -1)
        if not node.attribute("allowzero", 0):  # with it, onnxruntime takes a -1 beside a 0
            facts.rule_out_zero(rest)
        dims[dims.index(-1)] = symbol() if source is None else facts.quotient(numel(source), rest)
    elif source is not None:
        facts.equate(numel(source), numel(dims))
    return tuple(dims)


def _flatten(node: Node, facts: Facts) -> Shape:
    shape = operand(node, 0).shape
    if shape is None:
        return unknown_dims(2)
    axis = node.attribute("axis", 1)
    return numel(shape[:axis]), numel(shape[axis:])


def _squeeze(node: Node, facts: Facts) -> Shape:
    shape, axes = input_shape(node), integers(node, "axes", 1)
    if axes == [] or (axes is None and static(shape) is None):
        raise Unknown("which axes it drops is not known")
    if axes is None:
        return tuple(dim for dim in shape if dim != 1)
    axes = wrap_axes(axes, len(shape))
    for axis in axes:
        facts.equate(shape[axis], 1)
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def _unsqueeze(node: Node, facts: Facts) -> Shape:
    shape, axes = input_shape(node), integers(node, "axes", 1) or []
    rank, dims = len(shape) + len(axes), iter(shape)
    axes = wrap_axes(axes, rank)
    return tuple(1 if axis in axes else next(dims) for axis in range(rank))


def _concat(node: Node, facts: Facts) -> Shape:
    values = node.inputs if node.op == "Concat" else node.inputs[2::3]
    shapes = [value.shape for value in values if value and value.shape is not None]
    if len(set(map(len, shapes))) != 1:
        raise Unknown("the rank of its operands is not known")
    axis = axis_of(node, 0, len(shapes[0]))
    total = sum(shape[axis] for shape in shapes) if len(shapes) == len(values) else symbol()
    filled = [shape for shape in shapes if 0 not in shape] or shapes[:1]
    return tuple(
        as_size(total) if index == axis else reduce(facts.equate, dims)
        for index, dims in enumerate(zip(*filled))
    )


def _split(node: Node, facts: Facts) -> list[Shape]:
    shape, count = input_shape(node), len(node.outputs)
    axis = axis_of(node, 0, len(shape))
    given = node.input(1)
    if given and given.data is None:
        sizes: Iterable[Dim] = unknown_dims(count)
    elif listed := numbers(node, "split", 1):
        sizes = map(as_size, listed)
    elif node.opset < 18:
        sizes = [facts.quotient(shape[axis], count)] * count
    else:
        chunk = floordiv(shape[axis] + count - 1, count)
        sizes = [*[chunk] * (count - 1), as_size(shape[axis] - chunk * (count - 1))]
    return [replaced(shape, axis, size) for size in sizes]


def _slice(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    for axis, start, end, step in slice_ranges(node, len(shape)):
        shape = replaced(shape, axis, _slice_length(shape[axis], start, end, step))
    return shape


def clamped_range(size: int, start: int, end: int, step: int) -> range:
    """The indexes that a Slice takes along an axis of known size."""
    if step == 0 or (step < 0 and end >= 2**31 - 1):  # runtimes disagree on the second
        raise Unknown("its step or end is out of range")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if plain := static((size, start, end, step)):
        return len(clamped_range(*plain))
    if step == -1 and start == -1 and isinstance(end, int) and end <= -TO_THE_END:
        return size

    def position(bound: Dim) -> Dim | None:
        if isinstance(bound, int) and abs(bound) >= TO_THE_END:
            return size if bound > 0 else 0
        if never_negative(bound):
            return minimum(size, bound)
        return as_size(size - minimum(size, -bound)) if isinstance(bound, int) else None

    if isinstance(step, int) and step > 0:
        first, last = position(start), position(end)
        if first is not None and last is not None:
            length = last - first
            if first == 0 or last == size or never_negative(length):
                return as_size(floordiv(as_size(length) + step - 1, step))
    return opaque("slice", (size, start, end, step), nominal(size))


def _pad(node: Node, facts: Facts) -> Shape:
    shape, pads = input_shape(node), numbers(node, "pads", 1) or []
    axes = axes_or_all(integers(node, "axes", 3), len(shape))
    if len(pads) != 2 * len(axes):
        raise Unknown("its pads do not fit its rank")
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        shape = replaced(shape, axis, as_size(shape[axis] + before + after))
    return shape


def _tile(node: Node, facts: Facts) -> Shape:
    shape, repeats = input_shape(node), numbers(node, "repeats", 1) or []
    if len(repeats) != len(shape):
        raise Unknown("its repeats do not fit its rank")
    return tuple(dim * as_size(count) for dim, count in zip(shape, repeats))


def _expand(node: Node, facts: Facts) -> Shape:
    target = tuple(map(as_size, numbers(node, "shape", 1) or []))
    return broadcast_shapes([input_shape(node), target])


def _constant_of_shape(node: Node, facts: Facts) -> Shape:
    return tuple(map(as_size, numbers(node, "shape", 0) or []))


def _shape(node: Node, facts: Facts) -> Shape:
    shape = operand(node, 0).shape
    if shape is None:
        return unknown_dims(1)
    return (len(shape[node.attribute("start") : node.attribute("end")]),)


def _range(node: Node, facts: Facts) -> Shape:
    data = [operand(node, index).data for index in range(3)]
    bounds = [item.item() for item in data if item is not None and item.size == 1]
    bounds = [
        int(bound) if isinstance(bound, float) else bound
        for bound in bounds
        if not isinstance(bound, float) or (bound.is_integer() and abs(bound) <= _EXACT_FLOAT)
    ]
    if len(bounds) == 3:
        start, limit, step = bounds
        if static(bounds) and step:
            return (max(-((start - limit) // step), 0),)
        if step == 1 and never_negative(limit - start):
            return (limit - start,)
    return unknown_dims(1)


def _gather(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    axis = axis_of(node, 0, len(shape))
    return (*shape[:axis], *input_shape(node, 1), *shape[axis + 1 :])


def _collapsed(node: Node, shape: Shape, axes: list[int]) -> Shape:
    if node.attribute("keepdims", 1):
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape))
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def _reduce(node: Node, facts: Facts) -> Shape:
    shape, axes = input_shape(node), node.input(1)
    if axes and (axes.data is None or static(axes.data.flat) is None):
        if node.attribute("keepdims", 1):
            return unknown_dims(len(shape))
        raise Unknown("its axes input is not a constant")
    return _collapsed(node, shape, reduced_axes(node, len(shape)))


def _arg_reduce(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    return _collapsed(node, shape, [axis_of(node, 0, len(shape))])


def _top_k(node: Node, facts: Facts) -> list[Shape]:
    shape = input_shape(node)
    (count,) = numbers(node, "k", 1) or [symbol()]
    return [replaced(shape, axis_of(node, -1, len(shape)), as_size(count))] * 2


def _matmul(node: Node, facts: Facts) -> Shape:
    a, b = (input_shape(node, index) for index in matrix_operands(node))
    if not a or not b:
        raise Unknown("an operand is a scalar")
    facts.equate(a[-1], b[-2] if len(b) > 1 else b[0])
    return (*broadcast_shapes([a[:-2], b[:-2]]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _gemm(node: Node, facts: Facts) -> Shape:
    a, b = operand(node, 0).shape, input_shape(node, matrix_operands(node)[1])
    if a is None and node.opset < 29:
        a = unknown_dims(2)
    if not a or len(b) != 2:
        raise Unknown("its operands are not matrices")
    if node.attribute("transA", 0):
        a = (*a[:-2], *a[:-3:-1])
    inner, columns = b[::-1] if node.attribute("transB", 0) else b
    facts.equate(a[-1], inner)
    return (*a[:-1], columns)


def _einsum(node: Node, facts: Facts) -> Shape:
    inputs, output = einsum_terms(node)
    sizes: dict[str, Dim] = {}
    for index, term in enumerate(inputs):
        for label, dim in zip(term, input_shape(node, index)):
            sizes[label] = broadcast(sizes.get(label, 1), dim)
    return tuple(sizes[label] for label in output)


def _layer_norm(node: Node, facts: Facts) -> list[Shape]:
    shape = input_shape(node)
    axis = axis_of(node, -1, len(shape))
    statistics = (*shape[:axis], *[1] * (len(shape) - axis))
    return [shape, statistics, statistics]


def _block_move(node: Node, facts: Facts) -> Shape:
    shape, block = input_shape(node), node.attribute("blocksize", 0)
    if len(shape) != 4 or block < 1:
        raise Unknown("its input is not an image")
    n, c, h, w = shape
    if node.op == "DepthToSpace":
        return n, facts.quotient(c, block * block), h * block, w * block
    h = facts.quotient(h, block)
    return n, c * block * block, h, facts.quotient(facts.resolve(w), block)


def _one_hot(node: Node, facts: Facts) -> Shape:
    shape, depth = input_shape(node), operand(node, 1).data
    size = symbol() if depth is None or depth.size != 1 else depth.item()
    axis = wrap_axis(node.attribute("axis", -1), len(shape) + 1)
    return (*shape[:axis], int(size) if isinstance(size, float) else as_size(size), *shape[axis:])


_SAME = """
    BatchNormalization CumProd CumSum GroupNormalization InstanceNormalization LRN LogCumSumExp
    LpNormalization MeanVarianceNormalization RMSNormalization ReverseSequence Scatter
    ScatterElements ScatterND Trilu com.microsoft.QLinearSoftmax
    com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization
"""

SHAPES: dict[str, ShapeFunction] = {
    **dict.fromkeys(_SAME.split(), same),
    **dict.fromkeys(families.ACTIVATIONS | families.CONVERSIONS | families.SOFTMAXES, same),
    **dict.fromkeys(families.QUANTIZE | families.DEQUANTIZE | families.BIASED_ACTIVATIONS, same),
    **dict.fromkeys([*families.BROADCASTING, *families.QUANTIZED_BROADCASTING], elementwise),
    **dict.fromkeys(families.REDUCTIONS, _reduce),
    **dict.fromkeys(families.POOLS, windows.pool),
    **dict.fromkeys(families.GLOBAL_POOLS, windows.global_pool),
    **dict.fromkeys(["ArgMax", "ArgMin"], _arg_reduce),
    **dict.fromkeys(["Concat", "com.microsoft.QLinearConcat"], _concat),
    **dict.fromkeys(["Conv", "ConvInteger", "QLinearConv"], windows.conv),
    "com.microsoft.FusedConv": windows.conv,
    **dict.fromkeys(["com.microsoft.FusedGemm", "com.microsoft.QGemm"], _gemm),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _block_move),
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul"], _matmul),
    **dict.fromkeys(["Resize", "Upsample"], windows.resize),
    "com.microsoft.QLinearAveragePool": windows.pool,
    "com.microsoft.QLinearGlobalAveragePool": windows.global_pool,
    "ConstantOfShape": _constant_of_shape,
    "ConvTranspose": windows.conv_transpose,
    "Dropout": lambda node, facts: [input_shape(node)] * 2,
    "DynamicQuantizeLinear": lambda node, facts: [input_shape(node), (), ()],
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda node, facts: input_shape(node, 1),
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda node, facts: (),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "TopK": _top_k,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}

KEEPS_RANK = frozenset({"Pad", "Resize", "Slice", "Tile", "TopK", "Upsample"})
"""Even when their arguments are not known, their outputs have the rank of their input."""

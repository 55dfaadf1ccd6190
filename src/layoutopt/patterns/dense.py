"""Patterns in which the weights of a dense layer take over a reordering of its input or output."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Shape, divide, numel, static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import axis_of, input_shape, operand, shape_of
from layoutopt.ir.orders import (
    Factor,
    Layout,
    Move,
    Order,
    between,
    dims_of,
    finest_move,
    loops_by_axis,
)
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.ops.slicing import clamped_range, slice_ranges
from layoutopt.patterns.matching import (
    SAME_OPS,
    Site,
    contents,
    has_contents,
    is_quantized,
    pattern,
    scalar,
)
from layoutopt.rules.choices import Argument, Out, Recipe, Step, itself
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.shapes import replaced

_ACTIVATIONS = [op for op, family in OPS.items() if family.activation and "." not in op]
_FEW_ROWS = 48
_VIEWS = ("Flatten", "Identity", "Reshape", "Transpose")


@pattern("Gemm MatMul", SAME_OPS, after="Concat")
def _joined_features(node: Node, site: Site) -> Recipe | None:
    """Flatten, Concat, dense: each part stays as it was written, and the weight's rows move."""
    data, weight = operand(node, 0), operand(node, 1)
    source, after = _behind(data, site)
    join = site.writer(source, "Concat")
    if not join or len(shape_of(data)) != 2 or axis_of(join, 0, 2) != 1 or node.attribute("transA"):
        return None
    if len(shape_of(weight)) != 2 or not has_contents(weight) or not site.is_private(weight):
        return None
    writer, parts, rows, offset = StepWriter(node), list[Argument](), [], 0
    for part in join.reads():
        batch, width = shape_of(part)
        if not isinstance(width, int):
            return None
        stage, steps = _behind(part, site, *_VIEWS)
        if (positions := _positions(part, stage, site)) is None:
            stage, steps, positions = part, [], np.arange(width)
        active = _activated(writer, stage, stage.shape, steps)
        parts.append(writer.reshaped(active, stage.shape, (batch, width)))
        rows.append(offset + np.argsort(positions))
        offset += width
    if not writer.steps and all(a is b for a, b in zip(parts, join.inputs)):
        return None
    moved = np.take(contents(weight), np.concatenate(rows), 1 if node.attribute("transB") else 0)
    joined = _activated(writer, writer.add("Concat", *parts, axis=1), data.shape, after)
    return [*writer.steps, itself(node, {0: joined, 1: moved})]


def _behind(value: Value, site: Site, *views: str) -> tuple[Value, list[Node]]:
    """The tensor that activations and these views make `value` of, and the activations in turn."""
    activations: list[Node] = []
    while node := site.writer(value, *views, *_ACTIVATIONS):
        value = operand(node, 0)
        activations[:0] = [node] * (node.op not in views)
    return value, activations


def _activated(
    writer: StepWriter, data: Argument, shape: Shape | None, nodes: list[Node]
) -> Argument:
    for node in nodes:
        data = writer.add(node.op, data, *node.inputs[1:], shape=shape, **node.attributes())
    return data


def _positions(part: Value, value: Value, site: Site) -> Array | None:
    """Where each column of a matrix lies in the tensor that it is a view of."""
    near, far = (site.stripped.aliases.get(each) for each in (part, value))
    if not near or not far or near.source is not far.source:
        return None
    order, width = between(far.order, near.order), shape_of(part)[1]
    if not order or not isinstance(width, int) or not width:
        return None
    axes = loops_by_axis(Layout(order, dims_of(part)))
    sizes, steps = (static(loop[i] for loop in axes[1]) if axes else None for i in (0, 1))
    if not axes or axes[0] not in ((), ((dims_of(part)[0], width),)) or not sizes or not steps:
        return None
    positions: Array = np.tensordot(steps, np.indices(sizes), 1).ravel()
    return positions


@pattern("Gather Slice Split", "split-projection")
def _fused_projection(node: Node, site: Site) -> Recipe | None:
    """Each part that is cut from a projection gets one of its own, and so its own layout."""
    data = operand(node, 0)
    alias, cutters = site.stripped.aliases.get(data), list(dict.fromkeys(site.readers[data]))
    if node is not cutters[0] or not alias or not site.is_private(data, len(cutters)):
        return None
    projected = data
    while view := site.writer(
        projected, "Identity", "Reshape", "Transpose", shared=projected is data
    ):
        projected = operand(view, 0)
    if (
        projected is not alias.source.value
        or (projection := _projection(projected, site, projected is data)) is None
    ):
        return None
    cuts = [
        _ranges(each) if site.may_change(each) and each.input(0) is data else None
        for each in cutters
    ]
    loops = loops_by_axis(Layout(alias.order, dims_of(data)))
    if not all(cuts) or loops is None or len({cut[0] for cut in cuts if cut}) != 1 or not cuts[0]:
        return None
    axis, columns = cuts[0][0], shape_of(projected)[-1]
    spans = sorted((span for cut in cuts if cut for span in cut[1]), key=lambda span: span.start)
    whole_once = [index for span in spans for index in span] == list(range(spans[-1].stop))
    if len(loops[axis]) != 1 or not whole_once or len(spans) < 2 or not all(spans):
        return None
    size, stride = loops[axis][0]
    if size != spans[-1].stop or not isinstance(stride, int) or not isinstance(columns, int):
        return None
    if columns % (spans[-1].stop * stride):
        return None
    factors = tuple(loop for each in loops for loop in each)
    places = np.arange(columns) // stride % spans[-1].stop  # of each column, along the cut axis
    for cutter, cut in zip(cutters, cuts):
        site.others[cutter] = recipe = Recipe()
        for index, span in enumerate(cut[1] if cut else ()):
            part = np.flatnonzero(np.isin(places, span))
            recipe += _part(projection, part, factors, (size, stride), cutter, index)
    return site.others.pop(node)


class _Projection(NamedTuple):
    product: Node
    weight: Array
    """With the output features on its last axis."""
    bias: Array | None


def _projection(result: Value, site: Site, shared: bool) -> _Projection | None:
    bias, node = None, result.producer
    if node and node.op == "Add" and site.writer(result, "Add", shared=shared):
        result, bias = sorted(node.reads(), key=has_contents)
        shared = False
    product = site.writer(result, "Gemm", "MatMul", shared=shared)
    if not product or is_quantized(product) or (bias and product.input(2)):
        return None
    weight, bias = operand(product, 1), bias or product.input(2)
    plain = all(
        product.attribute(name, 1.0) == 1 for name in ("alpha", "beta")
    ) and not product.attribute("transA")
    if (
        not plain
        or len(shape_of(weight)) != 2
        or not has_contents(weight)
        or not site.is_private(weight)
    ):
        return None
    if bias and not (has_contents(bias) and bias.shape == shape_of(result)[-1:]):
        return None
    array = contents(weight)
    return _Projection(
        product, array.T if product.attribute("transB") else array, contents(bias) if bias else None
    )


def _ranges(cutter: Node) -> tuple[int, list[range]] | None:
    """The axis along which a node cuts its input, and the indexes that each output takes."""
    shape = input_shape(cutter)
    if cutter.op == "Slice" and len(bounds := slice_ranges(cutter, len(shape))) == 1:
        axis, *numbers = bounds[0]
        plain = static((shape[axis], *numbers))
        return (axis, [clamped_range(*plain)]) if plain and plain[3] == 1 else None
    if cutter.op not in ("Gather", "Split"):
        return None
    axis = axis_of(cutter, 0, len(shape))
    if cutter.op == "Gather":
        index, size = scalar(operand(cutter, 1)), shape[axis]
        if index is None or not isinstance(size, int):
            return None
        start = int(index) + size * (index < 0)
        return axis, [range(start, start + 1)]
    sizes = static(shape_of(value)[axis] for value in cutter.outputs)
    ends = np.cumsum(sizes).tolist() if sizes else []
    return (axis, [range(a, b) for a, b in pairwise((0, *ends))]) if sizes else None


def _part(
    projection: _Projection, columns: Array, factors: Order, cut: Factor, cutter: Node, index: int
) -> Recipe:
    """The steps that write one output of `cutter` from these columns of the projection."""
    data = operand(projection.product, 0)
    writer, shape = StepWriter(cutter), (*shape_of(data)[:-1], len(columns))
    result: Argument = writer.add("MatMul", data, projection.weight[:, columns], shape=shape)
    if projection.bias is not None:
        result = writer.add("Add", result, projection.bias[columns], shape=shape)
    split, perm = finest_move(factors)
    place = perm[factors.index(cut)]
    taken = divide(cut[0] * len(columns), projection.weight.shape[1])
    split = replaced(split, place, taken or 1)
    if perm != tuple(sorted(perm)):
        result, shape = writer.reshaped(result, shape, split), Move(split, perm).result
        result = writer.add("Transpose", result, perm=list(perm), shape=shape)
    return [*writer.steps, Step("Reshape", [result], [Out(index)])]


@pattern("Add", "fuse-bias", after="MatMul")
def _bias(node: Node, site: Site) -> Recipe | None:
    """A MatMul of few rows and the Add of its bias become one Gemm.

    On Qualcomm's NPU that saves traffic at 14 rows, ties at 48, and costs 2% at 128.
    """
    result = node.outputs[0]
    if (
        not result
        or not static(result.shape)
        or result.dtype != Types.FLOAT
        or len(node.inputs) != 2
    ):
        return None
    projected, bias = sorted(node.reads(), key=is_constant)
    dense = site.writer(projected, "MatMul")
    if (
        not dense
        or is_quantized(dense)
        or not is_constant(bias)
        or bias.shape != shape_of(result)[-1:]
    ):
        return None
    data, weight = dense.reads()
    if not is_constant(weight) or len(shape_of(weight)) != 2 or projected.shape != result.shape:
        return None
    writer, rows = StepWriter(node), numel(shape_of(data)[:-1])
    if not isinstance(rows, int) or rows > _FEW_ROWS:
        return None
    flat = writer.reshaped(data, data.shape, (rows, shape_of(data)[-1]))
    writer.add("Reshape", writer.add("Gemm", flat, weight, bias, shape=(rows, *bias.shape)))
    return writer.recipe()

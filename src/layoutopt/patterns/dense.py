"""Patterns in which the weights of a dense layer take over a reordering of its input or output."""

from functools import cache, partial
from itertools import pairwise

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Shape, numel, static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import axis_of, input_shape, operand, shape_of
from layoutopt.ir.orders import Layout, Move, between, dims_of, finest_move, loops_by_axis
from layoutopt.ops.constants import contents, has_contents, is_quantized, scalar
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.ops.slicing import clamped_range, slice_ranges
from layoutopt.patterns.matching import SAME_OPS, Replacement, Site, pattern, require, require_own
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Argument, Out, Recipe, Step, itself
from layoutopt.rules.shapes import replaced

_ACTIVATIONS = [op for op, family in OPS.items() if family.activation and "." not in op]
_FEW_ROWS = 48
_VIEWS = ("Flatten", "Identity", "Reshape", "Transpose")


@pattern("Gemm MatMul", SAME_OPS, after="Concat")
def _joined_features(node: Node, site: Site) -> Replacement | None:
    """Flatten, Concat, dense: each part stays as it was written, and the weight's rows move."""
    data, weight = operand(node, 0), operand(node, 1)
    source, after = _behind(data, site)
    join = site.writer(source, "Concat")
    if not join or len(shape_of(data)) != 2 or len(shape_of(weight)) != 2:
        return None
    origins = [_behind(part, site, *_VIEWS) for part in join.reads()]
    orders = [_positions(part, stage, site) for part, (stage, _) in zip(join.reads(), origins)]
    widths = static(shape_of(part, 2)[1] for part in join.reads())
    if not widths or all(each is None for each in orders) or axis_of(join, 0, 2) != 1:
        return None

    require(not node.attribute("transA"), "it reads its joined features transposed")
    require_own(weight, site)

    def recipe() -> Recipe:
        writer, parts, rows, offset = StepWriter(node), list[Argument](), [], 0
        for part, (stage, steps), positions, width in zip(join.reads(), origins, orders, widths):
            if positions is None:
                stage, steps, positions = part, [], np.arange(width)
            active = _activated(writer, stage, stage.shape, steps)
            parts.append(writer.reshaped(active, stage.shape, shape_of(part)))
            rows.append(offset + np.argsort(positions))
            offset += width
        moved = contents(weight).take(np.concatenate(rows), 1 if node.attribute("transB") else 0)
        joined = _activated(writer, writer.add("Concat", *parts, axis=1), data.shape, after)
        return [*writer.steps, itself(node, {0: joined, 1: moved})]

    return {node: recipe}


def _behind(value: Value, site: Site, *views: str) -> tuple[Value, list[Node]]:
    """The tensor that activations and these views make `value` of, and the activations in turn."""
    activations: list[Node] = []
    while node := site.writer(value, *views, *_ACTIVATIONS):
        value = operand(node, 0)
        if node.op not in views:
            activations.insert(0, node)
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
    order, width = between(far.order, near.order), shape_of(part, 2)[1]
    if not order or not isinstance(width, int) or not width:
        return None
    axes = loops_by_axis(Layout(order, dims_of(part)))
    sizes, steps = (static(loop[i] for loop in axes[1]) if axes else None for i in (0, 1))
    if not axes or axes[0] not in ((), ((dims_of(part)[0], width),)) or not sizes or not steps:
        return None
    positions: Array = np.tensordot(steps, np.indices(sizes), 1).ravel()
    return positions


@pattern("Gather Slice Split", "split-projection")
def _fused_projection(node: Node, site: Site) -> Replacement | None:
    """Each part that is cut from a projection gets one of its own, and so its own layout."""
    projected = data = operand(node, 0)
    alias, cutters = site.stripped.aliases.get(data), list(dict.fromkeys(site.readers[data]))
    if node is not cutters[0] or not alias or not site.is_private(data, len(cutters)):
        return None
    while view := site.writer(
        projected, "Identity", "Reshape", "Transpose", shared=projected is data
    ):
        projected = operand(view, 0)
    product, bias = _projection(projected, site, shared=projected is data)
    if not product or projected is not alias.source.value:
        return None
    cuts = [cut for each in cutters if (cut := _ranges(each, data, site))]
    loops = loops_by_axis(Layout(alias.order, dims_of(data)))
    if len(cuts) != len(cutters) or loops is None or len({axis for axis, _ in cuts}) != 1:
        return None
    spans = sorted((span for _, spans in cuts for span in spans), key=lambda span: span.start)
    axis, weight = cuts[0][0], operand(product, 1)
    numbers = static((*loops[axis][0], shape_of(projected)[-1])) if len(loops[axis]) == 1 else None
    if not numbers or len(spans) < 2 or not all(spans) or len(shape_of(weight)) != 2:
        return None
    size, stride, columns = numbers
    if 0 in numbers or columns % (size * stride) or not is_constant(weight):
        return None  # it cuts the rows, or is no projection

    require(not is_quantized(product), "it is quantized")
    require_own(weight, site)
    indexes = [index for span in spans for index in span]
    require(indexes == list(range(size)), "its parts overlap or leave a gap")
    scales = product.attribute("alpha", 1.0), product.attribute("beta", 1.0)
    require(scales == (1, 1) and not product.attribute("transA"), "its Gemm scales or transposes")
    is_plain = not bias or (has_contents(bias) and bias.shape == shape_of(product.output(0))[-1:])
    require(is_plain, "its bias is not a stored number for each feature")

    rows, factors = input_shape(product)[:-1], tuple(loop for each in loops for loop in each)
    stored = cache(partial(contents, weight))  # it is read once for all parts

    def recipe(cutter: Node, spans: list[range]) -> Recipe:
        matrix, steps = stored().T if product.attribute("transB") else stored(), Recipe()
        places = np.arange(columns) // stride % size  # of each column, along the cut axis
        for index, span in enumerate(spans):
            writer, part = StepWriter(cutter), np.flatnonzero(np.isin(places, span))
            shape = (*rows, len(part))
            result = writer.add("MatMul", operand(product, 0), matrix[:, part], shape=shape)
            if bias:
                result = writer.add("Add", result, contents(bias)[part], shape=shape)
            split, perm = finest_move(factors)
            split = replaced(split, perm[factors.index((size, stride))], len(span))
            moved = writer.moved(result, shape, Move(split, perm))
            steps += [*writer.steps, Step("Reshape", [moved], [Out(index)])]
        return steps

    return {cutter: partial(recipe, cutter, spans) for cutter, (_, spans) in zip(cutters, cuts)}


def _projection(result: Value, site: Site, shared: bool) -> tuple[Node | None, Value | None]:
    """The Gemm or MatMul that leads to `result`, and its one bias."""
    bias = None
    if addition := site.writer(result, "Add", shared=shared):
        (result, bias), shared = sorted(addition.reads(), key=is_constant), False
    product = site.writer(result, "Gemm", "MatMul", shared=shared)
    if not product or (bias and product.input(2)):
        return None, None
    return product, bias or product.input(2)


def _ranges(cutter: Node, data: Value, site: Site) -> tuple[int, list[range]] | None:
    """The axis along which a node cuts `data`, and the indexes that each output takes."""
    if cutter.input(0) is not data or not site.may_change(cutter):
        return None
    shape = shape_of(data)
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


@pattern("Add", "fuse-bias", after="MatMul")
def _bias(node: Node, site: Site) -> Replacement | None:
    """A MatMul of few rows and the Add of its bias become one Gemm.

    On Qualcomm's NPU that saves traffic at 14 rows, ties at 48, and costs 2% at 128.
    """
    projected, bias = sorted((operand(node, 0), operand(node, 1)), key=is_constant)
    result, dense = node.outputs[0], site.writer(projected, "MatMul")
    if not result or not dense or not is_constant(bias) or bias.shape != shape_of(result)[-1:]:
        return None
    data, weight = dense.reads()
    if not is_constant(weight) or len(shape_of(weight)) != 2 or projected.shape != result.shape:
        return None

    rows = numel(shape_of(data)[:-1])
    require(not is_quantized(dense), "it is quantized")
    require(result.dtype == Types.FLOAT, "its type is not float32")
    require(static(result.shape), "its input has dynamic dims")
    require(isinstance(rows, int) and rows <= _FEW_ROWS, f"it has more than {_FEW_ROWS} rows")

    def recipe() -> Recipe:
        writer = StepWriter(node)
        flat = writer.reshaped(data, data.shape, (rows, shape_of(data)[-1]))
        product = writer.add("Gemm", flat, weight, bias, shape=(rows, *shape_of(bias)))
        writer.add("Reshape", product)
        return writer.recipe()

    return {node: recipe}

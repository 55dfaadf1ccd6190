"""Patterns that give a dense layer another form."""

import numpy as np

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Shape, numel, static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import axis_of, input_shape, operand, shape_of
from layoutopt.ir.orders import Layout, between, dims_of, loops_by_axis
from layoutopt.ops.constants import contents, is_fixed, is_quantized
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.patterns.matching import (
    SAME_OPS,
    Replacement,
    Site,
    pattern,
    require,
    require_float,
    require_own,
)
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Argument, In, Recipe, itself

_ACTIVATIONS = [op for op, family in OPS.items() if family.activation and "." not in op]
_FEW_ROWS, _MOST_HEADS = 48, 16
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


@pattern("MatMul", "slice-heads", since=11)
def _weight_for_each_head(node: Node, site: Site) -> Replacement | None:
    """``b h t d, h d s -> b h t s`` becomes a product by one matrix for each head ``h``."""
    weight = operand(node, 1)
    *outer, heads, rows, columns = static(shape_of(weight, 3)) or (0, 0, 0)
    if heads < 2 or input_shape(node)[-3:-2] != (heads,) or not is_fixed(weight):
        return None

    require(not is_quantized(node), "it is quantized")
    require(heads <= _MOST_HEADS, f"it has more than {_MOST_HEADS} heads")
    is_shared = numel(outer) == 1 and len(outer) + 3 <= len(input_shape(node))
    require(is_shared, "its weight has a batch besides its heads")

    def recipe() -> Recipe:
        writer, products = StepWriter(node), []
        stack = writer.reshaped(In(1), weight.shape, (heads, rows, columns))
        for head in range(heads):
            matrix = writer.add("Gather", stack, np.array(head, np.int64))
            part = writer.sliced(In(0), -3, range(head, head + 1))
            products.append(writer.add("MatMul", part, matrix))
        writer.add("Concat", *products, axis=-3)
        return writer.recipe()

    return {node: recipe}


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
    require_float(dense)
    require(static(result.shape), "its input has dynamic dims")
    require(isinstance(rows, int) and rows <= _FEW_ROWS, f"it has more than {_FEW_ROWS} rows")

    def recipe() -> Recipe:
        writer = StepWriter(node)
        flat = writer.reshaped(data, data.shape, (rows, shape_of(data)[-1]))
        product = writer.add("Gemm", flat, weight, bias, shape=(rows, *shape_of(bias)))
        writer.add("Reshape", product)
        return writer.recipe()

    return {node: recipe}

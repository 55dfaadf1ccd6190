"""Ops that read or write the elements that their indices address."""

from typing import Any

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Shape
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axis_of, input_shape, operand, shape_of, wrap_axis
from layoutopt.ops.registry import AXIS_REMAPPED, Family, define, like, type_of
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, on_axis, whole
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Rule, edited
from layoutopt.rules.shapes import concrete, same


def _gather_shape(node: Node, facts: Facts) -> Shape:
    shape, is_packed = input_shape(node), node.op != "Gather"
    axis = wrap_axis(node.attribute("gather_axis" if is_packed else "axis", 0), len(shape))
    if is_packed and type_of(node) == Types.UINT8:  # each byte holds several codes
        shape = (*shape[:-1], shape[-1] * (8 // (node.attribute("bits", 4) or 8)))
    return (*shape[:axis], *input_shape(node, 1), *shape[axis + 1 :])


def _gather(node: Node, context: Context) -> Rule:
    """``a g b, i j -> a i j b``. The data's ``g`` shares a label with ``i``."""
    if operand(node, 0).dtype == Types.STRING:
        raise Unknown("onnxruntime gathers strings rightly along the last axis only")
    rank, count = len(input_shape(node)), len(input_shape(node, 1))
    axis, width = axis_of(node, 0, rank), max(count, 1)
    picks = list(range(axis, axis + count))
    after = range(axis + width, rank + width - 1)
    inputs = {0: whole(node.input(0), [*range(axis + 1), *after])}
    kinds = {axis: Kind.WHOLE}
    if count > 1:
        inputs[1] = whole(node.input(1), picks)
        kinds = dict.fromkeys(picks, Kind.WHOLE)

    def adjacent(arrangement: Arrangement) -> bool:
        positions = arrangement.positions(picks)
        return not positions or positions[-1] - positions[0] == count - 1

    form = Form(lambda a: edited(node, axis=a.position(axis, 0)), adjacent)
    result = [*range(axis), *picks, *after]
    return axiswise(
        node, context, form, inputs=inputs, result=result, kinds=kinds, same_rank=count > 1
    )


def _take(node: Node, shape: tuple[int, ...], array: Array, indices: Array) -> Any:
    axis = axis_of(node, 0, array.ndim)
    size = array.shape[axis]
    if not all(-size <= index < size for index in concrete(indices).ravel().tolist()):
        raise Unknown("an index is out of range")
    return np.take(array, indices.ravel(), axis)


def _by_elements(node: Node, context: Context) -> Rule:
    """``a b c, a b c, ... -> a b c``: GatherElements and ScatterElements."""
    labels = whole(node.input(0)).labels
    inputs = {index: whole(value, labels) for index, value in enumerate(node.inputs)}
    form = Form(on_axis(node, axis_of(node, 0, len(labels))))
    kinds = dict.fromkeys(labels, Kind.WHOLE)
    return axiswise(node, context, form, inputs=inputs, kinds=kinds, same_rank=True)


def _one_hot(node: Node, context: Context) -> Rule:
    """``a b -> a d b``"""
    rank = len(shape_of(node.output(0)))
    axis = axis_of(node, -1, rank)
    indices = whole(node.input(0), [label for label in range(rank) if label != axis])
    form = Form(on_axis(node, axis))
    return axiswise(node, context, form, inputs={0: indices}, kinds={axis: Kind.WHOLE})


def _scatter_nd(
    node: Node, shape: tuple[int, ...], array: Array, indices: Array, updates: Array
) -> Array:
    if node.attribute("reduction", "none") != "none" or not indices.size or not indices.ndim:
        raise Unknown("only plain assignments are evaluated")
    depth = indices.shape[-1]
    if depth > len(shape) or updates.shape != indices.shape[:-1] + shape[depth:]:
        raise Unknown("its operands do not fit")
    rows, limits = concrete(indices).reshape(-1, depth), np.array(shape[:depth])
    if ((rows < -limits) | (rows >= limits)).any():
        raise Unknown("an index is out of range")
    if len(np.unique(rows % limits, axis=0)) < len(rows):
        raise Unknown("which of two updates wins is up to the runtime")
    result = concrete(array).copy()
    result[tuple(rows.T)] = concrete(updates).reshape(len(rows), *shape[depth:])
    return result


_ADJACENT = "needs the axes of its indices side by side"
define(
    "Gather",
    Family(_ADJACENT, _gather, lambda _: _ADJACENT, shape=_gather_shape, evaluate=_take, data=(0,)),
    attributes="axis",
    vectors=[1],
)
define(
    "OneHot",
    Family(AXIS_REMAPPED, _one_hot, data=()),
    attributes="axis",
    vectors=[2],
)

_BY_ELEMENTS = Family(AXIS_REMAPPED, _by_elements, attributes="axis reduction", shape=same)
define("Scatter ScatterElements", _BY_ELEMENTS)
define("GatherElements", _BY_ELEMENTS, shape=lambda node, facts: input_shape(node, 1), data=(0,))

_BY_TUPLES = Family("holds tuples of indices that address axes by position")
define("GatherND", _BY_TUPLES, data=(0,))
define("ScatterND", _BY_TUPLES, shape=same, evaluate=_scatter_nd)


define(
    "ms.GatherBlockQuantized",
    Family("reads a table of packed blocks", shape=_gather_shape, types=like(2)),
)

"""Ops that join tensors along an axis, or part them."""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from layoutopt.files.payload import Array
from layoutopt.ir.dims import (
    Dim,
    Shape,
    as_size,
    floordiv,
    may_be_zero,
    nominal,
    opaque,
    similar,
    static,
    symbol,
    zero_factors,
)
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axis_of, input_shape, numbers
from layoutopt.ops.registry import AXIS_REMAPPED, Family, define, like
from layoutopt.rules.arguments import is_runtime
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, on_axis, trait_if, whole
from layoutopt.rules.labels import Kind, holds
from layoutopt.rules.rule import Context, Recipe, Rule, edited
from layoutopt.rules.shapes import replaced, unknown_dims


def _joined(node: Node) -> range:
    """The inputs that are joined. The integer op has a scale and a zero point after each."""
    return range(len(node.inputs)) if node.op == "Concat" else range(2, len(node.inputs), 3)


def _concat_shape(node: Node, facts: Facts) -> Shape:
    """onnxruntime lets an empty operand have any other dims, and people feed empty caches so.

    The result has the dims of the first operand that is not empty, or else of the very first.
    """
    values = [node.inputs[index] for index in _joined(node)]
    shapes = [value.shape for value in values if value and value.shape is not None]
    if len(set(map(len, shapes))) != 1:
        raise Unknown("the rank of its operands is not known")
    axis, all_known = axis_of(node, 0, len(shapes[0])), len(shapes) == len(values)
    lengths = [shape[axis] for shape in shapes]
    filled = [shape for shape in shapes if not any(map(may_be_zero, shape))]
    if len(filled) < len(shapes):
        facts.doubted.update(*(zero_factors(dim) for shape in shapes for dim in shape))

    def size(dims: Shape) -> Dim:
        if filled:
            return reduce(facts.equate, dims)
        if all_known and (len(set(dims)) == 1 or not may_be_zero(lengths[0])):
            return dims[0]
        if not all_known or static((*dims, *lengths)):
            return similar(dims[0])
        return opaque("one of", (*dims, *lengths), max(map(nominal, dims)))

    total = as_size(sum(lengths)) if all_known else symbol()
    columns = enumerate(zip(*filled or shapes))
    return tuple(total if index == axis else size(dims) for index, dims in columns)


def _concat(node: Node, context: Context) -> Rule:
    """``n h w c, n h w d -> n h w (c+d)``"""
    labels = whole(node.output(0)).labels
    inputs = {index: whole(node.input(index), labels) for index in _joined(node)}
    axis = axis_of(node, 0, len(labels))
    was_last, is_image = axis == len(labels) - 1, len(labels) == 4
    traits = trait_if(
        "concat-axis-moved", lambda a: not is_image and was_last != holds(a.axes[-1], [axis])
    )
    form = Form(on_axis(node, axis), traits=traits)
    return axiswise(node, context, form, inputs=inputs, kinds={axis: Kind.OUTER})


def _concatenate(node: Node, shape: tuple[int, ...], *arrays: Array) -> Array:
    axis = axis_of(node, 0, len(shape))
    if len({array.shape[:axis] + array.shape[axis + 1 :] for array in arrays}) != 1:
        raise Unknown("its operands do not fit")
    return np.concatenate(arrays, axis)


def _split_shapes(node: Node, facts: Facts) -> list[Shape]:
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


def _split(node: Node, context: Context) -> Rule:
    """``n h w (c+d) -> n h w c, n h w d``"""
    rank = len(input_shape(node))
    axis = axis_of(node, 0, rank)

    def recipe(arrangement: Arrangement) -> Recipe:
        position = arrangement.position(axis)
        if arrangement.step(axis) == 1:
            return edited(node, axis=position)
        sizes = [layout.shape[position] for layout in arrangement.layouts[1:]]
        return edited(node, axis=position, split=sizes, num_outputs=None)

    complete = all(node.outputs) and not is_runtime(node, 1)
    known = complete and static(whole(output).shape[axis] for output in node.outputs)
    traits = trait_if(
        "slice-on-last-axis", lambda a: axis != rank - 1 and holds(a.axes[-1], [axis])
    )
    kinds = {axis: Kind.OUTER if known else Kind.WHOLE}
    return axiswise(node, context, Form(recipe, traits=traits), kinds=kinds)


def _split_array(node: Node, shape: tuple[int, ...], array: Array, *sizes: Array) -> list[Array]:
    axis = axis_of(node, 0, array.ndim)
    lengths = [value.shape[axis] for value in node.outputs if value and value.shape]
    return np.split(array, np.cumsum(np.array(lengths[:-1], int)), axis)


_CONCAT = Family(AXIS_REMAPPED, _concat, attributes="axis", shape=_concat_shape)
define("Concat", _CONCAT, evaluate=_concatenate, copies=True)
define("ms.QLinearConcat", _CONCAT, types=like(2))
define(
    "Split",
    Family(
        AXIS_REMAPPED, _split, shape=_split_shapes, evaluate=_split_array, data=(0,), wraps=True
    ),
    attributes="axis num_outputs split",
    vectors=[1],
)

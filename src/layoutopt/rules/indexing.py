"""Rules for ops that join, cut or index along the axes that they name."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from layoutopt.files.weights import Array
from layoutopt.ir.dims import Dim, divide, static
from layoutopt.ir.model import Node
from layoutopt.ir.operands import (
    Unknown,
    axes_or_all,
    axis_of,
    input_shape,
    integers,
    numbers,
    operand,
    shape_of,
    slice_ranges,
    wrap_axis,
)
from layoutopt.rules.axiswise import (
    Arrangement,
    Form,
    axiswise,
    outputs_like,
    trait_if,
    whole,
    with_attributes,
)
from layoutopt.rules.choices import (
    Argument,
    Context,
    In,
    Recipe,
    Rule,
    RuleMaker,
    Sizes,
    Step,
    itself,
)
from layoutopt.rules.letters import Kind, holds
from layoutopt.shapes.ops import clamped_range


def like_input(node: Node, index: int, entries: Sequence[int] | int) -> Array:
    """A constant of the integer type that input `index` has."""
    return np.array(entries, helper.tensor_dtype_to_np_dtype(operand(node, index).dtype))


def runtime_axes(node: Node, context: Context, index: int) -> Rule:
    """For a node whose input `index` names axes only at run time: they go through a table."""
    data = whole(node.input(0))
    if node.opset < 11 or not operand(node, index).dtype:
        raise Unknown("its axes are not a constant")

    def recipe(arrangement: Arrangement) -> Recipe:
        table = like_input(node, index, list(map(arrangement.position, data.letters)))
        return [Step("Gather", [table, In(index)], ["axes"]), itself(node, {index: "axes"})]

    kinds = dict.fromkeys(data.letters, Kind.WHOLE)
    outputs = outputs_like(node, data.letters)
    return axiswise(context, {0: data}, outputs, Form(recipe), kinds=kinds, same_rank=True)


def is_runtime(node: Node, index: int) -> bool:
    value = node.input(index)
    return value is not None and (value.data is None or static(value.data.flat) is None)


def along_axis(default: int, kind: Kind = Kind.WHOLE) -> RuleMaker:
    """``a b c -> a b c``, along the letter that the attribute `axis` names."""

    def make(node: Node, context: Context) -> Rule:
        data = whole(node.input(0))
        if node.op == "Compress" and node.attribute("axis") is None:
            raise Unknown("without an axis, it flattens its input")
        if node.op == "TopK" and not node.attribute("sorted", 1):
            raise Unknown("unsorted, the order of its results is up to the runtime")
        axis = axis_of(node, default, len(data.letters))
        form = Form(with_attributes(node, axis=lambda a: a.position(axis)))
        outputs = outputs_like(node, data.letters)
        return axiswise(context, {0: data}, outputs, form, kinds={axis: kind})

    return make


def cumulative(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along the letter that input 1 names."""
    if is_runtime(node, 1):
        return runtime_axes(node, context, 1)
    data, shape = whole(node.input(0)), static(input_shape(node, 1)) or ()
    axis = wrap_axis((integers(node, "axis", 1) or [0])[0], len(data.letters))
    form = Form(lambda a: [itself(node, {1: like_input(node, 1, a.position(axis)).reshape(shape)})])
    return axiswise(context, {0: data}, outputs_like(node), form, kinds={axis: Kind.WHOLE})


def concat(node: Node, context: Context) -> Rule:
    """``n h w c, n h w d -> n h w (c+d)``"""
    result = whole(node.output(0))
    indexes = range(len(node.inputs)) if node.op == "Concat" else range(2, len(node.inputs), 3)
    inputs = {index: whole(node.input(index), result.letters) for index in indexes}
    axis = axis_of(node, 0, len(result.letters))
    form = Form(with_attributes(node, axis=lambda a: a.position(axis)))
    return axiswise(context, inputs, {0: result}, form, kinds={axis: Kind.OUTER})


def split(node: Node, context: Context) -> Rule:
    """``n h w (c+d) -> n h w c, n h w d``"""
    data, outputs = whole(node.input(0)), outputs_like(node)
    axis = axis_of(node, 0, len(data.letters))
    complete = len(outputs) == len(node.outputs) and not is_runtime(node, 1)

    def recipe(arrangement: Arrangement) -> Recipe:
        position = arrangement.position(axis)
        if arrangement.step(axis) == 1:
            return [itself(node, attributes={"axis": position})]
        sizes = tuple(layout.shape[position] for layout in arrangement.layouts[1:])
        if node.opset < 13:
            return [itself(node, attributes={"axis": position, "split": list(sizes)})]
        return [itself(node, {1: Sizes(sizes)}, {"axis": position, "num_outputs": None})]

    known = complete and static(output.shape[axis] for output in outputs.values())
    kinds = {axis: Kind.OUTER if known else Kind.WHOLE}
    return axiswise(context, {0: data}, outputs, Form(recipe), kinds=kinds)


def _span(size: Dim, start: Dim, end: Dim, step: Dim) -> range | None:
    """The indexes that a Slice takes, if they are known and adjacent."""
    plain = static((size, start, end, step))
    return clamped_range(*plain) if plain and step == 1 else None


def slicing(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along the letters that it names."""
    if is_runtime(node, 3):
        return runtime_axes(node, context, 3)
    data = whole(node.input(0))
    ranges = slice_ranges(node, len(data.letters))
    spans = {axis: _span(data.shape[axis], *bounds) for axis, *bounds in ranges}
    if is_runtime(node, 1) or is_runtime(node, 2):
        spans = dict.fromkeys(spans)

    def fits(arrangement: Arrangement) -> bool:
        starts = ((axis, span.start) for axis, span in spans.items() if span and span.start)
        return all(divide(start, arrangement.step(axis)) is not None for axis, start in starts)

    def cuts_last(arrangement: Arrangement) -> bool:
        return data.letters[-1] not in spans and holds(arrangement.axes[-1], spans)

    def recipe(arrangement: Arrangement) -> Recipe:
        arguments = {"axes": list(map(arrangement.position, spans))}
        if any(arrangement.step(axis) != 1 for axis in spans):
            for name, index in (("starts", 1), ("ends", 2)):
                arguments[name] = numbers(node, name, index) or []
            for entry, (axis, span) in enumerate(spans.items()):
                if span and isinstance(step := arrangement.step(axis), int):
                    arguments["starts"][entry] = span.start // step
                    arguments["ends"][entry] = span.stop // step
        if node.opset < 10:
            return [itself(node, attributes=arguments)]
        indexes = {"starts": 1, "ends": 2, "axes": 3}
        inputs: dict[int, Argument] = {
            indexes[name]: like_input(node, 1, entries) for name, entries in arguments.items()
        }
        return [itself(node, inputs)]

    kinds = {axis: Kind.OUTER if span else Kind.WHOLE for axis, span in spans.items()}
    form = Form(recipe, fits, trait_if("slice-on-last-axis", cuts_last))
    return axiswise(context, {0: data}, outputs_like(node, data.letters), form, kinds=kinds)


def gather(node: Node, context: Context) -> Rule:
    """``a g b, i j -> a i j b``. The data's ``g`` shares a letter with ``i``."""
    if operand(node, 0).dtype == TensorProto.STRING:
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

    form = Form(with_attributes(node, axis=lambda a: a.position(axis, 0)), adjacent)
    outputs = outputs_like(node, [*range(axis), *picks, *after])
    return axiswise(context, inputs, outputs, form, kinds=kinds, same_rank=count > 1)


def by_elements(node: Node, context: Context) -> Rule:
    """``a b c, a b c, ... -> a b c``: GatherElements and ScatterElements."""
    letters = whole(node.input(0)).letters
    inputs = {index: whole(value, letters) for index, value in enumerate(node.inputs)}
    axis = axis_of(node, 0, len(letters))
    form = Form(with_attributes(node, axis=lambda a: a.position(axis)))
    kinds = dict.fromkeys(letters, Kind.WHOLE)
    return axiswise(context, inputs, outputs_like(node), form, kinds=kinds, same_rank=True)


def one_hot(node: Node, context: Context) -> Rule:
    """``a b -> a d b``"""
    rank = len(shape_of(node.output(0)))
    axis = axis_of(node, -1, rank)
    indices = whole(node.input(0), [letter for letter in range(rank) if letter != axis])
    form = Form(with_attributes(node, axis=lambda a: a.position(axis)))
    return axiswise(context, {0: indices}, outputs_like(node), form, kinds={axis: Kind.WHOLE})


def matrices(node: Node, context: Context) -> Rule:
    """``a b r c -> a b r c`` (Trilu) or ``a b`` (Det), with ``r c`` last."""
    data = whole(node.input(0))
    if len(data.letters) < 2:
        raise Unknown("its input is not a matrix")
    row, column = data.letters[-2:]

    def fits(arrangement: Arrangement) -> bool:
        last = len(arrangement.axes) - 1
        return (arrangement.position(row), arrangement.position(column)) == (last - 1, last)

    result = whole(node.output(0))
    kinds = {row: Kind.WHOLE, column: Kind.WHOLE}
    form = Form(with_attributes(node), fits)
    return axiswise(context, {0: data}, {0: result}, form, kinds=kinds)


def crop_pad(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along the letters that the attribute `axes` names."""
    data = whole(node.input(0))
    axes = axes_or_all(node.attribute("axes"), len(data.letters))
    form = Form(with_attributes(node, axes=lambda a: list(map(a.position, axes))))
    kinds = dict.fromkeys(axes, Kind.WHOLE)
    return axiswise(context, {0: data}, outputs_like(node, data.letters), form, kinds=kinds)

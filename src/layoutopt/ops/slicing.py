"""Slice."""

import numpy as np

from layoutopt.files.payload import Array
from layoutopt.ir.dims import (
    Dim,
    Shape,
    divide,
    floordiv,
    minimum,
    never_negative,
    nominal,
    not_negative,
    opaque,
    static,
)
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape, integers, numbers, wrap_axes
from layoutopt.ops.registry import AXES_REMAPPED, Family, define
from layoutopt.rules.arguments import is_runtime, runtime_axes
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, trait_if, whole
from layoutopt.rules.labels import Kind, holds
from layoutopt.rules.rule import Context, Recipe, Rule, edited
from layoutopt.rules.shapes import replaced

TO_THE_END = 1_000_000_000
"""A Slice bound this large is taken to reach the end of a dynamic axis, as converters mean it."""


def slice_ranges(node: Node, rank: int) -> list[tuple[int, Dim, Dim, Dim]]:
    """A Slice's (axis, start, end, step), for each axis that it names."""
    starts, ends = numbers(node, "starts", 1) or [], numbers(node, "ends", 2) or []
    axes = integers(node, "axes", 3)
    axes = wrap_axes(list(range(len(starts))) if axes is None else axes, rank)
    steps = numbers(node, "steps", 4) or [1] * len(axes)
    if not len(axes) == len(starts) == len(ends) == len(steps):
        raise Unknown("its starts, ends and axes differ in length")
    return list(zip(axes, starts, ends, steps))


def clamped_range(size: int, start: int, end: int, step: int) -> range:
    """The indexes that a Slice takes along an axis of known size."""
    if step == 0 or (step < 0 and end >= 2**31 - 1):  # runtimes disagree on the second
        raise Unknown("its step or end is out of range")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _sliced_shape(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    for axis, start, end, step in slice_ranges(node, len(shape)):
        shape = replaced(shape, axis, _slice_length(shape[axis], start, end, step))
    return shape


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
        return not_negative(size - minimum(size, -bound)) if isinstance(bound, int) else None

    if isinstance(step, int) and step > 0:
        first, last = position(start), position(end)
        if first is not None and last is not None:
            length = last - first
            if first == 0 or last == size or never_negative(length):
                return not_negative(floordiv(not_negative(length) + step - 1, step))
    return opaque("slice", (size, start, end, step), nominal(size))


def _span(size: Dim, start: Dim, end: Dim, step: Dim) -> range | None:
    """The indexes that a Slice takes, if they are known and adjacent."""
    plain = static((size, start, end, step))
    return clamped_range(*plain) if plain and step == 1 else None


def _rule(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along the labels that it names."""
    if is_runtime(node, 3):
        return runtime_axes(node, context, 3)
    data = whole(node.input(0))
    ranges = slice_ranges(node, len(data.labels))
    spans = {axis: _span(data.shape[axis], *bounds) for axis, *bounds in ranges}
    if is_runtime(node, 1) or is_runtime(node, 2):
        spans = dict.fromkeys(spans)

    def fits(arrangement: Arrangement) -> bool:
        starts = ((axis, span.start) for axis, span in spans.items() if span and span.start)
        return all(divide(start, arrangement.step(axis)) is not None for axis, start in starts)

    def cuts_last(arrangement: Arrangement) -> bool:
        return data.labels[-1] not in spans and holds(arrangement.axes[-1], spans)

    def recipe(arrangement: Arrangement) -> Recipe:
        arguments = {"axes": list(map(arrangement.position, spans))}
        if any(arrangement.step(axis) != 1 for axis in spans):
            for name, index in (("starts", 1), ("ends", 2)):
                arguments[name] = numbers(node, name, index) or []
            for entry, (axis, span) in enumerate(spans.items()):
                if span and isinstance(step := arrangement.step(axis), int):
                    arguments["starts"][entry] = span.start // step
                    arguments["ends"][entry] = span.stop // step
        return edited(node, **arguments)

    kinds = {axis: Kind.OUTER if span else Kind.WHOLE for axis, span in spans.items()}
    form = Form(recipe, fits, trait_if("slice-on-last-axis", cuts_last))
    return axiswise(node, context, form, kinds=kinds)


def _evaluate(node: Node, shape: tuple[int, ...], array: Array, *bounds: Array) -> Array:
    for axis, *span in slice_ranges(node, array.ndim):
        if (plain := static(span)) is None:
            raise Unknown("a bound is symbolic")
        array = np.take(array, np.array(clamped_range(array.shape[axis], *plain), int), axis)
    return array


define(
    "Slice",
    Family(
        AXES_REMAPPED,
        _rule,
        attributes="axes ends starts",
        vectors=range(1, 5),
        shape=_sliced_shape,
        keeps_rank=True,
        evaluate=_evaluate,
        data=(0,),
        copies=True,
    ),
)

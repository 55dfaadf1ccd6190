"""Ops that pad or crop."""

from typing import Any

import numpy as np

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Dim, Shape, as_size
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axes_or_all, input_shape, integers, numbers
from layoutopt.ops.registry import ARGUMENTS_PERMUTED, AXES_REMAPPED, Family, define
from layoutopt.rules.arguments import is_runtime, reordered, runtime_axes
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, trait_if
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Recipe, Rule, edited
from layoutopt.rules.shapes import concrete, replaced


def _amounts(node: Node, rank: int) -> tuple[dict[int, Dim], dict[int, Dim]]:
    """What is added before and after each axis that a Pad names."""
    pads, axes = numbers(node, "pads", 1) or [], axes_or_all(integers(node, "axes", 3), rank)
    if len(pads) != 2 * len(axes):
        raise Unknown("its pads do not fit its rank")
    return dict(zip(axes, pads)), dict(zip(axes, pads[len(axes) :]))


def _padded_shape(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    before, after = _amounts(node, len(shape))
    for axis in before:
        shape = replaced(shape, axis, as_size(shape[axis] + before[axis] + after[axis]))
    return shape


def _pad(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, with an amount before and after each label."""
    if is_runtime(node, 3):
        return runtime_axes(node, context, 3)
    before, after = _amounts(node, len(input_shape(node)))
    axes, named = list(before), node.input(3)
    padded = axes if named is not None else [a for a in axes if (before[a], after[a]) != (0, 0)]
    runtime = named is None and is_runtime(node, 1)

    def recipe(arrangement: Arrangement) -> Recipe:
        if named is not None:
            return edited(node, axes=list(map(arrangement.position, axes)))
        if runtime:
            return reordered(node, arrangement, pads=2)
        return edited(node, pads=arrangement.spread(before, 0) + arrangement.spread(after, 0))

    def mirrors_elsewhere(arrangement: Arrangement) -> bool:
        mirrors = node.attribute("mode", "constant") != "constant"
        return mirrors and bool(padded) and not arrangement.trails(padded)

    form = Form(recipe, traits=trait_if("mirror-pad-off-last-axes", mirrors_elsewhere))
    return axiswise(node, context, form, kinds=dict.fromkeys(padded, Kind.WHOLE), same_rank=runtime)


def _evaluate(node: Node, shape: tuple[int, ...], array: Array, *arguments: Array) -> Any:
    pads, fill = integers(node, "pads", 1), node.input(2)
    if node.attribute("mode", "constant") != "constant" or node.input(3):
        raise Unknown("only constant padding of all axes is evaluated")
    if not pads or min(pads) < 0 or (fill and arguments[1].size != 1):
        raise Unknown("it crops, or its value is not one number")
    number = concrete(arguments[1]).item() if fill else node.attribute("value", 0)
    return np.pad(concrete(array), list(zip(pads, pads[array.ndim :])), constant_values=number)


def _crop_pad(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along the labels that the attribute `axes` names."""
    axes = axes_or_all(node.attribute("axes"), len(input_shape(node)))
    form = Form(lambda a: edited(node, axes=list(map(a.position, axes))))
    return axiswise(node, context, form, kinds=dict.fromkeys(axes, Kind.WHOLE))


define(
    "Pad",
    Family(
        ARGUMENTS_PERMUTED,
        _pad,
        attributes="mode pads value",
        vectors=[1, 3],
        shape=_padded_shape,
        keeps_rank=True,
        evaluate=_evaluate,
        data=(0,),
    ),
)
define("CenterCropPad", Family(AXES_REMAPPED, _crop_pad, attributes="axes", vectors=[1]))

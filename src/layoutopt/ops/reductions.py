"""Ops that collapse the axes that they name."""

from typing import Any

import numpy as np

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Shape
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axes_or_all, axis_of, input_shape, integers, wrap_axes
from layoutopt.ops.registry import AXES_REMAPPED, AXIS_REMAPPED, Family, define
from layoutopt.rules.arguments import is_runtime, runtime_axes
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, on_axis
from layoutopt.rules.decompose import channel_mean
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Rule, edited
from layoutopt.rules.shapes import unknown_dims
from layoutopt.rules.traits import Traits


def reduced_axes(node: Node, rank: int) -> list[int]:
    axes = integers(node, "axes", 1)
    if axes:
        return wrap_axes(axes, rank)
    return [] if node.attribute("noop_with_empty_axes", 0) else list(range(rank))


def _kept(node: Node, rank: int, axes: list[int]) -> list[int]:
    """The labels of the result."""
    return [label for label in range(rank) if node.attribute("keepdims", 1) or label not in axes]


def _collapsed(node: Node, shape: Shape, axes: list[int]) -> Shape:
    return tuple(1 if axis in axes else shape[axis] for axis in _kept(node, len(shape), axes))


def _reduced_shape(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    if is_runtime(node, 1):
        if node.attribute("keepdims", 1):
            return unknown_dims(len(shape))
        raise Unknown("its axes input is not a constant")
    return _collapsed(node, shape, reduced_axes(node, len(shape)))


def _reduction(node: Node, context: Context) -> Rule:
    """``n h w c -> n c``"""
    rank = len(input_shape(node))
    if is_runtime(node, 1):
        return runtime_axes(node, context, 1)
    axes = reduced_axes(node, rank)

    def traits(arrangement: Arrangement) -> Traits:
        trailed = bool(axes) and min(axes) + len(axes) == rank
        found = ("reduction-off-last-axes",) * (trailed and not arrangement.trails(axes))
        was_there = axes == [1] and rank == 4
        averages = node.op == "ReduceMean" and not was_there
        return found + (channel_mean(arrangement, axes) if averages else ())

    form = Form(lambda a: edited(node, axes=a.positions(axes)) if axes else [], traits=traits)
    return axiswise(node, context, form, result=_kept(node, rank, axes), marked=axes)


def _reduce_prod(node: Node, shape: tuple[int, ...], array: Array, *axes: Array) -> Any:
    if array.dtype.kind == "f":
        raise Unknown("the order of a product matters")
    return np.array(np.prod(array, tuple(reduced_axes(node, array.ndim)), keepdims=True))


def _arg_reduction(node: Node, context: Context) -> Rule:
    """``n h w c -> n h w``"""
    rank = len(input_shape(node))
    axis = axis_of(node, 0, rank)
    form, result = Form(on_axis(node, axis)), _kept(node, rank, [axis])
    return axiswise(node, context, form, result=result, kinds={axis: Kind.WHOLE})


_REDUCTION = Family(
    AXES_REMAPPED,
    _reduction,
    attributes="axes keepdims noop_with_empty_axes",
    vectors=[1],
    shape=_reduced_shape,
)
define(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum
    ReduceSumSquare""",
    _REDUCTION,
)
define("ReduceProd", _REDUCTION, evaluate=_reduce_prod)
define(
    "ArgMax ArgMin",
    Family(AXIS_REMAPPED, _arg_reduction),
    attributes="axis keepdims select_last_index",
)


define(
    "ms.QLinearReduceMean",
    Family("keeps its axes"),
    shape=lambda node, facts: _collapsed(
        node, input_shape(node), axes_or_all(node.attribute("axes"), len(input_shape(node)))
    ),
)

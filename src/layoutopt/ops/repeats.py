"""Ops that repeat a tensor, or fill one."""

from typing import Any

import numpy as np
from onnx import TensorProto as Types
from onnx import numpy_helper

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Dim, Shape, as_size, never_negative, numel, static
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape, integers, numbers, operand
from layoutopt.ir.orders import real_dims
from layoutopt.ops.registry import ARGUMENTS_PERMUTED, Family, define
from layoutopt.rules.arguments import is_runtime, reordered
from layoutopt.rules.axiswise import Arrangement, Form, aligned, axiswise, whole
from layoutopt.rules.labels import Fit, Kind
from layoutopt.rules.rule import Context, Recipe, Rule, edited
from layoutopt.rules.shapes import broadcast_shapes, concrete, unknown_dims


def _repeats(node: Node) -> list[Dim]:
    repeats = numbers(node, "repeats", 1) or []
    if len(repeats) != len(input_shape(node)):
        raise Unknown("its repeats do not fit its rank")
    return repeats


def _tile_shape(node: Node, facts: Facts) -> Shape:
    return tuple(dim * as_size(count) for dim, count in zip(input_shape(node), _repeats(node)))


def _tile(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, with a count for each label."""
    repeats, runtime = dict(enumerate(_repeats(node))), is_runtime(node, 1)

    def recipe(arrangement: Arrangement) -> Recipe:
        if runtime:
            return reordered(node, arrangement, repeats=1)
        return edited(node, repeats=arrangement.spread(repeats, 1))

    kinds = {label: Kind.WHOLE for label, count in repeats.items() if count != 1}
    return axiswise(node, context, Form(recipe), kinds=kinds, same_rank=runtime)


def _expand_shape(node: Node, facts: Facts) -> Shape:
    target = tuple(map(as_size, numbers(node, "shape", 1) or []))
    return broadcast_shapes([input_shape(node), target])


def _expand(node: Node, context: Context) -> Rule:
    """``1 b -> a b``"""
    result = whole(node.output(0))
    data = aligned(node.input(0), len(result.labels))._replace(fit=Fit.BROADCAST)
    target = dict(zip(reversed(result.labels), reversed(numbers(node, "shape", 1) or [])))

    def recipe(arrangement: Arrangement) -> Recipe:
        had, has = (real_dims(layout.shape) for layout in arrangement.layouts)
        had = (1,) * (len(has) - len(had)) + had
        dims: list[Dim] = [
            new if old == 1 or isinstance(new, int) else 1 if old == new else asked
            for old, new, asked in zip(had, has, arrangement.spread(target, 1))
        ]
        return edited(node, shape=dims)

    return axiswise(node, context, Form(recipe), inputs={0: data})


def _filled_shape(node: Node, facts: Facts) -> Shape:
    return tuple(map(as_size, numbers(node, "shape", 0) or []))


def _constant_of_shape(node: Node, context: Context) -> Rule:
    """``-> a b c``"""
    form = Form(lambda a: edited(node, input=real_dims(a.layouts[0].shape)))
    return axiswise(node, context, form, inputs={})


def _filled_type(node: Node) -> list[int]:
    fill = node.attribute("value")
    return [Types.FLOAT if fill is None else fill.data_type]


def _fill(node: Node, shape: tuple[int, ...], dims: Array) -> Array:
    fill = node.attribute("value")
    if fill is not None and (fill.external_data or numel(fill.dims) != 1):
        raise Unknown("its value is not one number")
    return np.full(shape, 0 if fill is None else numpy_helper.to_array(fill).ravel()[0])


_EXACT_FLOAT = 1024
"""Whole numbers up to this size add up exactly in float16 and wider types."""


def _range_shape(node: Node, facts: Facts) -> Shape:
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


def _range(node: Node, shape: tuple[int, ...], start: Array, limit: Array, step: Array) -> Any:
    return concrete(start) + np.arange(shape[0]) * concrete(step)


define(
    "Tile",
    Family(ARGUMENTS_PERMUTED, _tile, shape=_tile_shape, keeps_rank=True, data=(0,), copies=True),
    vectors=[1],
    evaluate=lambda node, shape, array, _: np.tile(array, integers(node, "repeats", 1) or ()),
)
define(
    "Expand",
    Family(ARGUMENTS_PERMUTED, _expand, shape=_expand_shape, data=(0,), copies=True),
    vectors=[1],
    evaluate=lambda node, shape, array, dims: np.broadcast_to(array, shape),
)
define(
    "ConstantOfShape",
    Family(
        ARGUMENTS_PERMUTED,
        _constant_of_shape,
        attributes="value",
        vectors=[0],
        shape=_filled_shape,
        types=_filled_type,
        evaluate=_fill,
        data=(),
        wraps=True,
    ),
)

_GENERATED = Family("generates its output in one layout")
define("Range", _GENERATED, shape=_range_shape, evaluate=_range, data=())
define("EyeLike", _GENERATED, data=())
define("BlackmanWindow HammingWindow HannWindow ImageDecoder MelWeightMatrix", _GENERATED)

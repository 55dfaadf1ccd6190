"""Ops that work along one or two axes, and treat all the others alike."""

from typing import Any

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Shape, as_size, static, symbol
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axis_of, input_shape, integers, numbers, wrap_axis
from layoutopt.ops.registry import AXIS_REMAPPED, Family, define, fixed_types
from layoutopt.rules.arguments import is_runtime, runtime_axes
from layoutopt.rules.axiswise import Form, axiswise, lie_last, on_axis
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Rule, RuleMaker, edited
from layoutopt.rules.shapes import concrete, replaced, same


def along_axis(default: int, kind: Kind = Kind.WHOLE) -> RuleMaker:
    """``a b c -> a b c``, along the label that the attribute `axis` names."""

    def make(node: Node, context: Context) -> Rule:
        axis = axis_of(node, default, len(input_shape(node)))
        return axiswise(node, context, Form(on_axis(node, axis)), kinds={axis: kind})

    return make


def _compress(node: Node, context: Context) -> Rule:
    if node.attribute("axis") is None:
        raise Unknown("without an axis, it flattens its input")
    return along_axis(0)(node, context)


def _top_k(node: Node, context: Context) -> Rule:
    if not node.attribute("sorted", 1):
        raise Unknown("unsorted, the order of its results is up to the runtime")
    return along_axis(-1)(node, context)


def _top_k_shapes(node: Node, facts: Facts) -> list[Shape]:
    shape = input_shape(node)
    (count,) = numbers(node, "k", 1) or [symbol()]
    return [replaced(shape, axis_of(node, -1, len(shape)), as_size(count))] * 2


def _cumulative(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along the label that input 1 names."""
    if is_runtime(node, 1):
        return runtime_axes(node, context, 1)
    axis = wrap_axis((integers(node, "axis", 1) or [0])[0], len(input_shape(node)))
    shape = static(input_shape(node, 1)) or ()
    form = Form(lambda a: edited(node, axis=np.full(shape, a.position(axis))))
    return axiswise(node, context, form, kinds={axis: Kind.WHOLE})


def _matrices(node: Node, context: Context) -> Rule:
    """``a b r c -> a b r c`` (Trilu) or ``a b`` (Det), with ``r c`` last."""
    matrix = range(len(input_shape(node)))[-2:]
    if len(matrix) < 2:
        raise Unknown("its input is not a matrix")
    form = Form(fits=lie_last(*matrix))
    return axiswise(node, context, form, kinds=dict.fromkeys(matrix, Kind.WHOLE))


def _trilu(node: Node, shape: tuple[int, ...], array: Array, *offset: Array) -> Any:
    diagonal = (integers(node, "k", 1) or [0])[0]
    if array.ndim < 2 or abs(diagonal) >= 2**31:
        raise Unknown("its operands do not fit")
    return (np.triu if node.attribute("upper", 1) else np.tril)(concrete(array), diagonal)


_ALONG = Family(AXIS_REMAPPED, shape=same, attributes="axis")
define("LpNormalization", _ALONG, rule=along_axis(-1, Kind.ONE_AXIS), attributes="axis p")
define("LogCumSumExp", _ALONG, rule=along_axis(0))
define("CumProd CumSum", _ALONG, rule=_cumulative, attributes="exclusive reverse")
define("Compress", _ALONG, rule=_compress, shape=None, vectors=[1], data=(0,), searches=True)
define(
    "TopK",
    Family(AXIS_REMAPPED, _top_k, shape=_top_k_shapes, keeps_rank=True, data=(0,)),
    attributes="axis k largest sorted",
    types=fixed_types(None, Types.INT64),
)

_MATRIX_LAST = "needs its rows and columns last"
_MATRICES = Family(_MATRIX_LAST, _matrices, lambda _: _MATRIX_LAST)
define("Det", _MATRICES)
define("Trilu", _MATRICES, attributes="upper", shape=same, evaluate=_trilu, data=(0,))

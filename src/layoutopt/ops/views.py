"""Ops that only rearrange a tensor or read its shape. The pipeline handles these itself."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import (
    SIZE_OR_COPY,
    Dim,
    Shape,
    atoms_of,
    intended,
    may_be_zero,
    monomial,
    never_negative,
    nominal,
    numel,
    opaque,
    static,
    symbol,
    unstretched,
    zero_factors,
)
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import (
    Unknown,
    input_shape,
    integers,
    numbers,
    operand,
    perm_of,
    shape_of,
    wrap_axes,
)
from layoutopt.ir.orders import EMPTY, Layout, transposed
from layoutopt.ops.registry import AxisLabels, Family, define, fixed_types
from layoutopt.rules.axiswise import whole
from layoutopt.rules.rule import Candidate, Context, In, Out, Rule, Step
from layoutopt.rules.shapes import same, unknown_dims

_MOST_RUNS = 5


def _transposed_shape(node: Node, facts: Facts) -> Shape:
    shape = input_shape(node)
    return tuple(shape[axis] for axis in perm_of(node, len(shape)))


def _transposed_labels(node: Node) -> AxisLabels:
    rank = len(input_shape(node))
    return list(
        zip((*node.reads(), *filter(None, node.outputs)), (range(rank), perm_of(node, rank)))
    )


def _reshape(node: Node, facts: Facts) -> Shape:
    source, target = operand(node, 0).shape, numbers(node, "shape", 1) or []
    copies = not node.attribute("allowzero", 0)
    dims: list[Dim] = []
    for axis, dim in enumerate(target):
        if dim == 0 and copies:
            dim = source[axis] if source and axis < len(source) else symbol()
        dims.append(dim if dim == -1 or never_negative(dim) else symbol())
    if dims.count(-1) > 1:
        raise Unknown("its shape has more than one -1")
    if copies and static(target) is None:
        _allow_for_copies(source, target, dims, facts)
    if -1 in dims:
        rest = numel(dim for dim in dims if dim != -1)
        if copies:  # with allowzero, onnxruntime takes a -1 beside a 0
            facts.rule_out_zero(rest)
        dims[dims.index(-1)] = symbol() if source is None else facts.quotient(numel(source), rest)
    elif source is not None:
        facts.equate(numel(source), numel(dims))
    return tuple(dims)


def _allow_for_copies(
    source: Shape | None, target: list[Dim], dims: list[Dim], facts: Facts
) -> None:
    """A computed size that turns out to be 0 copies the input's dim in its position.

    If the input is then empty and the result cannot be, the Reshape fails, which shows that the
    size is never 0. If it could still run, that entry of `dims` is not the size that was computed.
    """

    def may_come_out_empty(axis: int, size: Dim) -> bool:
        copied = source[axis] if source and axis < len(source) else 1
        return not never_negative(size) or (may_be_zero(size) and may_be_zero(copied))

    may_be_empty = any(may_come_out_empty(axis, size) for axis, size in enumerate(target))
    for axis, size in enumerate(target):
        if isinstance(size, int) or dims[axis] != size:
            continue
        copied = source[axis] if source and axis < len(source) else None
        for atom in zero_factors(size).difference(atoms_of(copied or 1)):
            if source is not None and (
                copied is None or (atom in atoms_of(numel(source)) and not may_be_empty)
            ):
                facts.rule_out_zero(monomial(1, (atom,)))
            else:
                facts.doubted |= {atom, *zero_factors(numel(source or ()))}
                dims[axis] = opaque(SIZE_OR_COPY, (size, copied or symbol()), nominal(size))


def _copying_rule(node: Node, context: Context) -> Rule:
    """``a (b c) d -> a e d``, for a Reshape whose sizes are as intended unless it is empty.

    A computed 0 may copy another dim. A dim that was broadcast against a factor of the result may
    be larger than that factor, but only if some dim is 0, or the sizes would not multiply out.
    That is too little to dissolve it, but the runs of axes that it splits or merges can go in any
    order.
    """
    shapes = [whole(value).shape for value in (node.input(0), node.output(0))]
    new = [*map(intended, shapes[1])]
    old = [unstretched(intended(dim), numel(new)) for dim in shapes[0]]
    if [old, new] == [*map(list, shapes)] or numel(old) != numel(new) or EMPTY in (*old, *new):
        raise Unknown("regroups the elements across the axes that move")
    starts = [{numel(dims[:i]): i for i in reversed(range(len(dims)))} for dims in (old, new)]
    shared = sorted(starts[0].keys() & starts[1].keys() - {numel(old)}, key=starts[0].__getitem__)
    runs = [
        [range(*ends) for ends in pairwise([*map(start.__getitem__, shared), len(shape)])]
        for start, shape in zip(starts, shapes)
    ]

    def laid_out(port: int, order: tuple[int, ...]) -> Layout:
        return transposed(shapes[port], tuple(axis for run in order for axis in runs[port][run]))

    def propose(port: int, layout: Layout) -> Iterator[Candidate]:
        for order in permutations(range(len(shared))) if len(shared) <= _MOST_RUNS else ():
            if laid_out(port, order).order == layout.order:
                layouts = laid_out(0, order), laid_out(1, order)
                yield Candidate(layouts, lambda: [Step("Reshape", [In(0)], [Out(0)])])

    return Rule((0,), (0,), (propose,))


def _flatten(node: Node, facts: Facts) -> Shape:
    shape = operand(node, 0).shape
    if shape is None:
        return unknown_dims(2)
    axis = node.attribute("axis", 1)
    return numel(shape[:axis]), numel(shape[axis:])


def _squeeze(node: Node, facts: Facts) -> Shape:
    shape, axes = input_shape(node), integers(node, "axes", 1)
    if axes == [] or (axes is None and static(shape) is None):
        raise Unknown("which axes it drops is not known")
    if axes is None:
        return tuple(dim for dim in shape if dim != 1)
    axes = wrap_axes(axes, len(shape))
    for axis in axes:
        facts.equate(shape[axis], 1)
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def _unsqueeze(node: Node, facts: Facts) -> Shape:
    shape, axes = input_shape(node), integers(node, "axes", 1) or []
    rank, dims = len(shape) + len(axes), iter(shape)
    axes = wrap_axes(axes, rank)
    return tuple(1 if axis in axes else next(dims) for axis in range(rank))


def _surviving_labels(node: Node) -> AxisLabels:
    """An axis survives a Reshape if it keeps its size, and so does all on one side of it."""
    old, new = input_shape(node), shape_of(node.output(0))
    origins = {
        after: before
        for before, size in enumerate(old)
        for after, other in enumerate(new)
        if size == other != 1
        and (numel(old[:before]) == numel(new[:after]) or numel(old[before:]) == numel(new[after:]))
    }
    labels = range(len(old)) if old == new else [origins.get(axis) for axis in range(len(new))]
    return [(operand(node, 0), range(len(old))), *((v, labels) for v in node.outputs if v)]


def _dims(node: Node) -> Shape:
    return input_shape(node)[node.attribute("start") : node.attribute("end")]


def _shape_length(node: Node, facts: Facts) -> Shape:
    return unknown_dims(1) if operand(node, 0).shape is None else (len(_dims(node)),)


_VIEW = Family(
    "dissolves into the edge that it lies on, unless it cuts across axes that have moved",
    structural=True,
    data=(0,),
    copies=True,
    wraps=True,
)
define(
    "Transpose",
    _VIEW,
    shape=_transposed_shape,
    labels=_transposed_labels,
    evaluate=lambda node, shape, array: array.transpose(perm_of(node, array.ndim)),
    ends_fusion=True,
)
_RESHAPE = replace(
    _VIEW,
    labels=_surviving_labels,
    evaluate=lambda node, shape, array, *rest: array,
    reshapes=True,
)
define(
    "Reshape",
    _RESHAPE,
    rule=_copying_rule,
    attributes="allowzero",
    vectors=[1],
    shape=_reshape,
    ends_fusion=True,
)
define("Flatten", _RESHAPE, shape=_flatten)
define("Identity", _RESHAPE, shape=same)
define("Squeeze", _RESHAPE, shape=_squeeze)
define("Unsqueeze", _RESHAPE, shape=_unsqueeze)

_MEASURE = Family(
    "reads any layout", structural=True, measures=True, types=fixed_types(Types.INT64), data=()
)
define(
    "Shape", _MEASURE, shape=_shape_length, evaluate=lambda node, _: np.array(_dims(node), object)
)
define(
    "Size",
    _MEASURE,
    shape=lambda node, facts: (),
    evaluate=lambda node, _: np.array([numel(input_shape(node))], object),
)

define("Constant", Family("is stored in the layout that its readers want", structural=True))
_CONTROL_FLOW = Family("passes a layout into and out of its bodies", structural=True)
define("If Loop", _CONTROL_FLOW, data=())
define("Scan", _CONTROL_FLOW)

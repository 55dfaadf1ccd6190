"""Rules for ops that work element by element."""

from __future__ import annotations

from collections.abc import Iterable

from layoutopt.ir import families
from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axis_of, input_shape, shape_of
from layoutopt.rules.axiswise import (
    Form,
    aligned,
    axiswise,
    outputs_like,
    vector,
    whole,
    with_attributes,
)
from layoutopt.rules.choices import Context, Rule
from layoutopt.rules.letters import Kind, Operand


def unary(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``"""
    outputs = {0: whole(node.output(0))}
    return axiswise(context, {0: whole(node.input(0))}, outputs, Form(with_attributes(node)))


def broadcast_inputs(node: Node, indexes: Iterable[int], rank: int) -> dict[int, Operand]:
    """The inputs that have a layout. A lone number fits any."""
    lone = [(), (1,)] if rank > 1 else [()]
    return {i: aligned(node.input(i), rank) for i in indexes if input_shape(node, i) not in lone}


def broadcasting(node: Node, context: Context) -> Rule:
    """``n h w c, c -> n h w c``"""
    rank = len(shape_of(node.output(0)))
    indexes = families.QUANTIZED_BROADCASTING.get(node.op, range(len(node.inputs)))
    inputs = broadcast_inputs(node, indexes, rank)
    return axiswise(context, inputs, {0: whole(node.output(0))}, Form(with_attributes(node)))


def biased_activation(node: Node, context: Context) -> Rule:
    """``a b c, c -> a b c``, with ``c`` last."""
    if node.input(1) is None:
        return unary(node, context)
    last = len(input_shape(node)) - 1
    form = Form(with_attributes(node), lambda a: a.position(last) == len(a.axes) - 1)
    inputs = {0: whole(node.input(0)), 1: vector(node.input(1), last)}
    return axiswise(context, inputs, outputs_like(node), form, kinds={last: Kind.ONE_AXIS})


def dropout(node: Node, context: Context) -> Rule:
    """``a b c -> a b c, a b c``, when it drops nothing."""
    training = node.input(2)
    if training and (training.data is None or training.data.dtype == object or training.data.any()):
        raise Unknown("in training mode, it draws its mask in storage order")
    form = Form(with_attributes(node))
    return axiswise(context, {0: whole(node.input(0))}, outputs_like(node), form)


def quantization(node: Node, context: Context) -> Rule:
    """``a b c, s, s -> a b c``, where ``s`` is nothing, one letter, or all of them (blocked)."""
    data, scale = whole(node.input(0)), input_shape(node, 1)
    blocked = node.attribute("block_size", 0)
    if not blocked and numel(scale) == 1:
        return unary(node, context)
    axis = axis_of(node, 1, len(data.letters))
    given = [index for index in (1, 2) if node.input(index)]
    extras = {
        i: whole(node.input(i), data.letters) if blocked else vector(node.input(i), axis)
        for i in given
    }
    return axiswise(
        context,
        {0: data, **extras},
        outputs_like(node),
        Form(with_attributes(node, axis=lambda a: a.position(axis))),
        kinds={axis: Kind.WHOLE if blocked else Kind.ONE_AXIS},
        same_rank=bool(blocked),
    )

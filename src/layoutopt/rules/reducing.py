"""Rules for reductions, softmaxes and normalizations."""

from __future__ import annotations

import numpy as np

from layoutopt.ir.dims import static
from layoutopt.ir.model import Node
from layoutopt.ir.operands import (
    Unknown,
    axis_of,
    input_shape,
    reduced_axes,
    wrap_axes,
)
from layoutopt.rules import decompose
from layoutopt.rules.axiswise import (
    Arrangement,
    Form,
    aligned,
    axiswise,
    outputs_like,
    trait_if,
    vector,
    whole,
    with_attributes,
)
from layoutopt.rules.choices import Context, Recipe, Rule, itself
from layoutopt.rules.decompose import decomposed
from layoutopt.rules.indexing import runtime_axes
from layoutopt.rules.letters import Kind, Operand


def _collapsed(node: Node, rank: int, axes: list[int]) -> dict[int, Operand]:
    keeps = node.attribute("keepdims", 1)
    return outputs_like(node, [letter for letter in range(rank) if keeps or letter not in axes])


def reduction(node: Node, context: Context) -> Rule:
    """``n h w c -> n c``"""
    data, given = whole(node.input(0)), node.input(1)
    if given and (given.data is None or static(given.data.flat) is None):
        return runtime_axes(node, context, 1)
    axes = reduced_axes(node, len(data.letters))

    def recipe(arrangement: Arrangement) -> Recipe:
        positions = arrangement.positions(axes)
        if not axes:
            return [itself(node)]
        if decompose.takes_axes_input(node.op, node.opset):
            return [itself(node, {1: np.array(positions, np.int64)})]
        return [itself(node, attributes={"axes": positions})]

    def leaves_last(arrangement: Arrangement) -> bool:
        trailed = bool(axes) and min(axes) + len(axes) == len(data.letters)
        return trailed and not arrangement.trails(axes)

    form = Form(recipe, traits=trait_if("reduction-off-last-axes", leaves_last))

    outputs = _collapsed(node, len(data.letters), axes)
    return axiswise(context, {0: data}, outputs, form, marked=axes)


def arg_reduction(node: Node, context: Context) -> Rule:
    """``n h w c -> n h w``"""
    data = whole(node.input(0))
    axis = axis_of(node, 0, len(data.letters))
    form = Form(with_attributes(node, axis=lambda a: a.position(axis)))
    outputs = _collapsed(node, len(data.letters), [axis])
    return axiswise(context, {0: data}, outputs, form, kinds={axis: Kind.WHOLE})


def softmax(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along one letter; before opset 13, along all from one letter on."""
    data = whole(node.input(0))
    rank, picks_first = len(data.letters), node.op == "Hardmax"
    if node.opset >= 13:
        axis = axis_of(node, -1, rank)

        moved = trait_if(
            "softmax-off-last-axis", lambda a: axis == rank - 1 and not a.trails([axis])
        )

        form = Form(with_attributes(node, axis=lambda a: a.position(axis)), traits=moved)
        kinds = {axis: Kind.WHOLE if picks_first else Kind.ONE_AXIS}
        return axiswise(context, {0: data}, outputs_like(node), form, kinds=kinds)

    tail = list(range(axis_of(node, 1, rank), rank))

    def fits(arrangement: Arrangement) -> bool:
        in_order = picks_first and sorted(tail, key=arrangement.position) == tail
        return arrangement.trails(tail) and (in_order or not picks_first)

    forms = [Form(with_attributes(node, axis=lambda a: a.positions(tail)[0]), fits)]
    if not picks_first:
        forms.append(decomposed(node, "softmax", decompose.softmax, tail))
    kinds = dict.fromkeys(tail, Kind.WHOLE) if picks_first else {}
    return axiswise(context, {0: data}, outputs_like(node), *forms, kinds=kinds, marked=tail)


def layer_norm(node: Node, context: Context) -> Rule:
    """``a b c, c, c -> a b c``, with the normalized letters last."""
    data = whole(node.input(0))
    rank = len(data.letters)
    tail = list(range(axis_of(node, -1, rank), rank))
    inputs = {0: data, **{i: aligned(node.input(i), rank) for i in (1, 2) if node.input(i)}}
    recipe = with_attributes(node, axis=lambda a: _from_end(a, tail))
    native = Form(recipe, lambda a: a.trails(tail))
    other = decomposed(node, "layer-norm", decompose.layer_norm, tail)
    return axiswise(context, inputs, outputs_like(node), native, other, marked=tail)


def _from_end(arrangement: Arrangement, letters: list[int]) -> int:
    """The first axis of `letters`, counted from the end as fusions in runtimes expect."""
    return arrangement.positions(letters)[0] - len(arrangement.axes)


def mean_variance_norm(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w``, over the named letters."""
    data = whole(node.input(0))
    axes = wrap_axes(node.attribute("axes", [0, 2, 3]), len(data.letters)) or list(data.letters)
    form = Form(with_attributes(node, axes=lambda a: a.positions(axes)))
    return axiswise(context, {0: data}, outputs_like(node), form, marked=axes, same_rank=True)


def _channels_second(arrangement: Arrangement) -> bool:
    """``n c ...``, at the rank that it had, where runtimes are tuned for it."""
    rank = len(arrangement.signature.letters)
    leading = arrangement.positions([0]), arrangement.positions([1])
    return leading == ([0], [1]) and len(arrangement.axes) == rank


_PER_CHANNEL = {
    "BatchNormalization": ("batch-norm", decompose.batch_norm),
    "InstanceNormalization": ("instance-norm", decompose.instance_norm),
}
"""The norms whose channels may be shuffled, each with its kind of rewrite and its recipe."""


def channel_norm(node: Node, context: Context) -> Rule:
    """``n c h w, c, ... -> n c h w``: BatchNormalization, InstanceNormalization and their like."""
    data = whole(node.input(0))
    if len(data.letters) < 2 or any(node.outputs[1:]) or node.attribute("training_mode", 0):
        raise Unknown("it updates its running statistics")
    if not node.attribute("spatial", 1):
        raise Unknown("its statistics are per position")
    spatial = list(data.letters[2:])
    forms = [Form(with_attributes(node), _channels_second)]
    inputs, kinds = {0: data}, {0: Kind.ONE_AXIS, 1: Kind.WHOLE}
    if node.op in _PER_CHANNEL:
        kind, recipe = _PER_CHANNEL[node.op]
        form = decomposed(node, kind, recipe, spatial)
        forms.append(form._replace(fits=lambda a: not a.shuffles(1) and form.fits(a)))
        inputs |= {index: vector(node.input(index), 1) for index in range(1, len(node.inputs))}
        kinds[1] = Kind.ONE_AXIS
    return axiswise(context, inputs, outputs_like(node), *forms, kinds=kinds, marked=spatial)


def global_pool(node: Node, context: Context) -> Rule:
    """``n c h w -> n c 1 1``"""
    spatial = list(range(2, len(input_shape(node))))

    def fits(arrangement: Arrangement) -> bool:
        channels = arrangement.layouts[0].shape[1:2]
        if channels != input_shape(node)[1:2] and static(channels) is None:
            return False  # onnxruntime pools an empty batch, but not an empty channel axis
        return (
            arrangement.positions(spatial) == spatial and len(arrangement.axes) == spatial[-1] + 1
        )

    forms = [Form(with_attributes(node), fits)]
    if node.op != "GlobalLpPool" or node.attribute("p", 2) in (1, 2):
        forms.append(decomposed(node, "global-pool", decompose.global_pool, spatial))
    return axiswise(context, {0: whole(node.input(0))}, outputs_like(node), *forms, marked=spatial)

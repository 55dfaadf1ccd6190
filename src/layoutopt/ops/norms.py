"""Normalizations, and their decompositions into ops that run in any layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import Shape
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axes_or_all, axis_of, input_shape, operand, shape_of
from layoutopt.ir.orders import Layout
from layoutopt.ops.registry import (
    AXES_REMAPPED,
    CHANNELS_FIRST,
    Family,
    define,
    fixed_types,
    like,
    type_of,
)
from layoutopt.rules.axiswise import (
    Arrangement,
    Form,
    aligned,
    axiswise,
    over_last_axis,
    trait_if,
    vector,
    whole,
)
from layoutopt.rules.decompose import StepWriter, decomposed
from layoutopt.rules.labels import Kind, Operand, holds, signature
from layoutopt.rules.rule import Argument, Candidate, Context, In, Recipe, Rule, Sizes, edited
from layoutopt.rules.shapes import same, unknown_dims


def _layer_norm_shapes(node: Node, facts: Facts) -> list[Shape]:
    shape = input_shape(node)
    axis = axis_of(node, -1, len(shape))
    statistics = (*shape[:axis], *[1] * (len(shape) - axis))
    return [shape, statistics, statistics]


def _simplified_norm_shapes(node: Node, facts: Facts) -> list[Shape]:
    """Past `axis`, the statistics have sizes of 1, but onnxruntime infers those of the input. It
    would refuse a Squeeze of them, so they count as unknown."""
    shape = input_shape(node)
    axis = axis_of(node, -1, len(shape))
    return [shape, (*shape[:axis], 1, *unknown_dims(len(shape) - axis - 1))]


def _layer_norm(node: Node, context: Context) -> Rule:
    """``a b c, c, c -> a b c``, with the normalized labels last."""
    rank = len(input_shape(node))
    tail = list(range(axis_of(node, -1, rank), rank))
    inputs = {index: aligned(node.input(index), rank) for index in filter(node.input, range(3))}

    def axis(arrangement: Arrangement) -> int:  # fusions in runtimes expect a negative one
        return arrangement.positions(tail)[0] - len(arrangement.axes)

    widens = trait_if("norm-gains-axes", lambda a: -axis(a) > len(tail))
    forms = (
        Form(lambda a: edited(node, axis=axis(a)), lambda a: a.trails(tail), widens),
        decomposed(node, "layer-norm", _layer_steps, tail),
    )
    return axiswise(node, context, *forms, inputs=inputs, marked=tail)


def _simplified_norm(node: Node, context: Context) -> Rule:
    rank = len(input_shape(node))
    if axis_of(node, -1, rank) != rank - 1 or len(input_shape(node, 1)) != 1:
        raise Unknown(_AXES_LAST)
    return over_last_axis(node, context)


def _embedded_shapes(node: Node, facts: Facts) -> list[Shape]:
    tokens = (*shape_of(node.input(0), 2), shape_of(node.input(2), 2)[1])
    return [tokens, tokens[:1], tokens]


def _embedded_types(node: Node) -> list[int]:
    real = type_of(node, 2) if type_of(node, 2) not in (Types.INT8, Types.UINT8) else Types.FLOAT
    return [real, Types.INT32, real]


def _layer_steps(writer: StepWriter, arrangement: Arrangement) -> str:
    normalized = writer.normalized(centred=writer.node.op == "LayerNormalization")
    result = writer.add("Mul", normalized, writer.wide(In(1)))
    return writer.add("Add", result, writer.wide(In(2))) if writer.node.input(2) else result


def _mean_variance_norm(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w``, over the named labels."""
    axes = axes_or_all(node.attribute("axes", [0, 2, 3]) or None, len(input_shape(node)))
    form = Form(lambda a: edited(node, axes=a.positions(axes)))
    return axiswise(node, context, form, marked=axes, same_rank=True)


def _channels_second(context: Context, arrangement: Arrangement) -> bool:
    """``n c ...``"""
    rank = context.kernel_rank(len(arrangement.signature.labels))
    leading = arrangement.positions([0]), arrangement.positions([1])
    return leading == ([0], [1]) and len(arrangement.axes) == rank


def _points_as_batch(
    operands: tuple[Operand, ...], port: int, layout: Layout
) -> Iterator[Candidate]:
    """``(n t) c h w``: a BatchNormalization takes whatever lies before its channels for a batch."""
    shared = signature(operands, ((1, Kind.ONE_AXIS),))
    axes = (layout.order and port in (0, len(operands) - 1) and shared.pieces(port, layout)) or []
    for at in (index for index, axis in enumerate(axes) if holds(axis, [1])):
        stored = tuple(chain(*axes[:at])), *axes[at:]
        layouts = tuple(filter(None, (shared.layout(i, stored) for i in range(len(operands)))))
        traits = () if any(axes[at + 1 :]) else ("points-as-batch",)
        if len(layouts) == len(operands) and any(piece.label for piece in stored[0]):
            yield Candidate(layouts, Recipe, traits)


def _per_channel(writer: StepWriter, arrangement: Arrangement, vector: Argument) -> Argument:
    """A vector in the shape in which it broadcasts along label 1."""
    shape = (-1, *[1] * (len(arrangement.axes) - 1 - arrangement.position(1)))
    if isinstance(vector, np.ndarray):
        return writer.number(vector.reshape(shape))
    return writer.add("Reshape", vector, Sizes(shape)) if len(shape) > 1 else vector


def _instance_steps(writer: StepWriter, arrangement: Arrangement) -> str:
    result = writer.normalized(centred=True)
    for op, index in (("Mul", 1), ("Add", 2)):
        data = operand(writer.node, index).data
        given = writer.wide(In(index)) if data is None else data
        result = writer.add(op, result, _per_channel(writer, arrangement, given))
    return result


def _batch_steps(writer: StepWriter, arrangement: Arrangement) -> str:
    stored = [operand(writer.node, index).data for index in range(1, 5)]
    epsilon = writer.node.attribute("epsilon", 1e-5)
    if any(each is None for each in stored):
        scale, bias, mean, variance = (writer.wide(In(index)) for index in range(1, 5))
        root = writer.add("Sqrt", writer.add("Add", variance, writer.number(epsilon)))
        gain = writer.add("Div", scale, root)
        factors: list[Argument] = [gain, writer.add("Sub", bias, writer.add("Mul", mean, gain))]
    else:
        scales, biases, means, variances = (np.asarray(each, np.float64) for each in stored)
        with np.errstate(all="ignore"):
            gains = scales / np.sqrt(variances + epsilon)
            factors = [writer.number(gains), writer.number(biases - means * gains)]
    factor, shift = (_per_channel(writer, arrangement, each) for each in factors)
    return writer.add("Add", writer.add("Mul", writer.wide(In(0)), factor), shift)


_PER_CHANNEL = {
    "BatchNormalization": ("batch-norm", _batch_steps),
    "InstanceNormalization": ("instance-norm", _instance_steps),
}
"""The norms whose channels may be shuffled, each with its kind of rewrite and its recipe."""


def _channel_norm(node: Node, context: Context) -> Rule:
    """``n c h w, c, ... -> n c h w``: BatchNormalization, InstanceNormalization and their like."""
    data = whole(node.input(0))
    if len(data.labels) < 2 or any(node.outputs[1:]) or node.attribute("training_mode", 0):
        raise Unknown("it updates its running statistics")
    if not node.attribute("spatial", 1):
        raise Unknown("its statistics are per position")
    spatial = list(data.labels[2:])
    forms = [Form(fits=partial(_channels_second, context))]
    inputs, kinds = {0: data}, {0: Kind.ONE_AXIS, 1: Kind.WHOLE}
    if node.op in _PER_CHANNEL:
        form = decomposed(node, *_PER_CHANNEL[node.op], spatial)
        forms.append(form._replace(fits=lambda a: not a.shuffles(1) and form.fits(a)))
        inputs |= {index: vector(node.input(index), 1) for index in range(1, len(node.inputs))}
        kinds[1] = Kind.ONE_AXIS
    rule = axiswise(node, context, *forms, inputs=inputs, kinds=kinds, marked=spatial)
    if node.op != "BatchNormalization" or not rule.signature:
        return rule
    as_batch = partial(_points_as_batch, rule.signature.operands)
    return replace(rule, proposers=(*rule.proposers, as_batch))


RUNNING_STATISTICS = ("mean", "variance")
_WEIGHTS = {1: "scale", 2: "bias"}
_AXES_LAST = "needs its normalized axes last"

_LAYER_NORM = Family(
    _AXES_LAST, _layer_norm, lambda _: _AXES_LAST, "axis epsilon stash_type", weights=_WEIGHTS
)
define(
    "LayerNormalization",
    _LAYER_NORM,
    shape=_layer_norm_shapes,
    types=lambda node: [type_of(node), *[node.attribute("stash_type", Types.FLOAT)] * 2],
)
define("RMSNormalization", _LAYER_NORM, shape=same, types=like(1))
define(
    "SimplifiedLayerNormalization",  # onnxruntime puts it in the standard domain
    _LAYER_NORM,
    rule=_simplified_norm,
    vectors=[1],
    shape=_simplified_norm_shapes,
    types=lambda node: [type_of(node, 1), node.attribute("stash_type", Types.FLOAT)],
    is_standard=False,
)
define(
    "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization",
    _LAYER_NORM,
    rule=lambda node, context: over_last_axis(node, context, [0, 1]),
    vectors=[2, 3, 4],
    shape=lambda node, facts: [*_layer_norm_shapes(node, facts), input_shape(node)],
    types=fixed_types(None, Types.FLOAT, Types.FLOAT, None),
    weights={2: "scale", 3: "bias"},
)
define(
    "ms.EmbedLayerNormalization ms.QEmbedLayerNormalization",
    Family("reads rows of token ids, and writes tokens first", shape=_embedded_shapes),
    types=_embedded_types,
)
define(
    "ms.GroupNorm ms.SkipGroupNorm",
    Family("runs in the layout that its attribute names", shape=same),
)
define(
    "MeanVarianceNormalization",
    Family(AXES_REMAPPED, _mean_variance_norm, shape=same),
    attributes="axes epsilon",
)

_CHANNEL_NORM = Family(CHANNELS_FIRST, _channel_norm, lambda _: CHANNELS_FIRST, shape=same)
define(
    "GroupNormalization InstanceNormalization",
    _CHANNEL_NORM,
    attributes="epsilon num_groups stash_type",
    vectors=[1, 2],
    weights=_WEIGHTS,
)
define(
    "BatchNormalization",
    _CHANNEL_NORM,
    attributes="epsilon momentum spatial training_mode",
    weights=_WEIGHTS | dict(enumerate(RUNNING_STATISTICS, 3)),
)
define("LRN", _CHANNEL_NORM, attributes="alpha beta bias size", channels_first=True)

"""Convolutions."""

from onnx import TensorProto as Types

from layoutopt.ir.dims import Dim, Shape, as_size, numel, similar
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape, shape_of
from layoutopt.ir.orders import EMPTY
from layoutopt.ops.conv_forms import ConvForms
from layoutopt.ops.matmul_forms import Suggestions
from layoutopt.ops.registry import (
    CHANNELS_FIRST,
    CHANNELS_FIRST_ONLY,
    Family,
    define,
    fixed_types,
    like,
    weight_index,
)
from layoutopt.rules import windows
from layoutopt.rules.axiswise import vector, whole
from layoutopt.rules.rule import Context, Rule
from layoutopt.rules.windows import BATCH, CHANNELS, FILTERS, WINDOW, Window


def _conv_shape(node: Node, facts: Facts) -> Shape:
    weights = input_shape(node, weight_index(node))
    batch, channels, *sizes = windows.image_dims(node, len(weights))
    facts.equate(channels, weights[1] * node.attribute("group", 1))
    window = Window(node, weights[2:])
    dims = [window.slide(*pair) for pair in enumerate(sizes)]
    facts.rule_out_zero(numel((*sizes, *dims)))  # a Conv takes an empty batch, but no empty image
    return windows.image_shape(node, batch, weights[0], dims)


def _transposed_shape(node: Node, facts: Facts) -> Shape:
    weights = input_shape(node, 1)
    batch, _, *sizes = windows.image_dims(node, len(weights))
    window = Window(node, weights[2:])
    extras = node.attribute("output_padding") or [0] * len(sizes)
    dims: list[Dim] = []
    for size, stride, reach, padding, extra in zip(
        sizes, window.strides, window.reach, window.padding, extras
    ):
        if not window.same:
            dims.append(as_size((size - 1) * stride + extra + reach - padding))
        elif isinstance(reach, int) and reach >= stride and not extra:
            dims.append(size * stride)
        else:
            dims.append(similar(size, stride))
    if given := node.attribute("output_shape"):
        dims = given[-len(sizes) :]
    return (batch, weights[1] * node.attribute("group", 1), *dims)


def _conv(node: Node, context: Context) -> Rule:
    """``n c h w, o c h w, o -> n o h w``; depthwise, ``o`` is ``c``."""
    weights, groups = input_shape(node, 1), node.attribute("group", 1)
    spatial, is_depthwise = range(3, len(weights) + 1), groups > 1 and weights[:2] == (groups, 1)
    channels = FILTERS if is_depthwise else CHANNELS
    operands = [
        whole(node.input(0), [BATCH, channels, *spatial]),
        whole(node.input(1), [FILTERS, CHANNELS, *spatial]),
        *([vector(node.input(2), FILTERS)] if node.input(2) else []),
        whole(node.output(0), [BATCH, FILTERS, *spatial]),
    ]
    proposers = windows.lowering(node, context.max_rank, operands, weights[2:])
    if groups == 1 or is_depthwise:
        proposers.append(windows.reindexing(operands))
    if (context.rewrites or weights[0] == 1) and not any(EMPTY in each.shape for each in operands):
        forms = ConvForms(node, context, operands, window := Window(node, weights[2:]))
        pointwise = {*weights[2:], *window.strides, groups} == {1} and not any(window.pads)
        if pointwise and weights[0] == 1:
            proposers.append(forms.rows_as_batch)
        if pointwise and "conv-to-matmul" in context.rewrites:
            as_product = Suggestions(node, context, operands, spatial[0], CHANNELS, FILTERS)
            proposers.append(as_product.propose)
        if groups == 1 and not context.rewrites.isdisjoint(("first-conv", "blocks-into-conv")):
            proposers.append(forms.larger_kernel)
        if "batch-into-dilation" in context.rewrites:
            proposers.append(forms.dilated)
        if "conv-transpose" in context.rewrites:
            proposers.append(forms.transposed)
    if not proposers:
        raise Unknown("it needs channels first, and in their groups")
    return Rule(tuple(range(len(operands) - 1)), (0,), tuple(proposers))


def _mult_adds(node: Node) -> Dim:
    """Each output element reads one filter, which spans only its own group's channels."""
    return numel(shape_of(node.output(0))) * numel(shape_of(node.input(weight_index(node)))[1:])


def _transposed_mult_adds(node: Node) -> Dim:
    """Each input element is spread through one filter."""
    return numel(shape_of(node.input(0))) * numel(shape_of(node.input(1))[1:])


_FIXED = Family(
    CHANNELS_FIRST_ONLY,
    shape=_conv_shape,
    mult_adds=_mult_adds,
    weights={1: "W", 2: "B"},
    channels_first=True,
)
define(
    "Conv",
    _FIXED,
    layout=f"{CHANNELS_FIRST}, though its weights absorb a shuffle",
    rule=_conv,
    attributes=f"{WINDOW} group",
    needs=lambda _: CHANNELS_FIRST,
    ends_fusion=True,
)
define("ConvInteger", _FIXED, types=fixed_types(Types.INT32), weights={1: "W"})
define("ConvTranspose", _FIXED, shape=_transposed_shape, mult_adds=_transposed_mult_adds)
define("DeformConv", _FIXED, shape=None, weights={1: "W", 3: "B"})
define("QLinearConv", _FIXED, types=like(7), weights={3: "W", 8: "B"})
define("ms.FusedConv", _FIXED)
define("ms.QLinearConv", _FIXED, types=like(7), weights={3: "W", 8: "B"}, channels_first=False)

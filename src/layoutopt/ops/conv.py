"""Convolutions."""

from collections.abc import Iterator

from onnx import TensorProto
from onnx import TensorProto as Types

from layoutopt.ir.dims import Dim, Shape, as_size, nominal, numel, static, symbol
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, input_shape, operand, shape_of
from layoutopt.ir.orders import EMPTY, Layout, natural, permuted
from layoutopt.ops.matmul_candidates import Suggestions
from layoutopt.ops.registry import (
    CHANNELS_FIRST,
    CHANNELS_FIRST_ONLY,
    OPS,
    Family,
    define,
    fixed_types,
    is_constant,
    like,
    weight_index,
)
from layoutopt.rules.axiswise import vector, whole
from layoutopt.rules.choices import Choice, Context, Proposer, Rule, itself
from layoutopt.rules.windows import (
    BATCH,
    CHANNELS,
    FILTERS,
    Window,
    image_dims,
    image_kinds,
    image_shape,
    reindexing,
)


def _conv_shape(node: Node, facts: Facts) -> Shape:
    weights = input_shape(node, weight_index(node))
    batch, channels, *sizes = image_dims(node, len(weights))
    facts.equate(channels, weights[1] * node.attribute("group", 1))
    window = Window(node, weights[2:])
    dims = [window.slide(*pair) for pair in enumerate(sizes)]
    facts.rule_out_zero(numel((*sizes, *dims)))  # a Conv takes an empty batch, but no empty image
    return image_shape(node, batch, weights[0], dims)


def _transposed_shape(node: Node, facts: Facts) -> Shape:
    weights = input_shape(node, 1)
    batch, _, *sizes = image_dims(node, len(weights))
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
            dims.append(symbol(nominal=nominal(size) * stride))
    if given := node.attribute("output_shape"):
        dims = given[-len(sizes) :]
    return (batch, weights[1] * node.attribute("group", 1), *dims)


def _conv(node: Node, context: Context) -> Rule:
    """``n c h w, o c h w, o -> n o h w``; depthwise, ``o`` is ``c``."""
    weights, groups = input_shape(node, 1), node.attribute("group", 1)
    rank, kinds = len(weights), image_kinds(len(weights))
    spatial = range(3, rank + 1)
    read = CHANNELS
    if groups != 1:
        if weights[:2] != (groups, 1):
            raise Unknown("it needs channels first, and in their groups")
        read = FILTERS
    operands = [
        whole(node.input(0), [BATCH, read, *spatial]),
        whole(node.input(1), [FILTERS, CHANNELS, *spatial]),
        *([vector(node.input(2), FILTERS)] if node.input(2) else []),
        whole(node.output(0), [BATCH, FILTERS, *spatial]),
    ]
    proposers = [reindexing(node, operands, kinds)]
    if context.rewrites and groups == 1 and not any(EMPTY in each.shape for each in operands):
        window = Window(node, weights[2:])
        pointwise = numel(weights[2:]) == 1 and set(window.strides) == {1} and not any(window.pads)
        if pointwise and "conv-to-matmul" in context.rewrites:
            as_product = Suggestions(node, context, operands, spatial[0], CHANNELS, FILTERS)
            proposers.append(as_product.propose)
        if "first-conv" in context.rewrites and _comes_first(node):
            proposers.append(_channels_last(node, window))
    return Rule(tuple(range(len(operands) - 1)), (0,), tuple(proposers))


_MAX_PREPROCESSING = 64


def _comes_first(node: Node) -> bool:
    """Whether only a little preprocessing lies between the model's inputs and `node`."""
    pending: list[Value] = [operand(node, 0)]
    for _ in range(_MAX_PREPROCESSING):
        if not pending:
            return True
        if producer := pending.pop().producer:
            if OPS[producer.op].mult_adds or OPS[producer.op].channels_first:
                break
            pending += [v for v in producer.reads() if v.data is None and not is_constant(v)]
    return False


def _channels_last(node: Node, window: Window) -> Proposer:
    """``n 1 h (w c), o 1 h (w c) -> n o h w``: the last axis steps over whole pixels."""
    data, weights = natural(operand(node, 0)).shape, natural(operand(node, 1)).shape
    perm = (0, *range(2, len(data)), 1)

    def folded(shape: tuple[Dim, ...]) -> Layout:
        return Layout(permuted(shape, perm), (shape[0], 1, *shape[2:-1], shape[-1] * shape[1]))

    def propose(port: int, layout: Layout) -> Iterator[Choice]:
        kernel, pads = static(folded(weights).shape[2:]), _explicit_pads(window, data[2:])
        channels = data[1]
        if port or not layout.order or layout.order != folded(data).order or pads is None:
            return
        if kernel is None or not isinstance(channels, int) or window.dilations[-1] != 1:
            return
        if operand(node, 0).dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
            return
        last = len(kernel) - 1
        attributes = {
            "auto_pad": None,
            "kernel_shape": list(kernel),
            "strides": [*window.strides[:-1], window.strides[-1] * channels],
            "pads": [p * channels if i % len(kernel) == last else p for i, p in enumerate(pads)],
        }
        rest = [natural(value) for value in (*node.inputs[2:], *node.outputs) if value]
        layouts = (folded(data), folded(weights), *rest)
        yield Choice(layouts, lambda: [itself(node, attributes=attributes)], ("first-conv",))

    return propose


def _explicit_pads(window: Window, sizes: tuple[Dim, ...]) -> list[int] | None:
    if not window.same:
        return window.pads
    starts, ends = [], []
    for axis, size in enumerate(sizes):
        needed = (window.slide(axis, size) - 1) * window.strides[axis] + window.reach[axis] - size
        if not isinstance(needed, int) or needed < 0:
            return None
        starts.append((needed + (window.auto_pad == "SAME_LOWER")) // 2)
        ends.append(needed - starts[-1])
    return starts + ends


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
    needs=lambda _: CHANNELS_FIRST,
    ends_fusion=True,
)
define("ConvInteger", _FIXED, types=fixed_types(Types.INT32), weights={1: "W"})
define("ConvTranspose", _FIXED, shape=_transposed_shape, mult_adds=_transposed_mult_adds)
define("DeformConv", _FIXED, shape=None, weights={1: "W", 3: "B"})
define("QLinearConv", _FIXED, types=like(7), weights={3: "W", 8: "B"})
define("ms.FusedConv", _FIXED)

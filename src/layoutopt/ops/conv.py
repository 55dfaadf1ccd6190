"""Convolutions."""

from collections.abc import Iterator
from functools import partial

from onnx import TensorProto
from onnx import TensorProto as Types

from layoutopt.ir.dims import Dim, Shape, as_size, nominal, numel, static, symbol
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, input_shape, operand, shape_of
from layoutopt.ir.orders import EMPTY, UNCHANGED, Layout, permuted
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
from layoutopt.rules.labels import Kind, Operand, Piece, signature
from layoutopt.rules.rule import Candidate, Context, Proposer, Rule, itself
from layoutopt.rules.windows import (
    BATCH,
    CHANNELS,
    FILTERS,
    WINDOW,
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
    one_filter = weights[0] == 1 and rank == 4
    if (
        (context.rewrites or one_filter)
        and groups == 1
        and not any(EMPTY in each.shape for each in operands)
    ):
        window = Window(node, weights[2:])
        pointwise = numel(weights[2:]) == 1 and set(window.strides) == {1} and not any(window.pads)
        if pointwise and one_filter:
            proposers.append(_rows_as_batch(node, operands))
        if pointwise and "conv-to-matmul" in context.rewrites:
            as_product = Suggestions(node, context, operands, spatial[0], CHANNELS, FILTERS)
            proposers.append(as_product.propose)
        if not context.rewrites.isdisjoint(("first-conv", "blocks-into-conv")):
            proposers.append(partial(_with_larger_kernel, node, context, operands, window))
    return Rule(tuple(range(len(operands) - 1)), (0,), tuple(proposers))


def _rows_as_batch(node: Node, operands: list[Operand]) -> Proposer:
    """``(n h) c 1 w -> (n h) 1 1 w``, for a 1x1 Conv with one filter, as in a box head."""
    (n, c, h, w), others = operands[0].shape, operands[1:-1]
    data = Layout(permuted((n, c, h, w), (0, 2, 1, 3)), (n * h, c, 1, w))
    layouts = (
        data,
        *(Layout(UNCHANGED, each.shape) for each in others),
        Layout(UNCHANGED, (n * h, 1, 1, w)),
    )
    candidate = Candidate(layouts, lambda: [itself(node)], ("conv-rows-as-batch",))
    suits = 0, data.order
    return lambda port, layout: [candidate] if data.order and (port, layout.order) == suits else []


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


def _with_larger_kernel(
    node: Node, context: Context, operands: list[Operand], window: Window, port: int, layout: Layout
) -> Iterator[Candidate]:
    """``n c (h i) (w j), o c (h i) (w j) -> n o h w``, where the channels were ``c i j``.

    Channels that are stored inside a spatial axis stay there, and the kernel, stride and pads grow
    to step over them. That absorbs a space-to-depth, and with ``c i`` empty it reads channels last.
    """
    data, weights = operands[:2]
    shared = signature((data, weights), tuple((label, Kind.WHOLE) for label in data.labels[2:]))
    pieces = [
        piece
        for axis in (not port and layout.order and shared.pieces(0, layout)) or ()
        for piece in axis
    ]
    present = [label for label, size in zip(*data[:2]) if label != CHANNELS and size != 1]
    if [piece for piece in pieces if piece.label != CHANNELS] != list(map(Piece, present)):
        return
    inside: dict[int, list[Piece]] = {label: [] for label in (CHANNELS, *data.labels[2:])}
    owner = CHANNELS if data.shape[0] == 1 else BATCH
    for piece in pieces:
        if piece.label != CHANNELS:
            owner = CHANNELS if piece.label == BATCH else piece.label
        elif owner == BATCH:
            return
        else:
            inside[owner].append(piece)
    rest = [tuple(inside[CHANNELS]), *((Piece(k), *inside[k]) for k in data.labels[2:])]
    moved, kernel = (
        shared.layout(0, [(Piece(BATCH),), *rest]),
        shared.layout(1, [(Piece(FILTERS),), *rest]),
    )
    pads, holders = _explicit_pads(window, data.shape[2:]), [k for k in inside if inside[k]]
    if not moved or not kernel or pads is None or holders in ([], [CHANNELS]):
        return
    sizes, own = static(kernel.shape[2:]), static(weights.shape[2:])
    kind = "blocks-into-conv" if len(holders) > 1 else "first-conv"
    if (
        not sizes
        or not own
        or kind not in context.rewrites
        or (kind == "first-conv" and not _comes_first(node))
    ):
        return
    growth = [new // old for new, old in zip(sizes, own)]
    if operand(node, 0).dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16) or any(
        factor > 1 and step > 1 for factor, step in zip(growth, window.dilations)
    ):
        return
    attributes = {
        "auto_pad": None,
        "kernel_shape": list(sizes),
        "strides": [stride * factor for stride, factor in zip(window.strides, growth)],
        "pads": [pad * factor for pad, factor in zip(pads, growth * 2)],
    }
    layouts = (moved, kernel, *(Layout(UNCHANGED, each.shape) for each in operands[2:]))
    yield Candidate(layouts, lambda: [itself(node, attributes=attributes)], (kind,))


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

"""Rules for convolutions and pools, whose axes must stay in order.

They still leave one freedom: the indexes *within* the batch and channel axes may be shuffled, if
the weights are shuffled to match. That is how a channel shuffle disappears into a Conv.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product

from onnx import TensorProto

from layoutopt.ir import families
from layoutopt.ir.dims import Dim, numel, static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, input_shape, operand
from layoutopt.ir.orders import EMPTY, Layout, natural, permuted, shape_after
from layoutopt.rules.axiswise import vector, whole
from layoutopt.rules.choices import Choice, Context, Proposer, Rule, is_constant, itself
from layoutopt.rules.letters import Axis, Kind, Operand, Piece, signature
from layoutopt.rules.products import Suggestions
from layoutopt.shapes.windows import Window

_BATCH, _FILTERS, _CHANNELS = 0, 1, 2


def reindexing(node: Node, operands: list[Operand], kinds: Mapping[int, Kind]) -> Proposer:
    """Every operand keeps its shape; the letters of kind ONE_AXIS may be shuffled."""
    shuffles: list[Axis] = []

    def propose(port: int, layout: Layout) -> Iterator[Choice]:
        if shape_after(operands[port].shape, layout.order) is not None:
            return  # it moves whole axes, as nearly every proposal does
        shared = signature(tuple(operands), tuple(kinds.items()))
        axes = list(filter(None, shared.pieces(port, layout) or []))
        present = [letter for letter, size in shared.sizes[port].items() if size != 1]
        fresh = [axis for axis in axes if len(axis) > 1 and axis not in shuffles]
        if not fresh or [axis[0].letter for axis in axes] != present:
            return
        shuffles.extend(fresh)
        options = [
            [(Piece(letter),), *(axis for axis in shuffles if axis[0].letter == letter)]
            for letter in shared.letters
        ]
        for chosen in product(*options):
            by_letter = dict(zip(shared.letters, chosen))
            layouts = [
                shared.layout(index, [by_letter[letter] for letter in each.letters])
                for index, each in enumerate(shared.operands)
            ]
            if None not in layouts:
                yield Choice(tuple(filter(None, layouts)), lambda: [itself(node)])

    return propose


def _kinds(rank: int) -> dict[int, Kind]:
    return {letter: Kind.ONE_AXIS if letter < 3 else Kind.WHOLE for letter in range(rank + 1)}


def pool(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w``"""
    if any(node.outputs[1:]):
        raise Unknown("its indices count elements in storage order")
    rank = len(input_shape(node))
    letters = [_BATCH, *range(_CHANNELS, rank + 1)]
    operands = [whole(node.input(0), letters), whole(node.output(0), letters)]
    kinds = {letter: kind for letter, kind in _kinds(rank).items() if letter != _FILTERS}
    return Rule((0,), (0,), (reindexing(node, operands, kinds),))


def conv(node: Node, context: Context) -> Rule:
    """``n c h w, o c h w, o -> n o h w``; depthwise, ``o`` is ``c``."""
    weights, groups = input_shape(node, 1), node.attribute("group", 1)
    rank, kinds = len(weights), _kinds(len(weights))
    spatial = range(3, rank + 1)
    read = _CHANNELS
    if groups != 1:
        if weights[:2] != (groups, 1):
            raise Unknown("it needs channels first, and in their groups")
        read = _FILTERS
    operands = [
        whole(node.input(0), [_BATCH, read, *spatial]),
        whole(node.input(1), [_FILTERS, _CHANNELS, *spatial]),
        *([vector(node.input(2), _FILTERS)] if node.input(2) else []),
        whole(node.output(0), [_BATCH, _FILTERS, *spatial]),
    ]
    proposers = [reindexing(node, operands, kinds)]
    if context.rewrites and groups == 1 and not any(EMPTY in each.shape for each in operands):
        window = Window(node, weights[2:])
        pointwise = numel(weights[2:]) == 1 and set(window.strides) == {1} and not any(window.pads)
        if pointwise and "conv-to-matmul" in context.rewrites:
            as_product = Suggestions(node, context, operands, spatial[0], _CHANNELS, _FILTERS)
            proposers.append(as_product.propose)
        if "first-conv" in context.rewrites and _comes_first(node):
            proposers.append(_channels_last(node, window))
    return Rule(tuple(range(len(operands) - 1)), (0,), tuple(proposers))


_MIXERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", *families.POOLS})
_MAX_PREPROCESSING = 64


def _comes_first(node: Node) -> bool:
    """Whether only a little preprocessing lies between the model's inputs and `node`."""
    pending: list[Value] = [operand(node, 0)]
    for _ in range(_MAX_PREPROCESSING):
        if not pending:
            return True
        if producer := pending.pop().producer:
            if producer.op in _MIXERS:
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

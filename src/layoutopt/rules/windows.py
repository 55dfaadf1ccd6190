"""What convolutions and pools share: a sliding window, and axes that must stay in order.

They still leave one freedom: the indexes *within* the batch and channel axes may be shuffled, if
the weights are shuffled to match. That is how a channel shuffle disappears into a Conv. Where
runtimes and the standard round an output's size differently, that dim is left unknown.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, combinations, product, repeat

from layoutopt.ir.dims import (
    Dim,
    Shape,
    as_size,
    floordiv,
    never_negative,
    nominal,
    numel,
    opaque,
    similar,
    symbol,
)
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, operand
from layoutopt.ir.orders import EMPTY, UNCHANGED, Layout, permuted, shape_after
from layoutopt.rules.labels import Axis, Kind, Operand, Piece, signature
from layoutopt.rules.rule import Candidate, Proposer, Recipe, edited

BATCH, FILTERS, CHANNELS = 0, 1, 2
WINDOW = "auto_pad dilations kernel_shape pads strides"
"""The attributes that describe a window."""


class Window:
    """A sliding window's attributes, with their defaults filled in."""

    def __init__(self, node: Node, kernel: Shape) -> None:
        rank = len(kernel)
        self.auto_pad: str = node.attribute("auto_pad") or "NOTSET"
        self.strides: list[int] = node.attribute("strides") or [1] * rank
        self.dilations: list[int] = node.attribute("dilations") or [1] * rank
        self.pads: list[int] = (self.auto_pad == "NOTSET" and node.attribute("pads")) or (
            [0] * 2 * rank
        )
        lengths = (len(self.strides), len(self.dilations), len(self.pads) / 2)
        if lengths != (rank,) * 3 or min(self.strides, default=0) < 1:
            raise Unknown("its window does not fit its rank")
        self.reach = [(size - 1) * step + 1 for size, step in zip(kernel, self.dilations)]
        self.padding = [a + b for a, b in zip(self.pads, self.pads[rank:])]
        self.same = self.auto_pad.startswith("SAME")

    def slide(self, axis: int, size: Dim, ceil: bool = False, pools: bool = False) -> Dim:
        """The number of windows. A Conv fails on an input smaller than one, but a pool runs."""
        stride = self.strides[axis]
        if self.same:
            return as_size(floordiv(size + stride - 1, stride))
        room = size + self.padding[axis] - self.reach[axis]
        steps = floordiv(room, stride)
        if isinstance(room, int) and room < 0:
            return symbol(nominal=1)
        if pools and not ceil and steps * stride != room and not never_negative(room + 1):
            return opaque("windows", (room, stride), max(nominal(steps) + 1, 1))
        if ceil and steps * stride != room:
            steps = steps + 1
            inside = size + self.pads[axis] - steps * stride
            if not (isinstance(inside, int) and inside > 0 and self.auto_pad == "NOTSET"):
                return similar(steps + 1)
        return as_size(steps + 1)


def image_dims(node: Node, rank: int) -> Shape:
    shape = operand(node, 0).shape
    if shape is None:
        shape = (symbol(nominal=1), *(symbol() for _ in range(rank - 1)))
    if len(shape) != rank or rank < 3:
        raise Unknown("its window does not fit its rank")
    return (shape[0], shape[-1], *shape[1:-1]) if node.attribute("channels_last", 0) else shape


def image_shape(node: Node, batch: Dim, channels: Dim, sizes: list[Dim]) -> Shape:
    last = node.attribute("channels_last", 0)
    return (batch, *sizes, channels) if last else (batch, channels, *sizes)


def reindexing(
    operands: list[Operand], free: Collection[int] = (BATCH, FILTERS, CHANNELS)
) -> Proposer:
    """Every operand keeps its shape, and the indexes within the labels `free` may be shuffled."""
    labels = dict.fromkeys(label for each in operands for label in each.labels)
    kinds = tuple((label, Kind.ONE_AXIS if label in free else Kind.WHOLE) for label in labels)
    shuffles: list[Axis] = []

    def propose(port: int, layout: Layout) -> Iterator[Candidate]:
        if shape_after(operands[port].shape, layout.order) is not None:
            return  # it moves whole axes, as nearly every proposal does
        shared = signature(tuple(operands), kinds)
        axes = list(filter(None, shared.pieces(port, layout) or []))
        present = [label for label, size in shared.sizes[port].items() if size != 1]
        fresh = [axis for axis in axes if len(axis) > 1 and axis not in shuffles]
        if not fresh or [axis[0].label for axis in axes] != present:
            return
        shuffles.extend(fresh)
        options = [
            [(Piece(label),), *(axis for axis in shuffles if axis[0].label == label)]
            for label in shared.labels
        ]
        for chosen in product(*options):
            by_label = dict(zip(shared.labels, chosen))
            layouts = [
                shared.layout(index, [by_label[label] for label in each.labels])
                for index, each in enumerate(shared.operands)
            ]
            if None not in layouts:
                yield Candidate(tuple(filter(None, layouts)), Recipe)

    return propose


def lowering(node: Node, max_rank: int, operands: list[Operand], kernel: Shape) -> list[Proposer]:
    """The ways to run a window at the rank limit, if it is past that. Some spatial axes go.

    ``n c (t k) h w, o c k h w -> n o t h w``: where the windows tile an axis, their number ``t``
    joins the batch, and their taps ``k`` the channels. That covers a Conv of each frame, and one
    over its whole input. An axis with windows of one element can also join another such axis.
    """
    data, result, excess = operands[0].shape, operands[-1].shape, len(kernel) + 2 - max_rank
    if not 0 < excess < len(kernel) or EMPTY in data:
        return []
    window, axes, sizes, counts = Window(node, kernel), range(len(kernel)), data[2:], result[2:]
    tiled = [
        axis
        for axis, taps in enumerate(kernel)
        if window.reach[axis] == taps
        and (window.strides[axis] == taps or counts[axis] == 1)
        and (sizes[axis], window.padding[axis]) == (counts[axis] * taps, 0)
        and (taps == 1 or len(operands) > 2)  # a pool has no weight to sum its channels with
    ]
    single = {axis for axis in tiled if kernel[axis] == window.strides[axis] == 1}
    candidates = []
    for gone in combinations(tiled, excess):
        kept = [axis for axis in axes if axis not in gone]
        # Spatial axis `a` is parted into axis 2 + 2a, its windows, and axis 3 + 2a, their taps.
        outer, inner = [2 + 2 * axis for axis in gone], [3 + 2 * axis for axis in gone]
        spatial = [(2 + 2 * axis, 3 + 2 * axis) for axis in kept]
        ways: list[list[Sequence[int]]] = [[(0, *outer), (1, *inner), *spatial]]
        if single.issuperset(gone) and (host := min(single - {*gone}, default=None)) is not None:
            joined = sorted([*outer, 2 + 2 * host])
            ways.append([(0,), (1,), *(joined if a == host else s for a, s in zip(kept, spatial))])
        taps = [kernel[axis] if axis in gone else 1 for axis in axes]
        rows = [counts[axis] if axis in gone else sizes[axis] for axis in axes]
        edits = {
            name: [entry for index, entry in enumerate(entries) if index % len(kernel) in kept]
            for name in ("dilations", "kernel_shape", "pads", "strides")
            if (entries := node.attribute(name))
        }
        for groups in ways:
            layouts = [Layout(UNCHANGED, each.shape) for each in operands]
            layouts[0] = _grouped((*data[:2], *chain(*zip(rows, taps))), groups)
            layouts[-1] = _grouped((*result[:2], *chain(*zip(counts, repeat(1)))), groups)
            if len(operands) > 2:
                parted = *operands[1].shape[:2], *chain(*zip(repeat(1), kernel))
                layouts[1] = _grouped(parted, groups)
            candidates.append(Candidate(tuple(layouts), partial(edited, node, **edits)))
    return [lambda port, layout: candidates] if candidates else []


def _grouped(shape: Shape, groups: Sequence[Sequence[int]]) -> Layout:
    """The layout that has each group of axes as one. Any other axis has size 1."""
    merged = tuple(numel(shape[axis] for axis in group) for group in groups)
    return Layout(permuted(shape, tuple(chain(*groups))), merged)

"""What convolutions and pools share: a sliding window, and axes that must stay in order.

They still leave one freedom: the indexes *within* the batch and channel axes may be shuffled, if
the weights are shuffled to match. That is how a channel shuffle disappears into a Conv. Where
runtimes and the standard round an output's size differently, that dim is left unknown.
"""

from collections.abc import Iterator, Mapping
from itertools import product

from layoutopt.ir.dims import Dim, Shape, as_size, floordiv, never_negative, nominal, opaque, symbol
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, operand
from layoutopt.ir.orders import Layout, shape_after
from layoutopt.rules.labels import Axis, Kind, Operand, Piece, signature
from layoutopt.rules.rule import Candidate, Proposer, itself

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
                return symbol(nominal=nominal(steps) + 1)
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


def image_kinds(rank: int) -> dict[int, Kind]:
    return {label: Kind.ONE_AXIS if label < 3 else Kind.WHOLE for label in range(rank + 1)}


def reindexing(node: Node, operands: list[Operand], kinds: Mapping[int, Kind]) -> Proposer:
    """Every operand keeps its shape; the labels of kind ONE_AXIS may be shuffled."""
    shuffles: list[Axis] = []

    def propose(port: int, layout: Layout) -> Iterator[Candidate]:
        if shape_after(operands[port].shape, layout.order) is not None:
            return  # it moves whole axes, as nearly every proposal does
        shared = signature(tuple(operands), tuple(kinds.items()))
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
                yield Candidate(tuple(filter(None, layouts)), lambda: [itself(node)])

    return propose

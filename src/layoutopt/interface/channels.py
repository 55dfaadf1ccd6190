"""Finds the channel axis of a tensor, from the convolutions and pools that it reaches.

Each axis is followed, with and against the flow of data, through the ops that hand it on whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from layoutopt.ir.dims import Shape, numel
from layoutopt.ir.families import (
    ACTIVATIONS,
    BIASED_ACTIVATIONS,
    BROADCASTING,
    CONVERSIONS,
    DEQUANTIZE,
    GLOBAL_POOLS,
    POOLS,
    QUANTIZE,
    QUANTIZED_BROADCASTING,
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
)
from layoutopt.ir.model import Graph, Node, Value, readers_of
from layoutopt.ir.names import Perm

IMAGE_RANKS = range(3, 6)

POINTWISE = ACTIVATIONS | BROADCASTING | CONVERSIONS | QUANTIZE | DEQUANTIZE

_CHANNELS_FIRST = POOLS | GLOBAL_POOLS | {
    *("Conv", "ConvInteger", "ConvTranspose", "DeformConv", "QLinearConv"),
    *("DepthToSpace", "GridSample", "LRN", "MaxRoiPool", "MaxUnpool", "RoiAlign", "SpaceToDepth"),
}  # fmt: skip
_BROADCASTS = POINTWISE | BIASED_ACTIVATIONS | {*QUANTIZED_BROADCASTING, "Expand"}
_KEEPS_AXES = REDUCTIONS | SOFTMAXES | {
    *("ArgMax", "ArgMin", "Concat", "CumSum", "Dropout", "DynamicQuantizeLinear", "Gather", "Pad"),
    *("MatMul", "MatMulInteger", "QLinearMatMul", "Resize", "Slice", "Split", "Tile", "Upsample"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("LpNormalization", "MeanVarianceNormalization", "RMSNormalization"),
}  # fmt: skip
"""If these keep the rank of their first input, each axis keeps its meaning."""

_Axis = tuple[Value, int]


@dataclass(frozen=True)
class ImageLayout:
    """Which axis of a tensor holds the channels, and which are known to be spatial."""

    rank: int
    channel: int
    spatial: frozenset[int]

    def perm_to(self, channels_first: bool) -> Perm | None:
        """The perm that moves the channels to the front or the back; None if they are there.

        The front is behind the batch axis, unless there is none, as in ``[H,W,C]``.

        >>> ImageLayout(4, 3, frozenset({1, 2})).perm_to(channels_first=True)
        (0, 3, 1, 2)
        """
        last = self.rank - 1
        if not channels_first:
            target = last
        elif self.channel < min(self.spatial, default=last):
            target = self.channel
        else:
            target = 0 if 0 in self.spatial else 1
        others = [axis for axis in range(self.rank) if axis != self.channel]
        return (
            None if target == self.channel else (*others[:target], self.channel, *others[target:])
        )


class ChannelFinder:
    """Answers for the tensors of one graph, whose shapes have been inferred."""

    def __init__(self, graph: Graph) -> None:
        self.readers = readers_of(graph.nodes)
        self._roles: dict[_Axis, set[int]] = {}

    def layout(self, value: Value) -> ImageLayout | None:
        """None if the tensor reaches no convolution or pool, or if they disagree."""
        shape = value.shape or ()
        roles = [self._roles_of((value, axis)) for axis in range(len(shape))]
        channels = [axis for axis, found in enumerate(roles) if 1 in found]
        spatial = {axis for axis, found in enumerate(roles) if max(found, default=0) > 1}
        if not channels and spatial:
            # A single channel leaves no trace in a Reshape, but it is the axis that is left over.
            rest = [axis for axis in range(1, len(shape)) if axis not in spatial]
            channels = rest if all(shape[axis] == 1 for axis in rest) else []
        if len(channels) != 1:
            return None
        return ImageLayout(len(shape), channels[0], frozenset(spatial - {*channels}))

    def _roles_of(self, start: _Axis) -> set[int]:
        """The places that an axis takes in convolutions and pools: 0 for N, 1 for C and so on."""
        if start in self._roles:
            return self._roles[start]
        roles = self._roles[start] = set()
        pending = [start]
        while pending:
            value, axis = here = pending.pop()
            for node in filter(None, (value.producer, *self.readers[value])):
                if node.op in _CHANNELS_FIRST and value in (node.input(0), node.output(0)):
                    roles.add(axis)
                for there in _linked(node, here):
                    if there not in self._roles:
                        self._roles[there] = roles
                        pending.append(there)
        return roles


def transpose_perm(node: Node) -> Perm:
    """The perm of a Transpose, which by default reverses the axes."""
    source = node.input(0)
    rank = len(source.shape or ()) if source else 0
    return tuple(node.attribute("perm") or reversed(range(rank)))


def _linked(node: Node, here: _Axis) -> Iterator[_Axis]:
    """The axes on the other side of `node` that are the same axis as `here`."""
    value, axis = here
    joins = node.op in _BROADCASTS or node.op == "Concat"
    splits = node.op == "Split"
    if value.producer is node:
        if splits or value is node.output(0):
            for source in filter(None, node.inputs if joins else node.inputs[:1]):
                yield from (
                    (source, old) for old, new in _pairs(node, source, value) if new == axis
                )
    elif joins or value is node.input(0):
        for result in filter(None, node.outputs if splits else node.outputs[:1]):
            yield from ((result, new) for old, new in _pairs(node, value, result) if old == axis)


def _pairs(node: Node, source: Value, result: Value) -> list[tuple[int, int]]:
    """Which axis of `source` becomes which axis of `result`."""
    old, new = source.shape, result.shape
    if old is None or new is None or node.opaque or source.weight is not None:
        return []
    if node.op == "Transpose":
        return [(axis, place) for place, axis in enumerate(transpose_perm(node))]
    if node.op in _BROADCASTS:
        aligned = zip(reversed(range(len(old))), reversed(range(len(new))))
        return [(before, after) for before, after in aligned if old[before] != 1 or new[after] == 1]
    if node.op in RESHAPES:
        return _reshape_pairs(old, new)
    if node.op in _KEEPS_AXES and len(old) == len(new):
        return [(axis, axis) for axis in range(len(old))]
    if node.op == "Gather" and len(old) == len(new) + 1:
        dropped = node.attribute("axis", 0) % len(old)
        return [(axis + (axis >= dropped), axis) for axis in range(len(new))]
    return []


def _reshape_pairs(old: Shape, new: Shape) -> list[tuple[int, int]]:
    """An axis survives a Reshape if it keeps its size, and so does all on one side of it."""
    return [
        (before, after)
        for before, size in enumerate(old)
        for after, other in enumerate(new)
        if size == other != 1
        and (numel(old[:before]) == numel(new[:after]) or numel(old[before:]) == numel(new[after:]))
    ]

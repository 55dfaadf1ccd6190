"""Finds the channel axis of a tensor, from the convolutions and pools that it reaches.

Each axis is followed, with and against the flow of data, through the ops that hand it on whole.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from layoutopt.ir.model import Model, Node, Value, readers_of
from layoutopt.ir.names import Perm
from layoutopt.ops.lookup import axis_labels
from layoutopt.ops.registry import OPS, AxisLabels
from layoutopt.plan.scopes import crossings

IMAGE_RANKS = range(3, 6)

_Axis = tuple[Value, int]


class _Role(NamedTuple):
    """The part that an axis plays in a convolution or pool."""

    place: int
    """The axis of the op's own tensor: 0 for N, 1 for C and so on."""
    spread: int
    """How many spatial axes of that op are longer than 1."""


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
        if target == self.channel:
            return None
        others = [axis for axis in range(self.rank) if axis != self.channel]
        return *others[:target], self.channel, *others[target:]


class ChannelFinder:
    """Finds the layouts of the tensors of one model, whose shapes must have been inferred."""

    def __init__(self, model: Model) -> None:
        self.readers = readers_of(model.nodes())
        self.twins = defaultdict(list, nx.to_dict_of_lists(crossings(model).to_undirected()))
        """For a tensor, those that stand for it inside or outside a body."""
        self._has_image_ops = any(OPS[node.op].channels_first for node in model.nodes())
        self._labels: dict[Node, AxisLabels] = {}
        self._roles: dict[_Axis, set[_Role]] = {}

    def layout(self, value: Value) -> ImageLayout | None:
        """Finds the layout. It is None if no convolution or pool is reached, or they disagree."""
        shape = (value.shape or ()) if self._has_image_ops else ()
        roles = [{r.place for r in self._roles_of((value, axis))} for axis in range(len(shape))]
        channels = [axis for axis, found in enumerate(roles) if 1 in found]
        spatial = {axis for axis, found in enumerate(roles) if max(found, default=0) > 1}
        if not channels and spatial:
            # A single channel leaves no trace in a Reshape, but it is the axis that is left over.
            rest = [axis for axis in range(1, len(shape)) if axis not in spatial]
            channels = rest if all(shape[axis] == 1 for axis in rest) else []
        if len(channels) != 1:
            return None
        return ImageLayout(len(shape), channels[0], frozenset(spatial - {*channels}))

    def image_layout(self, value: Value) -> ImageLayout | None:
        """Works like `layout`, but gives None for tokens and detections, which are not images."""
        rank = len(value.shape or ())
        found = self.layout(value) if rank in IMAGE_RANKS else None
        if found is None or (rank > 3 and found.channel in (1, rank - 1)):
            return found
        # Detections flatten an image's pixels, so they have fewer spatial axes than the op has.
        roles = (role for axis in found.spatial for role in self._roles_of((value, axis)))
        return found if any(role.spread <= len(found.spatial) for role in roles) else None

    def _roles_of(self, start: _Axis) -> set[_Role]:
        if start in self._roles:
            return self._roles[start]
        roles = self._roles[start] = set()
        pending = [start]
        while pending:
            value, axis = here = pending.pop()
            linked = [(twin, axis) for twin in self.twins[value]]
            for node in filter(None, (value.producer, *self.readers[value])):
                if not OPS[node.op].channels_first:
                    linked += self.linked(node, here)
                elif value in (node.input(0), node.output(0)):
                    roles.add(_Role(axis, sum(dim != 1 for dim in (value.shape or ())[2:])))
            for there in linked:
                if there not in self._roles:
                    self._roles[there] = roles
                    pending.append(there)
        return roles

    def linked(self, node: Node, here: _Axis) -> Iterator[_Axis]:
        """Yields the axes on the other side of `node` that correspond to the axis `here`."""
        if node not in self._labels:
            self._labels[node] = [each for each in axis_labels(node) if not each[0].weight]
        value, axis = here
        own = next((labels for each, labels in self._labels[node] if each is value), None)
        if own is None or own[axis] is None:
            return
        for other, labels in self._labels[node]:
            if (other.producer is node) == (value.producer is node):
                continue
            if own[axis] in labels:
                yield other, labels.index(own[axis])
            elif (
                OPS[node.op].mult_adds
                and node.input(0) in (value, other)
                and len(labels) == len(own)
            ):
                yield other, axis  # a dense layer's output features take the place of its input's

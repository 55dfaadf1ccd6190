"""Sorts tensors by where their channels are, which gives each layer its colour."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from layoutopt.interface.channels import IMAGE_RANKS, POINTWISE, ChannelFinder, transpose_perm
from layoutopt.ir import families
from layoutopt.ir.model import Graph, Node, Value

_CONVOLVING = families.POOLS | {"Conv", "ConvTranspose"}
_KEEPS_AXES = POINTWISE | families.REDUCTIONS | {"Concat", "Pad", "Slice", "Split"}


def layouts_of(graph: Graph) -> dict[Value, str]:
    """``"first"``, ``"last"`` or ``"other"`` for each tensor that has a channel axis.

    Where the convolutions that a tensor reaches disagree, the nearest one decides.
    """
    finder = ChannelFinder(graph)
    channels = {v: 1 for n in graph.nodes if n.op in _CONVOLVING and (v := n.output(0)) and v.shape}
    in_front = set()
    for value in (*graph.values(), *(capture.inner for capture in graph.captures)):
        if len(value.shape or ()) in IMAGE_RANKS and (layout := finder.layout(value)):
            channels[value] = layout.channel
            if not layout.perm_to(channels_first=True):
                in_front.add(value)
    pending = deque(channels)
    while pending:
        value = pending.popleft()
        for node in filter(None, (value.producer, *finder.readers[value])):
            for other, axis in _handed_on(node, value, channels[value]):
                if other not in channels and len(other.shape or ()) == len(value.shape or ()):
                    channels[other] = axis
                    pending.append(other)
    return {
        value: "last"
        if axis == len(value.shape or ()) - 1
        else ("first" if axis == 1 or value in in_front else "other")
        for value, axis in channels.items()
    }


def _handed_on(node: Node, value: Value, axis: int) -> Iterator[tuple[Value, int]]:
    """The operands of `node`, each with the axis that corresponds to `axis` of `value`."""
    operands = filter(None, (*node.inputs, *node.outputs))
    if node.op in _KEEPS_AXES:
        yield from ((operand, axis) for operand in operands if not operand.weight)
    elif node.op == "Transpose" and not node.opaque and axis in (perm := transpose_perm(node)):
        moved = perm[axis] if value.producer is node else perm.index(axis)
        yield from ((operand, moved) for operand in operands)

"""Sorts tensors by where their channels are, which gives each layer its colour."""

from collections import deque

from layoutopt.interface.channels import IMAGE_RANKS, ChannelFinder
from layoutopt.ir.model import Model, Value
from layoutopt.ops.registry import OPS


def layouts_of(model: Model) -> dict[Value, str]:
    """Gives ``"first"``, ``"last"`` or ``"other"`` for each tensor that has a channel axis.

    Where the convolutions that a tensor reaches disagree, the nearest one decides.
    """
    finder = ChannelFinder(model)
    channels = {
        v: 1 for n in model.nodes() if OPS[n.op].channels_first and (v := n.output(0)) and v.shape
    }
    in_front = set()
    captured = (capture.inner for graph in model.scopes() for capture in graph.captures)
    for value in (*(value for graph in model.scopes() for value in graph.values()), *captured):
        if len(value.shape or ()) in IMAGE_RANKS and (layout := finder.layout(value)):
            channels[value] = layout.channel
            if not layout.perm_to(channels_first=True):
                in_front.add(value)
    pending = deque(channels)
    while pending:
        value = pending.popleft()
        for node in filter(None, (value.producer, *finder.readers[value])):
            for other, axis in finder.linked(node, (value, channels[value])):
                if other not in channels and len(other.shape or ()) == len(value.shape or ()):
                    channels[other] = axis
                    pending.append(other)
    first = {value: "first" for value, axis in channels.items() if axis == 1 or value in in_front}
    last = {value: "last" for value, axis in channels.items() if axis == len(value.shape or ()) - 1}
    return dict.fromkeys(channels, "other") | first | last

"""Rules for onnxruntime's integer ops that differ from their floating-point kin."""

from __future__ import annotations

from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown
from layoutopt.rules.axiswise import (
    Arrangement,
    Form,
    axiswise,
    outputs_like,
    whole,
    with_attributes,
)
from layoutopt.rules.choices import Context, Rule
from layoutopt.rules.convolving import reindexing
from layoutopt.rules.indexing import along_axis
from layoutopt.rules.letters import Kind


def average_pool(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w`` or ``n h w c -> n h w c``, as its attribute `channels_last` says."""
    data = whole(node.input(0))
    if len(data.letters) < 3:
        raise Unknown("its input is not an image")
    channels = data.letters[-1 if node.attribute("channels_last", 0) else 1]
    spatial = [letter for letter in data.letters[1:] if letter != channels]
    has_window = node.attribute("kernel_shape") is not None

    def fits(arrangement: Arrangement) -> bool:
        batch, *rest = arrangement.perm
        in_order = [letter for letter in rest if letter != channels] == spatial
        return batch == 0 and channels in (rest[0], rest[-1]) and (in_order or not has_window)

    recipe = with_attributes(node, channels_last=lambda a: int(a.position(channels) != 1))
    kinds = dict.fromkeys(spatial, Kind.WHOLE)
    outputs, form = outputs_like(node), Form(recipe, fits)
    return axiswise(context, {0: data}, outputs, form, kinds=kinds, same_rank=True)


def softmax(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along one letter."""
    if node.attribute("opset", 0) < 13:
        raise Unknown("it works along all axes from one on")
    return along_axis(-1)(node, context)


def gemm(node: Node, context: Context) -> Rule:
    """``m k, k n -> m n``, where only the indexes within ``k`` may be shuffled."""
    m, k, n = 0, 1, 2
    operands = [
        whole(node.input(0), [k, m] if node.attribute("transA", 0) else [m, k]),
        whole(node.input(3), [n, k] if node.attribute("transB", 0) else [k, n]),
    ]
    kinds = {m: Kind.WHOLE, k: Kind.ONE_AXIS, n: Kind.WHOLE}
    return Rule((0, 3), (), (reindexing(node, operands, kinds),))

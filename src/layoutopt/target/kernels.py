"""Which ops a consumer runs channels last, whatever layout the file gives them.

Such a consumer puts a Transpose of its own before and after each of these ops, and cancels those
that meet their inverse. We say that it *turns* the op.
"""

from functools import lru_cache

from layoutopt.ir.dtypes import MOVABLE_TYPES
from layoutopt.ir.model import Model, Node
from layoutopt.ir.names import Perm, inverse
from layoutopt.ir.operands import transpose_perm
from layoutopt.ir.orders import Layout, compose, permuted
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.target.model import Target

IMAGE_RANKS = (3, 4, 5)


def channels_last_perm(rank: int) -> Perm:
    return (0, *range(2, rank), 1)


def is_turned(node: Node, target: Target) -> bool:
    """Whether the consumer turns the node's first input and its result."""
    if node.op not in target.turned_ops or node.opaque or any(node.outputs[1:]):
        return False
    data, result = node.input(0), node.output(0)
    if not data or not result or data.dtype not in MOVABLE_TYPES or is_constant(data):
        return False
    return len(data.shape or ()) == len(result.shape or ()) in IMAGE_RANKS


@lru_cache(maxsize=1 << 12)
def turned(layout: Layout, back: bool = False) -> Layout | None:
    """The layout in which the consumer holds an operand of such an op. `back` is the inverse."""
    perm = channels_last_perm(len(layout.shape))
    perm = inverse(perm) if back else perm
    if len(layout.shape) not in IMAGE_RANKS:
        return None
    order = compose(layout.order, permuted(layout.shape, perm))
    return None if order is None else Layout(order, tuple(layout.shape[axis] for axis in perm))


def cancelled_transposes(model: Model, target: Target) -> set[Node]:
    """The Transposes of a model that lie right beside a turned op, and undo the consumer's own."""
    found = set()
    for node in model.nodes() if target.turned_ops else ():
        writer = read.producer if (read := node.input(0)) else None
        if writer and writer.op == "Transpose" and is_turned(node, target):
            if inverse(perm := transpose_perm(writer)) == channels_last_perm(len(perm)):
                found.add(writer)
        elif node.op == "Transpose" and (perm := transpose_perm(node)):
            while writer and OPS[writer.op].activation:
                writer = writer.reads()[0].producer
            if writer and is_turned(writer, target) and perm == channels_last_perm(len(perm)):
                found.add(node)
    return found

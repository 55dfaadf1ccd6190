"""Which ops a consumer runs channels last, whatever layout the file gives them.

Such a consumer puts a Transpose of its own before and after each of these ops, and cancels those
that meet their inverse. We say that it *turns* the op. A runtime that holds images in blocks of
channels turns ops too, but with a *reorder* that no Transpose cancels.
"""

from collections.abc import Iterable
from functools import lru_cache

from onnx import TensorProto

from layoutopt.ir.dims import nominal, numel
from layoutopt.ir.dtypes import MOVABLE_TYPES
from layoutopt.ir.model import Model, Node, Value
from layoutopt.ir.names import Perm, inverse
from layoutopt.ir.operands import transpose_perm
from layoutopt.ir.orders import Layout, compose, dims_of, permuted
from layoutopt.ops.elementwise import is_elementwise
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.target.features import Reorder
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
    shape = data.shape or ()
    if len(shape) != len(result.shape or ()) or len(shape) not in target.kernel_ranks:
        return False
    if target.is_blocked and (data.dtype != TensorProto.FLOAT or _is_dequantized(data)):
        return False  # integer kernels have layouts of their own
    channels = nominal(shape[1])
    return channels < target.kernel_channels or not channels % target.kernel_channels


def can_stay_blocked(node: Node, target: Target) -> bool:
    """Whether a node that is no kernel can run on blocked tensors, if it is given those."""
    listed, values = target.pushes_through, [*variables(node.inputs), *variables(node.outputs)]
    if not target.is_blocked or any(len(each.shape or ()) != 4 for each in values):
        return False
    if is_elementwise(node.op) and "elementwise" in listed:
        return "eagerly" in listed or len({each.shape for each in values}) == 1
    channels = (nominal(dims_of(each)[1]) for each in values)
    return node.op in listed and not any(count % target.kernel_channels for count in channels)


def inherits(reader: object, target: Target) -> bool:
    """Whether the consumer would reorder no tensor into blocks for this reader's sake."""
    if not target.is_blocked or "eagerly" in target.pushes_through:
        return False
    return (
        isinstance(reader, Node) and not OPS[reader.op].mult_adds and not is_turned(reader, target)
    )


def variables(values: Iterable[Value | None]) -> list[Value]:
    return [value for value in values if value and not is_constant(value)]


def _is_dequantized(value: Value) -> bool:
    return value.producer is not None and OPS[value.producer.op].dequantizes


@lru_cache(maxsize=1 << 12)
def turned(layout: Layout, is_blocked: bool = False, back: bool = False) -> Layout | None:
    """The layout in which the consumer holds an operand of such an op. `back` is the inverse."""
    perm = channels_last_perm(len(layout.shape))
    perm = inverse(perm) if back else perm
    if len(layout.shape) not in IMAGE_RANKS:
        return None
    order = compose(layout.order, permuted(layout.shape, perm))
    shape = tuple(layout.shape[axis] for axis in perm)
    return None if order is None else Layout(order, shape, is_blocked)


def as_tokens(image: Layout) -> Layout:
    """A channels-last layout with its pixels in one axis."""
    return Layout(image.order, (image.shape[0], numel(image.shape[1:-1]), image.shape[-1]))


@lru_cache(maxsize=1 << 12)
def unblocked(
    written: Layout, read: Layout, exits_as_tokens: bool
) -> tuple[Layout, Layout, tuple[Reorder, ...]]:
    """The layouts that a file must convert between, and the runtime's reorders beside those."""
    ends, reorders = [written, read], []
    for index, (end, other) in enumerate(((written, read), (read, written))):
        if end.is_blocked:
            first = turned(end, back=True)
            is_last = first is None or (end.order == other.order and not other.is_blocked)
            ends[index] = first if first and not is_last else Layout(end.order, end.shape)
            is_exit = is_last and index == 0
            if is_exit and exits_as_tokens:
                ends[0], is_exit = as_tokens(end), False
            reorders.append(Reorder((first or end).shape, is_last, is_exit))
    return ends[0], ends[1], () if written is read else tuple(reorders)


def cancelled_transposes(model: Model, target: Target) -> set[Node]:
    """The Transposes of a model that lie right beside a turned op, and undo the consumer's own."""
    found = set()
    for node in model.nodes() if target.kernel_layout == "channels-last" else ():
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

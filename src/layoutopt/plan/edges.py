"""What it takes to get a source from the layout that it is written in to one that is read."""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from onnx import TensorProto

from layoutopt.ir.dims import Shape
from layoutopt.ir.dtypes import MOVABLE_TYPES
from layoutopt.ir.model import Node
from layoutopt.ir.orders import Layout, Order, between, finest_move, move, moved_unknowns
from layoutopt.ops.blocks import block_move
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.plan.strip import EdgeOps, LayerGraph, Source, Use


class Route(Enum):
    SAME_ORDER = "at most a Reshape"
    TRANSPOSE = "one Transpose, and perhaps Reshapes"
    BLOCKS = "one DepthToSpace or SpaceToDepth, and perhaps Reshapes"
    NONE = "no one node does it"


class Reshapes(NamedTuple):
    nodes: int = 0
    computed: int = 0
    """Those whose target must be computed at run time."""


class Limits(NamedTuple):
    """What may be placed on the edges of one source."""

    rank: int
    block_opset: int
    """The opset for DepthToSpace and SpaceToDepth; 0 if they are not to be used."""


def limits_of(source: Source, stripped: LayerGraph) -> Limits:
    ranks = [len(node.outputs[0].shape or ()) for node in source.nodes if node.outputs[0]]
    rank = max(stripped.max_rank, len(source.value.shape or ()), *ranks)
    blocks = "depth-to-space" in stripped.options.rewrites and rank >= 4
    usable = blocks and source.value.dtype == TensorProto.FLOAT
    return Limits(rank, source.graph.opset if usable else 0)


@lru_cache(maxsize=1 << 15)
def route(written: Layout, read: Layout, limits: Limits) -> tuple[Route, Reshapes]:
    """The way from one layout to another, and the Reshapes that it takes."""
    if written.order == read.order:
        return Route.SAME_ORDER, _reshapes((written.shape, read.shape))
    blocks = block_move(written, read, limits.block_opset) if limits.block_opset else None
    step = blocks or move(written, read)
    if step is None or len(step.shape) > limits.rank:
        return Route.NONE, Reshapes()
    reshapes = _reshapes((written.shape, step.shape), (step.result, read.shape))
    return Route.BLOCKS if blocks else Route.TRANSPOSE, reshapes


def _reshapes(*steps: tuple[Shape, Shape]) -> Reshapes:
    needed = [step for step in steps if step[0] != step[1]]
    return Reshapes(len(needed), sum(moved_unknowns(*step) > 1 for step in needed))


@lru_cache(maxsize=1 << 12)
def scatters(written: Order, read: Order) -> bool:
    """Whether a Transpose moves the innermost axis, and is more than a stack of 2-D ones.

    onnxruntime then copies element by element, which takes tens of times as long.
    """
    order = between(written, read)
    if not order or order[-1][1] == 1:
        return False
    return finest_move(order).perm not in ((1, 0), (0, 2, 1))


def is_fused(source: Source) -> bool:
    """Whether runtimes fuse a source's writer with its reader, which a new Transpose would part.

    They fuse a QuantizeLinear with its DequantizeLinear, and a layer with its bias or scale.
    """
    writer = source.value.producer
    readers = [reader for use in source.uses if isinstance(reader := use.slot[0], Node)]
    if writer is None or source.transposes:
        return False
    if OPS[writer.op].quantizes:
        return any(OPS[reader.op].dequantizes for reader in readers)
    if source.nodes or len(readers) != 1:
        return False
    return readers[0].op in ("Add", "Div", "Mul") and any(map(is_constant, readers[0].inputs))


def allowance(use: Use) -> EdgeOps:
    """The most that may lie on an edge.

    Runtimes find an integer kernel by the pattern DequantizeLinear, op, QuantizeLinear, so nothing
    new may come between those. Nor may it on a type that runtimes cannot move.
    """
    value, (reader, index) = use.alias.source.value, use.slot
    writer = value.producer
    if value.dtype not in MOVABLE_TYPES:
        return use.alias.crossed
    if writer is None or not isinstance(reader, Node):
        return EdgeOps.TRANSPOSE
    dequantized = OPS[writer.op].dequantizes
    quantized = OPS[reader.op].quantizes and index == 0 and not value.weight
    between_groups = dequantized and quantized and use.alias.stage is value
    return (
        use.alias.crossed
        if (dequantized or quantized) and not between_groups
        else EdgeOps.TRANSPOSE
    )

"""What may lie on the edges of the layer graph, and what runtimes fuse across them."""

from functools import lru_cache

from onnx import TensorProto

from layoutopt.ir.dims import numel
from layoutopt.ir.dtypes import MOVABLE_TYPES
from layoutopt.ir.model import Node
from layoutopt.ir.operands import operand, transpose_perm
from layoutopt.ir.orders import dims_of, finest_move, permuted
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.plan.routes import Limits
from layoutopt.plan.strip import EdgeOps, LayerGraph, Source, Use

_ARITHMETIC = ("Add", "Div", "Mul")

_limits_of = lru_cache(maxsize=1 << 8)(Limits)
"""Most sources have the same limits, and so share one tuple."""


def limits_of(source: Source, stripped: LayerGraph) -> Limits:
    options, usual = stripped.options, max(stripped.usual_rank, _rank_in_use(source))
    rank = stripped.max_rank if options.max_rank else max(stripped.max_rank, source.rank)
    if options.target.forbids("high-rank-transpose"):
        rank = min(rank, usual)
    blocks = (
        "depth-to-space" in options.rewrites
        and rank >= 4
        and source.value.dtype == TensorProto.FLOAT
    )
    return _limits_of(rank, usual, options.target.cpu_perms, source.graph.opset * blocks)


def _rank_in_use(source: Source) -> int:
    """The rank that the Transposes to a sole reader have even with their axes merged.

    Consumers that mind a high rank mind that one already, so one that replaces it is no worse.
    Swin's windows merge to rank 4, and so allow no more.
    """
    if source.rank <= 4 or len({use.value for use in source.uses}) != 1:
        return 0
    moves = (node for node in source.nodes if node.op == "Transpose")
    orders = (permuted(dims_of(operand(node, 0)), transpose_perm(node)) for node in moves)
    return max((len(finest_move(order).perm) for order in orders), default=0)


def is_fused(source: Source) -> bool:
    """Whether runtimes fuse a source's writer with its reader: a layer with its bias or scale, or
    two steps of a formula such as Gelu's."""
    writer = source.value.producer
    if writer is None or any(use.alias.crossed for use in source.uses) or len(source.uses) != 1:
        return not source.transposes and any(map(_is_signed_pair, source.uses))
    reader = source.uses[0].reader
    if not isinstance(reader, Node) or reader.op not in _ARITHMETIC:
        return _is_signed_pair(source.uses[0])
    return writer.op in _ARITHMETIC or (not source.nodes and any(map(is_constant, reader.inputs)))


def allowance(use: Use, stripped: LayerGraph) -> EdgeOps:
    """The most that may lie on an edge.

    Runtimes find an integer kernel by a pattern such as DequantizeLinear, op, QuantizeLinear, so
    nothing new may come between those. Nor may it on a type that runtimes cannot move.
    """
    value, reader = use.alias.source.value, use.reader
    writer = value.producer
    if value.dtype not in MOVABLE_TYPES:
        return use.alias.crossed
    if writer is None or not isinstance(reader, Node):
        return EdgeOps.TRANSPOSE
    if _is_in_dynamic_kernel(writer) or _is_signed_pair_at_a_product(use, stripped):
        return use.alias.crossed
    dequantized = OPS[writer.op].dequantizes
    quantized = OPS[reader.op].quantizes and use.position == 0 and not value.weight
    if dequantized and is_constant(value) and not quantized and not use.alias.order:
        # Runtimes fold a weight's Transpose through its DequantizeLinear, but not a Reshape.
        return EdgeOps.RESHAPE if use.alias.crossed is EdgeOps.RESHAPE else EdgeOps.NOTHING
    between_groups = dequantized and quantized and use.alias.stage is value
    return (
        use.alias.crossed
        if (dequantized or quantized) and not between_groups
        else EdgeOps.TRANSPOSE
    )


def _is_signed_pair(use: Use) -> bool:
    """onnxruntime has kernels for signed codes only where it finds their QuantizeLinear and
    DequantizeLinear side by side."""
    value, reader = use.alias.source.value, use.reader
    if value.dtype != TensorProto.INT8 or not value.producer or not isinstance(reader, Node):
        return False
    return (
        OPS[value.producer.op].quantizes and OPS[reader.op].dequantizes and not is_constant(value)
    )


def _is_signed_pair_at_a_product(use: Use, stripped: LayerGraph) -> bool:
    if not _is_signed_pair(use):
        return False
    layers = stripped.layers
    near = (*layers.predecessors(use.alias.source.writer), *layers.successors(use.reader))
    return any(isinstance(node, Node) and OPS[node.op].mult_adds for node in near)


def _is_in_dynamic_kernel(writer: Node) -> bool:
    """Whether it is one of DynamicQuantizeLinear, an integer product and Cast, which fuse."""
    if writer.op == "Cast" and (read := writer.input(0)) and read.producer:
        writer = read.producer
    return OPS[writer.op].dynamic_kernel


def is_absorbed(use: Use, stripped: LayerGraph) -> bool:
    """Whether the target runs the Transpose on this edge as part of a MatMul."""
    if not use.alias.order or "matmul-operand" not in stripped.options.target.absorbs:
        return False
    reader, shape, last = use.reader, dims_of(use.value), use.value.producer
    if len(shape) < 2:
        return False
    if last and last.op == "Reshape" and dims_of(operand(last, 0))[-2:] == shape[-2:]:
        last = operand(last, 0).producer  # PyTorch merges the batch axes around its Transpose
    rank = len(dims_of(operand(last, 0))) if last and last.op == "Transpose" else 0
    swap = (*range(rank - 2), rank - 1, rank - 2)
    if use.alias.transposes != 1 or not last or not rank or transpose_perm(last) != swap:
        return False
    if isinstance(reader, Node) and reader.op in ("Div", "Mul") and (scaled := reader.output(0)):
        factors = [each for each in reader.reads() if each is not use.value]
        if all(numel(each.shape or ()) == 1 for each in factors) and scaled in stripped.aliases:
            return (
                all(
                    getattr(each, "op", "") == "MatMul"
                    for each in stripped.layers.successors(reader)
                )
                if reader in stripped.layers
                else False
            )
    return isinstance(reader, Node) and reader.op == "MatMul"

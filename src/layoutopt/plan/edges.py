"""What may lie on an edge of the layer graph, and the price of converting a tensor along it."""

from functools import lru_cache
from typing import NamedTuple

from onnx import TensorProto

from layoutopt.ir.dtypes import MOVABLE_TYPES
from layoutopt.ir.model import Node
from layoutopt.ir.orders import UNCHANGED, Layout, Move, finest_move, moved_unknowns, permuted
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.plan.price import FREE, CostModel, Data, Price, total
from layoutopt.plan.routes import Limits, route, scatters
from layoutopt.plan.strip import EdgeOps, LayerGraph, Source, Use
from layoutopt.rules.traits import LARGE_BYTES, Traits
from layoutopt.target.execution import step_of
from layoutopt.target.fusions import is_fused_pair, is_in_dynamic_kernel, is_signed_pair
from layoutopt.target.kernels import unblocked

_RESHAPE_EDITS, _COMPUTED_TARGET_EDITS = 2, 4


class Conversion(NamedTuple):
    """The price of one edge. Readers that want the same order share the first part."""

    reordering: Price = FREE
    reshaping: Price = FREE


class Tensor(NamedTuple):
    """All that the price of a source's edges depends on. Blocks that repeat have equal ones."""

    data: Data
    limits: Limits
    traits: Traits
    """Those of any new Transpose of it."""
    minds_scattering: bool

    @classmethod
    def of(cls, source: Source, stripped: LayerGraph) -> "Tensor":
        data = Data.of(source.value, stripped.runs[source.graph])
        large = data.size * data.runs >= LARGE_BYTES
        minds = large and not any(scatters(UNCHANGED, use.alias.order) for use in source.uses)
        traits = ("parts-fused-pair",) if _is_fused(source) else ()
        return cls(data, limits_of(source, stripped), traits, minds)


def conversion(
    written: Layout, read: Layout, allowed: EdgeOps, tensor: Tensor, costs: CostModel, is_new: bool
) -> Conversion | None:
    """The price of the route between two layouts, or None if the edge cannot have it.

    Unless the pair of layouts `is_new`, the route brings in no trait.
    """
    written, read, reorders = unblocked(written, read, costs.target.exits_as_tokens)
    if (found := route(written, read, tensor.limits)) is None:
        return None
    steps, transposes, reshapes = found
    if (steps and allowed < EdgeOps.TRANSPOSE) or (reshapes and allowed < EdgeOps.RESHAPE):
        return None
    traits = tensor.traits * len(steps)
    if any(len(step.shape) > tensor.limits.usual_rank for step in steps):
        traits += ("high-rank-transpose",)
    if transposes and tensor.minds_scattering and scatters(written.order, read.order):
        traits += ("scattering-transpose",)
    computed = sum(moved_unknowns(*each) > 1 for each in reshapes)
    edits = _RESHAPE_EDITS * len(reshapes) + _COMPUTED_TARGET_EDITS * computed
    on_steps = costs.surcharge(traits if is_new else (), tensor.data)
    parted = tensor.traits * len(reshapes) if is_new and costs.by_rates else ()
    on_reshapes = costs.surcharge(parted, tensor.data)
    if on_steps is None or on_reshapes is None:
        return None
    reordering = [on_steps, *(costs.move_cost(step, tensor.data) for step in (*steps, *reorders))]
    if is_new and costs.prices_layers:
        reordering.append(Price(surcharge=round(costs.target.margin * total(reordering).cost)))
    reshaping = [on_reshapes, *(costs.move_cost(step, tensor.data) for step in reshapes)]
    return Conversion(total(reordering), total([*reshaping, Price(edits=edits) if edits else FREE]))


_cached_conversion = lru_cache(maxsize=1 << 12)(conversion)


def own_conversion(
    use: Use, allowed: EdgeOps, tensor: Tensor, costs: CostModel, absorbed: set[Node]
) -> Conversion:
    """The price of an edge whose two ends stay as they are.

    Its nodes are replaced by the shortest route, unless there is none or they are the cheaper.
    """
    source = use.alias.source
    allowed = EdgeOps.TRANSPOSE if source.is_turned or use.is_turned else allowed
    new = _cached_conversion(source.layout, use.held, allowed, tensor, costs, False)
    if new and use.alias.crossed is EdgeOps.NOTHING:
        return new
    parts: tuple[list[Price], list[Price]] = [], []
    for node in use.path():
        if step := step_of(node):
            price = costs.move_cost(step, tensor.data, node in absorbed)
            parts[OPS[node.op].reshapes].append(price)
    kept = Conversion(*map(total, parts))
    if new is None:
        return kept
    if kept.reordering.transposes or not use.alias.order:
        edits = new.reshaping.edits if kept.reordering.transposes and not use.alias.order else 0
        new = new._replace(reshaping=new.reshaping._replace(edits=edits))
    was, now = ((p.violations, p.transposes, p.bytes) for p in (total(kept), total(new)))
    return kept if was < now and not source.is_turned and not use.is_turned else new


def limits_of(source: Source, stripped: LayerGraph) -> Limits:
    options, usual = stripped.options, max(stripped.usual_rank, _rank_in_use(source))
    rank = stripped.max_rank if options.max_rank else max(stripped.max_rank, source.rank)
    if options.target.forbids("high-rank-transpose"):
        rank = min(rank, usual)
    is_image = rank >= 4 and source.value.dtype == TensorProto.FLOAT
    blocks = is_image and "depth-to-space" in options.rewrites
    opset = source.graph.opset if blocks else 0
    target, rates = options.target, options.target.rates
    plainest = rates.get("scatter_byte", 0) > rates["transpose_byte"] + rates.get("swap_byte", 0)
    return Limits(rank, usual, target.refused_perms, opset, target.turned_ops, plainest)


def _rank_in_use(source: Source) -> int:
    """The rank that the Transposes to a sole reader have even with their axes merged.

    Consumers that mind a high rank mind that one already, so one that replaces it is no worse.
    Swin's windows merge to rank 4, and so allow no more.
    """
    if source.rank <= 4 or len({use.value for use in source.uses}) != 1:
        return 0
    moves = (step for step in map(step_of, source.nodes) if isinstance(step, Move))
    return max((len(finest_move(permuted(*move)).perm) for move in moves), default=0)


def _is_fused(source: Source) -> bool:
    """Whether runtimes fuse a source's writer with its reader."""
    readers = [use.reader for use in source.uses if isinstance(use.reader, Node)]
    writer = source.value.producer
    if not writer or not readers or source.transposes:
        return False
    if any(is_signed_pair(source.value, reader) for reader in readers):
        return True
    is_plain = len(source.uses) == 1 and not source.uses[0].alias.crossed
    return is_plain and is_fused_pair(writer, readers[0], is_direct=not source.nodes)


def allowance(use: Use, stripped: LayerGraph) -> EdgeOps:
    """The most that may lie on an edge.

    Runtimes find an integer kernel by a group of a dequantizer, an op and a quantizer, so nothing
    new may come between those. Nor may it on a type that runtimes cannot move.
    """
    value, reader, crossed = use.alias.source.value, use.reader, use.alias.crossed
    writer = value.producer
    if value.dtype not in MOVABLE_TYPES:
        return crossed
    if writer is None or not isinstance(reader, Node):
        return EdgeOps.TRANSPOSE
    if is_in_dynamic_kernel(writer):
        return crossed
    if is_signed_pair(value, reader):
        near = (*stripped.layers_before(writer), *stripped.layers_after(reader))
        keeps_all = "keep-signed-pairs" in stripped.options.target.workarounds
        if keeps_all or any(OPS[node.op].mult_adds for node in near):
            return crossed
    dequantized = OPS[writer.op].dequantizes
    quantized = OPS[reader.op].quantizes and use.position == 0 and not value.weight
    if dequantized and is_constant(value) and not quantized and not use.alias.order:
        # Runtimes fold a weight's Transpose through its dequantizer, but not a Reshape.
        return EdgeOps.RESHAPE if crossed is EdgeOps.RESHAPE else EdgeOps.NOTHING
    between_groups = dequantized and quantized and use.alias.stage is value
    return crossed if (dequantized or quantized) and not between_groups else EdgeOps.TRANSPOSE

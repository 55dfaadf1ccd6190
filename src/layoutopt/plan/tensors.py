"""One tensor with the ends of all its edges, and what a choice of layouts makes of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from layoutopt.ir.dims import Shape, atoms_of, static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.orders import UNCHANGED, Layout, Order, natural
from layoutopt.ops.blocks import BLOCK_OPS
from layoutopt.ops.registry import OPS
from layoutopt.plan.candidates import Candidates
from layoutopt.plan.cost_model import COMPUTED_TARGET_EDIT, RESHAPE_EDIT, CostModel, Price
from layoutopt.plan.edges import allowance, is_absorbed, is_fused, limits_of
from layoutopt.plan.layers import End, Layer
from layoutopt.plan.routes import Limits, route, scatters
from layoutopt.plan.strip import EdgeOps, LayerGraph, Source, Use
from layoutopt.rules.traits import LARGE_BYTES

Picks = Mapping[Layer, int]
"""The index of a choice for each layer."""

FREE = Price()


class Terms(NamedTuple):
    """What is particular to one edge."""

    allowed: EdgeOps = EdgeOps.TRANSPOSE
    transposes: int = 0
    """Those that the input model has on it, and likewise below."""
    reshapes: int = 0
    is_absorbed: bool = False
    is_too_high: bool = False


class Work(NamedTuple):
    """What runs on one edge. It says nothing of shapes, so that few differ."""

    transposes: int
    reshapes: int
    blocks: int = 0
    """DepthToSpace and SpaceToDepth nodes."""
    high_rank: int = 0
    """New nodes above the usual rank."""
    scatters: bool = False
    edits: complex = 0
    is_kept: bool = False
    """The input's own nodes stay."""
    is_absorbed: bool = False
    is_fault: bool = False


_work_of = lru_cache(maxsize=1 << 10)(Work)


@lru_cache(maxsize=1 << 15)
def new_work(written: Layout, read: Layout, allowed: EdgeOps, limits: Limits) -> Work | None:
    """Of an edge that is laid anew. None if it cannot have these layouts."""
    if (found := route(written, read, limits)) is None:
        return None
    steps, transposes, reshapes, computed = found
    if (steps and allowed < EdgeOps.TRANSPOSE) or (reshapes and allowed < EdgeOps.RESHAPE):
        return None
    high_rank = 0
    for step in steps:
        high_rank += len(step.shape) > limits.usual_rank
    scattering = bool(transposes) and scatters(written.order, read.order)
    edits = reshapes * RESHAPE_EDIT + computed * COMPUTED_TARGET_EDIT
    return _work_of(transposes, reshapes, len(steps) - transposes, high_rank, scattering, edits)


@lru_cache(maxsize=1 << 12)
def work_as_before(written: Layout, read: Layout, terms: Terms, limits: Limits) -> Work:
    """Of an edge whose two layouts are those of the input model."""
    new = new_work(written, read, terms.allowed, limits)
    if (
        not new
        or terms.is_absorbed
        or (new.transposes > terms.transposes and not terms.is_too_high)
    ):
        return Work(
            terms.transposes,
            terms.reshapes,
            is_kept=True,
            is_absorbed=terms.is_absorbed,
            is_fault=terms.is_too_high,
        )
    return new._replace(high_rank=0, edits=new.edits if terms.transposes and not read.order else 0)


@dataclass(eq=False, slots=True)
class Side:
    """One end of an edge: its layout under each choice of its layer, if it has a choice."""

    layer: Layer | None
    layouts: tuple[Layout, ...]
    terms: Terms

    def pick(self, picks: Picks) -> Layout:
        return self.layouts[picks[self.layer] if self.layer else 0]


def _side(end: End | None, own: Layout, terms: Terms) -> Side:
    if end is not None:
        layer, port = end
        if layer.menu.varies(port):
            return Side(layer, layer.menu.at(port), terms)
    return _fixed_side(own, terms)


@lru_cache(maxsize=1 << 12)
def _fixed_side(own: Layout, terms: Terms) -> Side:
    return Side(None, (own,), terms)


_terms_of = lru_cache(maxsize=1 << 8)(Terms)
"""Most edges have the same terms, and so share one tuple."""


def _terms(use: Use, stripped: LayerGraph) -> Terms:
    alias, limit = use.alias, stripped.options.max_rank
    too_high = limit is not None and alias.rank > limit
    return _terms_of(
        allowance(use, stripped),
        alias.transposes,
        alias.reshapes,
        is_absorbed(use, stripped),
        too_high,
    )


def _without_transposes(terms: Terms) -> Terms:
    return terms._replace(allowed=min(terms.allowed, EdgeOps.RESHAPE))


@lru_cache(maxsize=1 << 12)
def _degree(shape: Shape) -> int:
    return sum(atom.nominal > 1 for dim in shape for atom in atoms_of(dim))


class TensorEdges:
    __slots__ = (
        "bytes",
        "degree",
        "limits",
        "readers",
        "runs",
        "scattering",
        "source",
        "traits",
        "writer",
    )

    def __init__(self, source: Source, candidates: Candidates) -> None:
        stripped, value = candidates.stripped, source.value
        self.source, self.limits = source, limits_of(source, stripped)
        self.runs = stripped.runs[source.graph]
        self.bytes = nominal_bytes(value) * self.runs
        self.degree = _degree(value.shape or ())
        """How many dynamic dims other than a batch it grows with."""
        self.writer = _side(candidates.writers.get(value), natural(value), _terms_of())
        self.readers = tuple(
            _side(candidates.readers.get(use.slot), use.layout, _terms(use, stripped))
            for use in source.uses
        )
        self.traits = ("parts-fused-pair",) * is_fused(source)
        large = self.bytes >= LARGE_BYTES and not any(
            scatters(UNCHANGED, use.alias.order) for use in source.uses
        )
        self.scattering = ("scattering-transpose",) * large

    def bar_transposes(self) -> None:
        self.readers = tuple(
            Side(side.layer, side.layouts, _without_transposes(side.terms)) for side in self.readers
        )

    def changes(self, picks: Picks) -> bool:
        for side in (self.writer, *self.readers):
            if side.layer and side.layouts[picks[side.layer]] is not side.layouts[0]:
                return True
        return False

    def price_now(self, costs: CostModel) -> Price:
        if not self.source.nodes:
            return FREE
        reshapes = blocks = faults = 0
        for node in self.source.nodes:
            reshapes += OPS[node.op].reshapes and node.op != "Identity"
            blocks += node.op in BLOCK_OPS
        absorbed: dict[Layout, bool] = {}  # only if it is so for all readers of that layout
        for side in self.readers:
            absorbed[side.layouts[0]] = (
                absorbed.get(side.layouts[0], True) and side.terms.is_absorbed
            )
            faults += side.terms.is_too_high
        count = self.source.transposes
        return self._price(
            costs, count, min(sum(absorbed.values()), count), reshapes, blocks, faults
        )

    def price(self, costs: CostModel, picks: Picks) -> Price | None:
        """With its edges laid anew for `picks`. None if they cannot be."""
        written, reshapes, faults = self.writer.pick(picks), {}, 0
        orders: dict[Order, Work] = {}
        for side in self.readers:
            read = side.pick(picks)
            if written is self.writer.layouts[0] and read is side.layouts[0]:
                needed = work_as_before(written, read, side.terms, self.limits)
            elif new := new_work(written, read, side.terms.allowed, self.limits):
                needed = new
            else:
                return None
            if read.order not in orders or not needed.is_absorbed:
                orders[read.order] = needed
            reshapes[read] = needed.reshapes
            faults += needed.is_fault
        count = absorbed = blocks = 0
        for each in orders.values():
            count, absorbed = count + each.transposes, absorbed + each.is_absorbed
            blocks += each.blocks
        return self._price(costs, count, absorbed, sum(reshapes.values()), blocks, faults)

    def _price(
        self, costs: CostModel, count: int, absorbed: int, reshapes: int, blocks: int, faults: int
    ) -> Price:
        cost, run = 0.0, count - absorbed
        if not count and not faults and not (costs.by_rates and (reshapes or blocks)):
            return FREE
        if costs.by_rates:
            rates = costs.edge_rates(costs.rated, self.bytes, (), ())
            cost = run * rates.transpose + reshapes * rates.reshape + blocks * rates.blocks
        dynamic = count * (static(self.source.value.shape) is None)
        return Price(count, run * self.bytes, count * (self.runs > 1), dynamic, 0, faults, cost)

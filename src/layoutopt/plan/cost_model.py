"""The one place that turns traits into numbers, and that says whether a plan is better.

Where the count comes first, costs rank so: faults, Transposes, penalties, bytes, edits. For a
target with rates they rank so: faults, the sum of all costs, edits. The solver sees edits as the
imaginary part of a number, which only breaks ties.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from layoutopt.ir.counting import runs_of_scopes, transposes
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Model, Node, Value
from layoutopt.ops.blocks import BLOCK_OPS
from layoutopt.ops.registry import OPS, is_view
from layoutopt.options import Options
from layoutopt.rules.traits import ALL_REWRITES, TRAITS, Traits
from layoutopt.target.model import FORBIDDEN

TRANSPOSE = 10_000
"""The penalty that is worth as much as one Transpose."""

FAULT = 64 * TRANSPOSE
"""The penalty for what breaks a limit of the target, and so leaves the accelerator."""

MOST_WEIGHT, LEAST_WEIGHT = 2.0 * TRANSPOSE, 2.0**-16
"""What a Transpose may cost, as a multiple of all the bytes that a region moves. At the first, the
count decides; at the second, bytes do."""

LAYER_EDIT, RESHAPE_EDIT, COMPUTED_TARGET_EDIT = 1j, 2j, 4j

_BYTE_LEVELS = 1 << 20  # bytes are rounded to this many levels, so that sums stay exact
_BLOCKS_SHARE = 0.6  # of a Transpose: two block moves that undo each other must not replace one
_SLOWER = 20  # where the count outranks speed, no trait has a higher penalty


class Price(NamedTuple):
    """What a model, or a plan for one region of it, comes to."""

    transposes: int = 0
    bytes: int = 0
    repeated: int = 0
    """The Transposes that run more than once, in a loop or a function."""
    dynamic: int = 0
    """The Transposes whose bytes are only nominal."""
    penalty: int = 0
    faults: int = 0
    """The layers and edges that break a limit of the target."""
    cost: float = 0
    """By the target's rates."""


class EdgeRates(NamedTuple):
    """What it costs to rearrange one tensor."""

    transpose: float
    absorbed: float
    """A Transpose that its reader runs at no cost."""
    blocks: float
    """A DepthToSpace or SpaceToDepth."""
    scattering: float
    """On top, for a Transpose that copies element by element."""
    high_rank: float
    reshape: float
    fault: float


class Scale(NamedTuple):
    """Puts Transposes, bytes and penalties on one scale."""

    each: float
    per_byte: float
    penalty_grows: bool
    """A penalty is a share of a Transpose with its bytes, and not only of `each`."""

    def transpose(self, size: int) -> float:
        return self.each + round(size * self.per_byte)

    def penalty(self, penalty: float, size: int) -> float:
        if not penalty or penalty == FORBIDDEN:
            return penalty
        whole = self.transpose(size) if self.penalty_grows else self.each
        return penalty * max(whole // TRANSPOSE, 1)


class CostModel:
    def __init__(self, options: Options) -> None:
        self.target = options.target
        self.by_rates = self.target.objective == "cost" and not options.count_first
        """Whether the target's rates decide, rather than the count."""
        self._penalties: dict[str, float] = {}
        for trait in (*TRAITS, *ALL_REWRITES):
            penalty = self.target.price(trait) * TRANSPOSE
            if penalty != FORBIDDEN:
                penalty = math.ceil(
                    round(min(penalty, _SLOWER if options.count_first else FAULT / 4), 6)
                )
            self._penalties[trait] = penalty
        self.rated = Scale(self.target.rates.transpose, 1, penalty_grows=True)
        self._rates: dict[object, EdgeRates] = {}

    def penalty(self, traits: Traits) -> float:
        """FORBIDDEN if the target forbids one of them."""
        return sum([self._penalties[trait] for trait in traits]) if traits else 0

    def scale(self, weight: float, region_bytes: int) -> Scale:
        """`weight` is what a Transpose costs, as a multiple of the bytes that its region moves."""
        if self.by_rates:
            return self.rated
        return Scale(round(weight * _BYTE_LEVELS), _BYTE_LEVELS / max(region_bytes, 1), False)

    def edge_rates(self, scale: Scale, size: int, traits: Traits, scattering: Traits) -> EdgeRates:
        """For a tensor of `size` bytes. Any new Transpose of it has `traits`, and one that scatters
        has `scattering` too."""
        question = scale, size, traits, scattering
        if (rates := self._rates.get(question)) is None:
            rates = self._rates[question] = self._edge_rates(*question)
        return rates

    def _edge_rates(self, scale: Scale, size: int, traits: Traits, scattering: Traits) -> EdgeRates:
        parting = scale.penalty(self.penalty(traits), size)
        whole = scale.transpose(size) + parting
        return EdgeRates(
            transpose=whole,
            absorbed=0 if self.by_rates else scale.each,
            blocks=whole * _BLOCKS_SHARE // 1 if whole != FORBIDDEN else whole,
            scattering=scale.penalty(self.penalty(scattering), size),
            high_rank=scale.penalty(self.penalty(("high-rank-transpose",)), size),
            reshape=self.reshape(size) + parting if self.by_rates else 0,
            fault=scale.penalty(FAULT, size),
        )

    def reshape(self, size: int) -> float:
        return round(self.target.rates.reshape + self.target.rates.reshape_byte * size)

    def is_affordable(self, new: Price, old: Price, spare_bytes: int = 0) -> bool:
        """Whether `new` moves no more bytes than `old` and those that were saved elsewhere, and
        runs no more Transposes repeatedly. Mending a fault is worth any bytes."""
        if self.by_rates or new.faults < old.faults:
            return True
        return new.bytes <= old.bytes + spare_bytes and new.repeated <= old.repeated

    def is_better(self, new: Price, old: Price, spare_bytes: int = 0) -> bool:
        """Whether `new` is worth changing `old` for.

        Fewer bytes alone do not justify a slower form, nor a Transpose that is smaller only at
        some sizes.
        """
        if self.by_rates or new.faults != old.faults:
            return self.rank(new) < self.rank(old)
        if not self.is_affordable(new, old, spare_bytes) or new.transposes > old.transposes:
            return False
        harmless = new.penalty <= old.penalty and new.dynamic <= old.dynamic
        return new.transposes < old.transposes or (new.bytes < old.bytes and harmless)

    def is_far_better(self, new: Price, old: Price) -> bool:
        """Whether `new` wins by more than bytes."""
        return self.rank(new)[:2] < self.rank(old)[:2]

    def rank(self, price: Price) -> tuple[float, ...]:
        """Of several plans that are all better than the input, the lowest is taken."""
        if self.by_rates:
            return price.faults, price.cost
        return price.faults, price.transposes, price.bytes

    def price_of(self, model: Model) -> Price:
        """What the layout work of a model comes to, but for what the consumer cancels."""
        sizes = [size for node, size in transposes(model) if not node.cancelled]
        cost = 0.0
        for graph, runs in runs_of_scopes(model).items() if self.by_rates else ():
            for node in graph.nodes:
                if (is_view(node.op) or node.op in BLOCK_OPS) and (value := node.output(0)):
                    cost += self._cost_of(node, value, runs * nominal_bytes(value))
        return Price(len(sizes), sum(sizes), cost=cost)

    def _cost_of(self, node: Node, value: Value, size: int) -> float:
        if node.cancelled or node.op == "Identity":
            return 0
        if OPS[node.op].reshapes:
            return 0 if value.data is not None else self.reshape(size)
        return self.rated.transpose(size) * (1 if node.op == "Transpose" else _BLOCKS_SHARE)

"""The one price of a model or a plan, and the two functions that every price is a sum of.

`CostModel.layer_cost` prices a node that computes, and `CostModel.move_cost` one that only moves
data. The solver minimizes their sum over the candidates, and `CostModel.price_of` adds them up for
a model as it is written, so the two agree. A plan also pays a surcharge for the traits of what it
changes, which is no part of the written model's price.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from layoutopt.ir.counting import runs_of_scopes
from layoutopt.ir.dims import static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Model, Node, Value
from layoutopt.ir.names import Perm
from layoutopt.ir.orders import Move, Regroup
from layoutopt.ops.registry import OPS
from layoutopt.options import Options
from layoutopt.rules.traits import Traits
from layoutopt.target.execution import Execution, execution_of, step_of
from layoutopt.target.features import (
    MOVE_FEATURES,
    Features,
    Reorder,
    Step,
    layer_features,
    move_features,
    work_of,
)
from layoutopt.target.kernels import channels_last_perm, is_turned
from layoutopt.target.limits import is_folded, refusal

ONE_TRANSPOSE = 10_000
"""The cost of a Transpose where the count decides. Costs are integers, so that sums are exact."""

_BLOCKS_SHARE = 0.6  # of a Transpose: two block moves that undo each other must not replace one
_WORST_DRAWBACK = 20
_UNFORESEEN = 0.1  # of a layer's cost counts as shifted by any change, which may undo a fusion
_REFUSED_LAYER = 3  # so that it is worth a refused Reshape on each side to bring a layer back


class Price(NamedTuple):
    """What a node, a region or a model comes to. Prices add up field by field."""

    violations: int = 0
    """How much leaves the accelerator. A refused Reshape counts a third of any other node."""
    cost: int = 0
    """The Transposes, or under the objective ``cost`` the sum by the target's rates."""
    surcharge: int = 0
    """The price of the traits that a plan brings in, in the same unit."""
    drawbacks: int = 0
    """The traits that only choose between plans of equal cost."""
    bytes: int = 0
    """What the Transposes copy."""
    edits: int = 0
    """The nodes that a plan changes or adds, as the last tie-breaker."""
    transposes: int = 0
    absorbed: int = 0
    """The bytes of the Transposes that their readers run at no cost."""
    repeated: int = 0
    """The Transposes that run more than once, in a loop or a function."""
    dynamic: int = 0
    """The Transposes whose bytes are only nominal."""

    @property
    def moved(self) -> int:
        """The bytes of all its Transposes, whether or not they are absorbed."""
        return self.bytes + self.absorbed

    @property
    def rank(self) -> tuple[int, ...]:
        """Of two plans, the one with the lower rank is the better."""
        return self.violations, self.cost + self.surcharge, self.drawbacks, self.bytes


FREE = Price()


def total(prices: Iterable[Price]) -> Price:
    parts = [price for price in prices if price is not FREE]
    return Price(*map(sum, zip(*parts))) if len(parts) > 1 else next(iter(parts), FREE)


class Data(NamedTuple):
    """What a price needs to know of a tensor, besides its layout."""

    dtype: int
    size: int
    """In bytes, with each unknown dim at its nominal size."""
    runs: int
    is_dynamic: bool

    @classmethod
    def of(cls, value: Value, runs: int) -> Data:
        return cls(value.dtype, nominal_bytes(value), runs, static(value.shape) is None)


class CostModel:
    def __init__(self, options: Options) -> None:
        self.target = target = replace(options.target, max_rank=options.max_rank)
        self.count_first = options.count_first
        self.by_rates = target.objective == "cost" and not options.count_first
        """Whether the target's rates decide, rather than the count."""
        self.prices_layers = self.by_rates and bool(target.rates.keys() - {*MOVE_FEATURES})
        """Whether the cost is that of the whole model, and not only of its moves."""
        self.has_limits = bool(target.max_rank or any(not each.perm for each in target.refuses))
        self.sees_layers = self.has_limits or bool(target.turned_ops) or self.prices_layers
        """Whether two forms of one layer can differ in more than their traits."""
        self.move_cost = lru_cache(maxsize=1 << 14)(self._move_cost)

    def layer_cost(self, node: Node, runs: int = 1, perm: Perm = ()) -> Price:
        """The price of a node that computes, which may be one that a candidate would write.

        `perm` leads to the layout that the consumer pushes it into.
        """
        violations = _REFUSED_LAYER if self.has_limits and refusal(node, self.target) else 0
        cost = self._rated(self.features(node, perm)) * runs if self.prices_layers else 0
        return Price(violations, cost) if violations or cost else FREE

    def features(self, node: Node, perm: Perm = ()) -> Features:
        """The work in any one node."""
        target, result = self.target, node.output(0)
        if not result or is_folded(node) or OPS[node.op].measures or node.bodies or node.callee:
            return {}
        if target.unit == "time" and (OPS[node.op].quantizes or OPS[node.op].dequantizes):
            return {}  # it is part of an integer kernel, so nothing is gained by moving it
        if step := step_of(node):
            return move_features(step, nominal_bytes(result), target.tile)
        if (turns := is_turned(node, target)) and not target.is_blocked:
            perm = channels_last_perm(len(result.shape or ()))
        return layer_features(work_of(node, perm, turns), target.tile)

    def _rated(self, features: Features) -> int:
        rates = self.target.rates
        return round(sum(rates.get(name, 0) * amount for name, amount in features.items()))

    def doubt(self, old: Sequence[Node], new: Sequence[Node], runs: int) -> Price:
        """The surcharge for how wrong the rates may be about the work that a change shifts."""
        if not self.prices_layers:
            return FREE
        shift = Counter[str]()
        for nodes, count in ((old, shift.subtract), (new, shift.update)):
            for node in nodes:
                count(self.features(node))
        # Multiplications take most of the time in any probe, so their rates are the surest.
        shifted = self._rated({k: abs(v) / (1 + k.endswith("product")) for k, v in shift.items()})
        # What any node costs to start is the same in every layout.
        whole = sum(self._rated({**self.features(node), "layer": 0}) for node in old)
        unsure = shifted / 2 + _UNFORESEEN * whole
        return Price(surcharge=round(self.target.margin * unsure * runs))

    def _move_cost(self, step: Step, data: Data, is_absorbed: bool = False) -> Price:
        """The price of a Transpose, a Reshape, a reorder, or a DepthToSpace or its inverse."""
        size, target = data.size * data.runs, self.target
        refused = max(len(step.shape), len(step.result)) > (target.max_rank or math.inf)
        if self.by_rates:
            cost = self._rated(move_features(step, data.size, target.tile)) * data.runs
        else:
            cost = ONE_TRANSPOSE * (not isinstance(step, Regroup | Reorder))
        if isinstance(step, Regroup | Reorder):
            return Price(refused, cost) if refused or cost else FREE
        violations = refused * _REFUSED_LAYER
        if not isinstance(step, Move):
            return Price(violations, round(cost * _BLOCKS_SHARE))
        return Price(
            violations,
            0 if is_absorbed and self.by_rates else cost,
            bytes=0 if is_absorbed else size,
            transposes=1,
            absorbed=size if is_absorbed else 0,
            repeated=data.runs > 1,
            dynamic=data.is_dynamic,
        )

    def node_cost(self, node: Node, runs: int) -> Price:
        if (step := self._move_of(node)) and (result := node.output(0)):
            return FREE if is_folded(node) else self.move_cost(step, Data.of(result, runs))
        return self.layer_cost(node, runs)

    def _move_of(self, node: Node) -> Step | None:
        """A DepthToSpace that the consumer turns is one of its kernels, and so a layer."""
        return None if is_turned(node, self.target) else step_of(node)

    def surcharge(self, traits: Traits, data: Data) -> Price | None:
        """What a change with these traits pays on top. None if the target forbids one of them."""
        if not traits:
            return FREE
        prices = [self.target.price(trait) for trait in traits]
        drawbacks = sum(self.target.drawbacks.get(trait, 0) for trait in traits)
        if any(map(self.target.forbids, traits)):
            return None
        if self.count_first:
            return Price(drawbacks=drawbacks + _WORST_DRAWBACK * sum(map(bool, prices)))
        surcharge = round(sum(prices) * self._transpose(data))
        return Price(surcharge=surcharge, drawbacks=drawbacks) if surcharge or drawbacks else FREE

    def _transpose(self, data: Data) -> int:
        size = data.size * data.runs
        by_rates = self._rated({"transpose": 1, "transpose_byte": size, "swap_byte": size})
        return by_rates if self.by_rates else ONE_TRANSPOSE

    def is_hopeless(self, new: Price, old: Price, ports: Iterable[Data]) -> bool:
        """Whether a layer's new form costs more than its old one with a move at every port."""
        if not self.prices_layers or new.violations != old.violations:
            return False
        reorder = self.target.rates.get("reorder_last_byte", 0) * self.target.is_blocked
        moves = sum(self._transpose(data) + reorder * data.size * data.runs for data in ports)
        return new.cost + new.surcharge > old.cost + moves

    def price_of(self, model: Model, execution: Execution | None = None) -> Price:
        """The price of a model as it is written. Its shapes have been inferred."""
        runs = runs_of_scopes(model)
        execution = execution or execution_of(model, self.target)
        prices = [
            self.move_cost(m.step, Data.of(m.value, runs[m.graph]), m.is_absorbed)
            for m in execution.moves
        ]
        for graph in runs if self.has_limits or self.prices_layers else ():
            layers = (node for node in graph.nodes if not self._move_of(node))
            prices += [self.layer_cost(n, runs[graph], execution.pushed.get(n, ())) for n in layers]
        return total(prices)

    def is_affordable(self, new: Price, old: Price, spare_bytes: int = 0) -> bool:
        """Where the count decides, a result may move no more bytes than `old` and those that were
        saved elsewhere, and run no more Transposes repeatedly. Keeping a limit is worth any."""
        if self.by_rates or new.violations < old.violations:
            return True
        in_the_file = new.moved <= old.moved + spare_bytes
        return in_the_file and new.bytes <= old.bytes + spare_bytes and new.repeated <= old.repeated

    def is_better(self, new: Price, old: Price, spare_bytes: int = 0) -> bool:
        """Whether `new` is worth changing `old` for."""
        if self.by_rates or new.violations != old.violations:
            return new.rank[:2] < old.rank[:2]
        if not self.is_affordable(new, old, spare_bytes) or new.transposes > old.transposes:
            return False
        # Fewer bytes alone do not justify a Transpose that is smaller only at some sizes.
        is_sure = new.transposes < old.transposes or new.dynamic <= old.dynamic
        return is_sure and new.rank < old.rank

"""Runs the stages on a model: replace patterns, strip, plan and rewrite.

One plan is the rule. The driver plans again only for a reason that it can name, and logs each round
with that reason.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from layoutopt.ir.copying import copy_of
from layoutopt.ir.counting import transposes
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ir.names import Namer, compose_perms
from layoutopt.options import Options
from layoutopt.patterns.matching import SAME_OPS, may_match
from layoutopt.patterns.pricing import PatternPricer, always_pays
from layoutopt.plan.planner import Plan, make_plan
from layoutopt.plan.price import CostModel, Price, total
from layoutopt.plan.strip import LayerGraph
from layoutopt.report import Renamed, Rewritten
from layoutopt.rewrite.cleanup import separate_names
from layoutopt.rewrite.scope import Rewrite, rewrite
from layoutopt.rewrite.sharing import reshare, unshare
from layoutopt.serde.sealing import annotated_names
from layoutopt.shapes.infer import infer_shapes

Progress = Callable[[str], None]

_LOG = logging.getLogger("layoutopt")
_MOST_ROUNDS, _MOST_PATTERN_ROUNDS = 8, 64
_FRUGAL_BYTES = 256
"""If a plan would store too much, it is made again with only so small constants folded."""


@dataclass(frozen=True)
class Outcome:
    """A version of the model, and how it came about."""

    model: Model
    price: Price
    changed: bool = False
    proven: bool = True
    renamed: dict[str, Renamed] = field(default_factory=dict)
    rewritten: list[Rewritten] = field(default_factory=list)
    traits: Counter[str] = field(default_factory=Counter)
    unfinished: str | None = None
    """Why planning this version may gain more."""


def improve(model: Model, options: Options, progress: Progress) -> Outcome:
    """Optimizes a model whose shapes are inferred, and leaves it as it is."""
    driver = _Driver(model, options, progress)
    outcome = Outcome(model, driver.costs.price_of(model), unfinished="it is the first")
    for number in range(1, _MOST_ROUNDS + 1):
        if outcome.unfinished:
            _LOG.debug("round %d, because %s: from %s", number, outcome.unfinished, outcome.price)
            outcome = driver.round(replace(outcome, unfinished=None))
    _LOG.debug("done at %s", outcome.price)
    return driver.finish(outcome)


class _Driver:
    """Makes the versions of one model, and keeps their new names apart."""

    def __init__(self, model: Model, options: Options, progress: Progress) -> None:
        self.given, self.options, self.progress = model, options, progress
        self.costs = CostModel(options)
        self.patterns = PatternPricer(self.costs)
        self.names = Counter(name for graph in model.scopes() for name in _names(graph))
        self.shared = {name for name, scopes in self.names.items() if scopes > 1}
        self.namer = Namer([*self.names, *(node.name for node in model.nodes())])
        self.keep = options.keep | annotated_names(model)

    def round(self, start: Outcome) -> Outcome:
        """Patterns come first, since planning would change them past recognition."""
        kinds = {SAME_OPS, *self.options.rewrites}
        start = self.replace_patterns(
            start, {kind for kind in kinds if always_pays(kind, self.costs)}
        )
        if not (start.price.cost or start.price.violations or any(transposes(start.model))):
            return start
        fused = self.replace_patterns(start, kinds)
        planned = self.plan(fused)
        if fused is not start and not self._is_gain(planned, start):
            _LOG.debug("planning again, because the patterns did not pay together")
            planned = self.plan(start)
        is_final = planned.model is not fused.model and not planned.unfinished
        if is_final and self.replace_patterns(planned, kinds) is not planned:
            return replace(planned, unfinished="the new layouts have uncovered a pattern")
        return planned

    def replace_patterns(self, outcome: Outcome, kinds: Collection[str]) -> Outcome:
        """With each match replaced that pays. A replacement may uncover another match."""
        frozen: set[Node] = set()
        for _ in range(_MOST_PATTERN_ROUNDS):
            if not may_match(outcome.model, kinds):
                break
            stripped = LayerGraph(outcome.model, self.options, frozen)
            plan = self.patterns.plan(stripped, kinds)
            step = rewrite(stripped, plan, self.namer) if plan.recipes else None
            stripped.release()
            if step is None or (step.stuck and step.stuck <= frozen) or step.grows_too_much:
                break
            frozen |= step.stuck
            if not step.stuck:
                outcome, frozen = self._after(outcome, step, "patterns"), set()
        return outcome

    def plan(self, start: Outcome) -> Outcome:
        """With the best plan carried out, if that lowers the price."""
        self.progress(f"choosing layouts: {start.price.transposes:,} Transposes left")
        model, copied = unshare(start.model, self.keep)
        frozen, is_frugal = set[Node](), False
        while True:
            stripped = LayerGraph(model, self.options, frozen)
            plan = make_plan(stripped, self.costs)
            plan.regions.clear()  # the candidates take more memory than the rewrite will
            step = rewrite(stripped, plan, self.namer) if plan.changes else None
            stripped.release()
            if step is None:
                return replace(start, proven=plan.proven and not frozen)
            if step.stuck:
                culprits, reason = step.stuck, "some nodes cannot be written in their new layout"
            elif step.grows_too_much and not is_frugal:
                _LOG.debug("planning again, because the folded constants would be too large")
                model, frozen, is_frugal = copy_of(model), set(), True
                infer_shapes(model, self.options, largest_constant=_FRUGAL_BYTES)
                continue
            else:
                reshare(step.model, copied, self.namer, self.keep)
                result = self._after(start, step, "rewrite")
                if self._is_gain(result, start) and not step.grows_too_much:
                    unfinished = self._unfinished(start, plan, result)
                    return replace(result, proven=plan.proven and not frozen, unfinished=unfinished)
                culprits = {node for node in model.nodes() if node.constrains_dims}
                reason = "a dim counts at another nominal size without the node that proved it"
            if culprits <= frozen:
                return replace(start, proven=False)
            _LOG.debug("planning again with %d nodes held, because %s", len(culprits), reason)
            frozen |= culprits

    def _is_gain(self, new: Outcome, old: Outcome) -> bool:
        """At the same price, a file with fewer Transposes leaves less to the consumer."""
        if new.price.rank != old.price.rank:
            return self.costs.is_better(new.price, old.price)
        return len([*transposes(new.model)]) < len([*transposes(old.model)])

    def _unfinished(self, start: Outcome, plan: Plan, result: Outcome) -> str | None:
        """Why the result may have candidates that the plan could not know."""
        if start.price.violations:
            return "the nodes past a limit have changed, or have new neighbours"
        if not result.price.cost:
            return None
        if not plan.proven:
            return "the plan was not proven to be the best"
        if any(step.op for recipe in plan.recipes.values() for step in recipe):
            return "the plan wrote new ops"
        if total([start.price, plan.change]).cost != result.price.cost:
            return "the consumer will not run the result as the plan foresaw"
        if any(graph.captures for graph in result.model.scopes()):
            return "a body may read other tensors now"
        if any(map(_is_new_view, result.model.nodes())):
            return "a new Reshape shows a new Transpose other axes"
        return None

    def _after(self, outcome: Outcome, step: Rewrite, stage: str) -> Outcome:
        """What there is to tell once `step` is kept."""
        infer_shapes(step.model, self.options)
        check_invariants(step.model, stage, outcome.model)
        return Outcome(
            step.model,
            self.costs.price_of(step.model),
            changed=True,
            renamed=_followed(outcome.renamed, _unambiguous(step, self.shared)),
            rewritten=outcome.rewritten + step.rewritten,
            traits=outcome.traits + step.traits,
        )

    def finish(self, outcome: Outcome) -> Outcome:
        """Makes the names of the result unique, and drops the renamings that lead nowhere."""
        outcome = replace(outcome, proven=outcome.proven or not outcome.price.transposes)
        if not outcome.changed:
            return outcome
        separate_names(outcome.model, self.namer)
        left = {name for graph in outcome.model.scopes() for name in _names(graph)} - self.shared
        left |= _names(outcome.model.graph)
        renamed = outcome.renamed.items()
        valid = {a: b for a, b in renamed if a in self.names and a not in left and b.name in left}
        return replace(outcome, renamed=valid)


def _is_new_view(node: Node) -> bool:
    """Whether the node and its writer are a Reshape and a Transpose that no file has held."""
    writer = read.producer if not node.proto and (read := node.input(0)) else None
    return bool(writer and not writer.proto and {node.op, writer.op} == {"Reshape", "Transpose"})


def _names(graph: Graph) -> set[str]:
    return {value.name for value in graph.values()}


def _unambiguous(step: Rewrite, shared: set[str]) -> dict[str, Renamed]:
    """A round's renamings. A name that several scopes share means the main graph's tensor."""
    inside = step.renamed_inside.items()
    return {a: b for a, b in inside if shared.isdisjoint((a, b.name))} | step.renamed


def _followed(earlier: dict[str, Renamed], later: dict[str, Renamed]) -> dict[str, Renamed]:
    """Two rounds' renamings as one."""
    followed = dict(later)
    for old, first in earlier.items():
        second = later.get(first.name)
        followed[old] = (
            Renamed(second.name, compose_perms(first.perm, second.perm)) if second else first
        )
    return followed

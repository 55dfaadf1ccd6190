"""Runs strip, plan and rewrite until no region improves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from layoutopt.ir.copying import release
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ir.names import Namer, compose_perms
from layoutopt.options import Options
from layoutopt.patterns.matching import find_matches, may_match
from layoutopt.plan.cost_model import CostModel, Price
from layoutopt.plan.limits import faults_of
from layoutopt.plan.planner import Plan, make_plan
from layoutopt.plan.strip import LayerGraph
from layoutopt.report import Renamed, Rewritten
from layoutopt.rewrite.cleanup import separate_names
from layoutopt.rewrite.scope import Rewrite, rewrite
from layoutopt.rewrite.sharing import reshare, unshare
from layoutopt.serde.sealing import annotated_names
from layoutopt.shapes.infer import infer_shapes
from layoutopt.shapes.values import MAX_COMPUTED_BYTES

Progress = Callable[[str], None]

_FRUGAL_BYTES = 256
"""If a round would store too much, it is planned again with only so small constants folded."""


@dataclass(frozen=True)
class Outcome:
    model: Model
    rounds: int = 0
    """Those that were kept."""
    proven: bool = True
    renamed: dict[str, Renamed] = field(default_factory=dict)
    rewritten: list[Rewritten] = field(default_factory=list)
    traits: Counter[str] = field(default_factory=Counter)
    executed: Price | None = None
    """What the target is expected to run for `model`, if that has been worked out."""

    def after(self, step: Rewrite, shared: set[str]) -> Outcome:
        """What there is to tell once `step` is kept."""
        return replace(
            self,
            model=step.model,
            rounds=self.rounds + 1,
            renamed=_followed(self.renamed, _unambiguous(step, shared)),
            rewritten=self.rewritten + step.rewritten,
            traits=self.traits + step.traits,
            executed=None,
        )


class Driver:
    """Runs rounds on the versions of one model, and keeps their new names apart."""

    def __init__(self, model: Model, options: Options, progress: Progress) -> None:
        self.options, self.progress, self.costs = options, progress, CostModel(options)
        self.names = Counter(name for graph in model.scopes() for name in _names(graph))
        self.shared = {name for name, scopes in self.names.items() if scopes > 1}
        self.namer = Namer([*self.names, *(node.name for node in model.nodes())])
        self.keep = options.keep | annotated_names(model)

    def price_of(self, model: Model) -> Price:
        return self.costs.price_of(model)._replace(faults=faults_of(model, self.options))

    def replace_patterns(self, start: Outcome, kinds: Collection[str]) -> Outcome:
        """With every pattern of these kinds replaced; `start` itself, unedited, if none matches."""
        outcome, frozen = start, set[Node]()
        while may_match(outcome.model, kinds):
            stripped = LayerGraph(outcome.model, self.options, frozen)
            plan = Plan()
            for match in find_matches(stripped, kinds):
                if plan.recipes.keys().isdisjoint(match.nodes):
                    plan.recipes |= match.recipes()
                    if match.kind:
                        plan.rewritten.append(
                            Rewritten(match.node.label, match.node.op, match.kind)
                        )
            step = rewrite(stripped, plan, self.namer) if plan.recipes else None
            stripped.release()
            if step is None or (step.stuck and step.stuck <= frozen) or step.grows_too_much:
                break
            frozen = frozen | step.stuck
            if not step.stuck:
                infer_shapes(step.model, self.options, again=True)
                check_invariants(step.model, "patterns", outcome.model)
                outcome, frozen = outcome.after(step, self.shared), set()
        return outcome

    def remove_transposes(self, outcome: Outcome) -> Outcome:
        """Plans and rewrites until nothing improves. The model of `outcome` is used up.

        A rewrite can open new candidates, so rounds repeat. Each that is kept lowers the price,
        and each that is not narrows the next. So they end, and a second run changes nothing.
        """
        model, options, costs = outcome.model, self.options, self.costs
        outcome = replace(outcome, executed=None)
        price, has_limits = self.price_of(model), bool(options.max_rank or options.target.axes)
        frozen, copied, spare_bytes = set[Node](), set[int](), 0
        while price.transposes or has_limits:
            self.progress(f"choosing layouts: {price.transposes:,} Transposes left")
            copied |= unshare(model, self.keep)  # the last round may have added readers
            check_invariants(model, "unshare")
            stripped = LayerGraph(model, options, frozen)
            plan = make_plan(stripped, spare_bytes)
            plan.regions.clear()  # the candidates take more memory than the rewrite will
            step = rewrite(stripped, plan, self.namer) if plan.changes else None
            stripped.release()
            outcome = replace(outcome, proven=plan.proven and not frozen and not step)
            if step and not step.stuck:
                if step.grows_too_much and model.largest_folded > _FRUGAL_BYTES:
                    model.largest_folded = _FRUGAL_BYTES
                    infer_shapes(model, options)
                    continue
                step.model.largest_folded = MAX_COMPUTED_BYTES
                infer_shapes(step.model, options, again=True)
                check_invariants(step.model, "rewrite", model)
                after = self.price_of(step.model)
                if costs.is_better(after, price, spare_bytes) and not step.grows_too_much:
                    release(model)
                    model, price, frozen, spare_bytes = step.model, after, set(), plan.spare_bytes
                    outcome = outcome.after(step, self.shared)
                    continue
            # Without a node that constrained a dim, that dim counts at its nominal size, which can
            # spoil a round. Leaving such nodes alone saves the gains of all other regions.
            if not step or (culprits := step.stuck or _constraining(model)) <= frozen:
                break
            frozen = frozen | culprits
        reshare(model, copied, self.namer, self.keep)
        check_invariants(model, "reshare")
        return replace(outcome, proven=outcome.proven or not price.transposes)

    def raise_kernels(self, outcome: Outcome) -> Outcome:
        """Undoes `lowered` wherever all the Transposes of a tensor cancel each other."""
        for node in outcome.model.nodes():
            node.cancelled = False
        stripped = LayerGraph(outcome.model, self.options)
        idle = {
            each
            for each in stripped.unsettled
            if not any(use.alias.order or use.alias.reshapes for use in each.uses)
        }
        step = rewrite(stripped, Plan(rebuilt=idle), self.namer)
        if step.stuck:
            return outcome
        infer_shapes(step.model, self.options, again=True)
        check_invariants(step.model, "raise", outcome.model)
        return outcome.after(step, self.shared)

    def finish(self, outcome: Outcome) -> Outcome:
        """Makes the names of the result unique, and drops the renamings that lead nowhere."""
        if not outcome.rounds:
            return outcome
        separate_names(outcome.model, self.namer)
        left = {name for graph in outcome.model.scopes() for name in _names(graph)} - self.shared
        left |= _names(outcome.model.graph)
        renamed = outcome.renamed.items()
        valid = {a: b for a, b in renamed if a in self.names and a not in left and b.name in left}
        return replace(outcome, renamed=valid)


def _constraining(model: Model) -> set[Node]:
    return {node for node in model.nodes() if node.constrains_dims}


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

"""Runs strip, plan and rewrite until no region improves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from layoutopt.ir.counting import measure
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ir.names import Namer, compose_perms
from layoutopt.options import Options
from layoutopt.plan.cost_model import Price, is_better
from layoutopt.plan.planner import make_plan
from layoutopt.plan.strip import Stripped
from layoutopt.report import Counts, Renamed, Rewritten
from layoutopt.rewrite.cleanup import link, separate_names, unlink
from layoutopt.rewrite.scope import Rewrite, rewrite
from layoutopt.rewrite.sharing import reshare, unshare
from layoutopt.shapes.infer import infer_shapes

Progress = Callable[[str], None]


@dataclass
class Outcome:
    model: Model
    changed: bool = False
    proven: bool = True
    renamed: dict[str, Renamed] = field(default_factory=dict)
    rewritten: list[Rewritten] = field(default_factory=list)


def remove_transposes(model: Model, options: Options, progress: Progress) -> Outcome:
    """Optimizes a model whose shapes are inferred. The result's are too; `model` is used up.

    A rewrite can open new candidates, so rounds repeat. Each that is kept lowers the count or the
    bytes and raises neither, so they end, and a second run changes nothing.
    """
    outcome, counts = Outcome(model), measure(model)
    if not counts.transposes:
        return outcome
    names = Counter(name for graph in model.scopes() for name in _names(graph))
    shared = {name for name, scopes in names.items() if scopes > 1}
    namer = Namer([*names, *(node.name for node in model.nodes())])
    copied: set[int] = set()
    pinning: set[Node] = set()
    while counts.transposes:
        copied |= unshare(outcome.model, options.keep)  # the last round may have added readers
        progress(f"choosing layouts: {counts.transposes:,} Transposes left")
        step, outcome.proven = _round(outcome.model, options, namer, pinning)
        if step is None:
            break
        _settle(step.model, outcome.model, options)
        if not _improves(after := measure(step.model), counts):
            # Without a node that pinned a dim, that dim counts at its nominal size. Leave those
            # nodes in place and try once more, rather than lose the gains of all other regions.
            _settle(outcome.model, step.model, options)
            outcome.proven = False
            if pinning or not (pinning := {n for n in outcome.model.nodes() if n.constrains_dims}):
                break
            continue
        pinning = set()
        outcome.model, outcome.changed, counts = step.model, True, after
        outcome.renamed = _followed(outcome.renamed, _unambiguous(step, shared))
        outcome.rewritten += step.rewritten
    reshare(outcome.model, copied, namer)
    if outcome.changed:
        link(outcome.model)
        separate_names(outcome.model, namer)
        left = {name for graph in outcome.model.scopes() for name in _names(graph)} - shared
        left |= _names(outcome.model.graph)
        outcome.renamed = {
            old: new
            for old, new in outcome.renamed.items()
            if old in names and old not in left and new.name in left
        }
    return outcome


def _round(
    model: Model, options: Options, namer: Namer, frozen: set[Node]
) -> tuple[Rewrite | None, bool]:
    """One plan, carried out, and whether it is proven. None if nothing can improve."""
    while True:
        stripped = Stripped(model, options, frozen)
        plan = make_plan(stripped)
        step = rewrite(stripped, plan, namer) if plan.changes else None
        stripped.release()
        if step is None or not step.stuck:
            return step, plan.proven and not frozen
        if step.stuck <= frozen:
            return None, False
        frozen = frozen | step.stuck


def _settle(model: Model, instead_of: Model, options: Options) -> None:
    """The two models share values, which can describe only one of them at a time."""
    unlink(instead_of)
    link(model)
    infer_shapes(model, options, again=True)


def _improves(new: Counts, old: Counts) -> bool:
    return is_better(*(Price(each.transposes, each.bytes_transposed) for each in (new, old)))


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

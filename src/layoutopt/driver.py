"""Runs strip, plan and rewrite until no region improves."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from layoutopt.ir.copying import release
from layoutopt.ir.counting import transposes
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ir.names import Namer, compose_perms
from layoutopt.options import Options
from layoutopt.plan.cost_model import Price, is_better
from layoutopt.plan.planner import make_plan
from layoutopt.plan.strip import LayerGraph
from layoutopt.report import Counts, Renamed, Rewritten
from layoutopt.rewrite.cleanup import separate_names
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


def measure(model: Model) -> Counts:
    """The figures of a model whose shapes are inferred."""
    moved = [size for _, size in transposes(model)]
    return Counts(len(moved), sum(len(graph.nodes) for graph in model.scopes()), sum(moved))


def remove_transposes(model: Model, options: Options, progress: Progress) -> Outcome:
    """Optimizes a model whose shapes are inferred. The result's are too; `model` is used up.

    A rewrite can open new candidates, so rounds repeat. Each that is kept lowers the count or the
    bytes and raises neither, and each that is not freezes more nodes. So they end, and a second
    run changes nothing.
    """
    outcome, counts = Outcome(model), measure(model)
    if not counts.transposes:
        return outcome
    names = Counter(name for graph in model.scopes() for name in _names(graph))
    shared = {name for name, scopes in names.items() if scopes > 1}
    namer = Namer([*names, *(node.name for node in model.nodes())])
    copied: set[int] = set()
    frozen: set[Node] = set()
    while counts.transposes:
        progress(f"choosing layouts: {counts.transposes:,} Transposes left")
        copied |= unshare(model, options.keep)  # the last round may have added readers
        check_invariants(model, "unshare")
        stripped = LayerGraph(model, options, frozen)
        plan = make_plan(stripped)
        step = rewrite(stripped, plan, namer) if plan.changes else None
        stripped.release()
        outcome.proven = plan.proven and not frozen
        if step is None:
            break
        if not step.stuck:
            infer_shapes(step.model, options, again=True)
            check_invariants(step.model, "rewrite", model)
            if _improves(after := measure(step.model), counts):
                release(model)
                model, counts, frozen, outcome.changed = step.model, after, set(), True
                outcome.renamed = _followed(outcome.renamed, _unambiguous(step, shared))
                outcome.rewritten += step.rewritten
                continue
        # Without a node that constrained a dim, that dim counts at its nominal size, which can
        # spoil a round. Leaving such nodes in place saves the gains of all other regions.
        culprits = step.stuck or {node for node in model.nodes() if node.constrains_dims}
        outcome.proven = False
        if culprits <= frozen:
            break
        frozen = frozen | culprits
    outcome.model = model
    reshare(model, copied, namer)
    if outcome.changed:
        separate_names(model, namer)
        left = {name for graph in model.scopes() for name in _names(graph)} - shared
        left |= _names(model.graph)
        outcome.renamed = {
            old: new
            for old, new in outcome.renamed.items()
            if old in names and old not in left and new.name in left
        }
    check_invariants(model, "reshare")
    return outcome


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

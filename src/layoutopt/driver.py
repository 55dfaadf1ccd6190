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
from layoutopt.serde.sealing import annotated_names
from layoutopt.shapes.declared import shared_names
from layoutopt.shapes.infer import infer_shapes
from layoutopt.shapes.values import MAX_COMPUTED_BYTES

Progress = Callable[[str], None]

_FRUGAL_BYTES = 256
"""If a round would store too much, it is planned again with only so small constants folded."""


@dataclass
class Outcome:
    model: Model
    changed: bool = False
    proven: bool = True
    renamed: dict[str, Renamed] = field(default_factory=dict)
    rewritten: list[Rewritten] = field(default_factory=list)
    trusted_names: list[str] = field(default_factory=list)
    """The result is right only if the input dims that share one of these names are equal."""

    def note(self, step: Rewrite, shared: set[str], trusted_names: list[str]) -> None:
        self.changed, self.trusted_names = True, trusted_names
        self.renamed = _followed(self.renamed, _unambiguous(step, shared))
        self.rewritten += step.rewritten


def measure(model: Model) -> Counts:
    """The figures of a model whose shapes are inferred."""
    moved = [size for _, size in transposes(model)]
    return Counts(len(moved), sum(len(graph.nodes) for graph in model.scopes()), sum(moved))


def remove_transposes(model: Model, options: Options, progress: Progress) -> Outcome:
    """Optimizes a model whose shapes are inferred. The result's are too; `model` is used up.

    A rewrite can open new candidates, so rounds repeat. Each that is kept lowers the count, or the
    bytes at the same count, and each that is not narrows the next. So they end, and a second run
    changes nothing.
    """
    outcome, counts = Outcome(model), measure(model)
    if not counts.transposes:
        return outcome
    names = Counter(name for graph in model.scopes() for name in _names(graph))
    shared = {name for name, scopes in names.items() if scopes > 1}
    namer = Namer([*names, *(node.name for node in model.nodes())])
    keep, copied = options.keep | annotated_names(model), set[int]()
    frozen: set[Node] = set()
    spare_bytes, doubtful = 0, list[str]()
    while counts.transposes:
        progress(f"choosing layouts: {counts.transposes:,} Transposes left")
        copied |= unshare(model, keep)  # the last round may have added readers
        check_invariants(model, "unshare")
        stripped = LayerGraph(model, options, frozen)
        plan = make_plan(stripped, spare_bytes)
        step = rewrite(stripped, plan, namer) if plan.changes else None
        stripped.release()
        outcome.proven = plan.proven and not frozen
        if step and not step.stuck:
            if step.grows_too_much and model.largest_folded > _FRUGAL_BYTES:
                model.largest_folded = _FRUGAL_BYTES
                infer_shapes(model, options)
                continue
            step.model.largest_folded = MAX_COMPUTED_BYTES
            infer_shapes(step.model, options, again=True)
            check_invariants(step.model, "rewrite", model)
            after = measure(step.model)
            worthwhile = after.transposes < counts.transposes or not model.trusts_names
            if worthwhile and not step.grows_too_much and _improves(after, counts, spare_bytes):
                release(model)
                model, counts, frozen, spare_bytes = step.model, after, set(), plan.spare_bytes
                outcome.note(step, shared, doubtful)
                continue
        if step and (step.stuck or not model.trusts_names):
            # Without a node that constrained a dim, that dim counts at its nominal size, which
            # can spoil a round. Leaving such nodes in place saves the gains of all other regions.
            culprits = step.stuck or {node for node in model.nodes() if node.constrains_dims}
            outcome.proven = False
            if not culprits <= frozen:
                frozen = frozen | culprits
                continue
        if model.trusts_names or options.distinct_dims or not (doubtful := shared_names(model)):
            break
        model.trusts_names, frozen = True, set()  # the last resort, which the report owns up to
        infer_shapes(model, options, again=True)
        counts = measure(model)
    if model.trusts_names and not outcome.trusted_names:
        model.trusts_names = False
        infer_shapes(model, options, again=True)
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


def _improves(new: Counts, old: Counts, spare_bytes: int) -> bool:
    after, before = (Price(each.transposes, each.bytes_transposed) for each in (new, old))
    return is_better(after, before, spare_bytes)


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

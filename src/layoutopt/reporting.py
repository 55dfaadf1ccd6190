"""Draws up the report on a run: the figures, what the target will make of them, and the risks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from layoutopt.driver import Outcome
from layoutopt.interface.hints import layout_hints
from layoutopt.ir.counting import rests_on_nominal_sizes, transposes
from layoutopt.ir.model import Model
from layoutopt.ir.operands import transpose_perm
from layoutopt.ops.registry import is_constant
from layoutopt.options import Options
from layoutopt.plan.cost_model import CostModel, Price
from layoutopt.plan.limits import exceeds_rank, keeps_its_axes
from layoutopt.plan.strip import is_known
from layoutopt.report import Counts, Executed, InterfaceChange, OffAccelerator, Report, TargetReport
from layoutopt.rewrite.lowering import cancelled_transposes
from layoutopt.strategy import executed
from layoutopt.target.loader import builtin_names, load_target
from layoutopt.target.model import Target
from layoutopt.util.text import some_of

_UNQUANTIZABLE = ("weight-on-left", "fold-heads")


def measure(model: Model) -> Counts:
    """The figures of a model whose shapes are inferred."""
    moved = [size for _, size in transposes(model)]
    return Counts(len(moved), sum(len(graph.nodes) for graph in model.scopes()), sum(moved))


class Start(NamedTuple):
    """The figures of the model as it was given, which is edited afterwards."""

    counts: Counts
    nominal: bool
    price: Price | None
    """What the target runs, if the report is to say."""
    cancelled: int

    @classmethod
    def of(cls, model: Model, options: Options, for_target: bool) -> Start:
        return cls(
            measure(model),
            rests_on_nominal_sizes(model),
            executed(model, options) if for_target else None,
            len(cancelled_transposes(model, options.target)),
        )


def unchanged_report(model: Model, reason: str) -> Report:
    counts = measure(model)
    return Report(counts, counts, False, rests_on_nominal_sizes(model), warnings=(reason,))


def report_on(
    outcome: Outcome,
    start: Start,
    options: Options,
    changes: list[InterfaceChange],
    warnings: list[str],
    *,
    emptied: bool,
) -> Report:
    """`emptied` says that a branch has lost its nodes since `start`."""
    model, target, changed = outcome.model, None, bool(outcome.rounds or changes or emptied)
    if start.price:
        before = after = Executed(start.price.transposes, start.price.bytes, start.cancelled)
        if changed:
            price = outcome.executed or executed(model, options)
            cancelled = cancelled_transposes(model, options.target)
            after = Executed(price.transposes, price.bytes, len(cancelled))
        target = TargetReport(
            options.target.name, before, after, tuple(off_accelerator(model, options))
        )
    elif options.max_rank and (
        too_high := list(off_accelerator(model, Options(Target(), max_rank=options.max_rank)))
    ):
        names = some_of(each.node for each in too_high)
        warnings = [
            *warnings,
            f"these nodes could not be lowered to rank {options.max_rank}: {names}",
        ]
    return Report(
        start.counts,
        measure(model) if changed else start.counts,
        proven=outcome.proven,
        nominal_sizes=start.nominal or (changed and rests_on_nominal_sizes(model)),
        renamed=outcome.renamed,
        rewritten=tuple(outcome.rewritten),
        interface=tuple(changes),
        hints=() if options.holds_nodes else tuple(layout_hints(model, CostModel(options))),
        warnings=tuple(warnings),
        risks=tuple(_risks(outcome.traits, options.target)),
        target=target,
        changed=bool(outcome.rounds),
    )


def off_accelerator(model: Model, options: Options) -> Iterator[OffAccelerator]:
    """The nodes that break a limit of the target, or ``--max-rank``."""
    target, limit = options.target, options.max_rank
    listed = {"Transpose", *target.cpu_ops, *target.axes}
    for node in model.nodes():
        if not (node.op in listed or exceeds_rank(node, limit)):
            continue
        values = [
            value for value in (*node.inputs, *node.outputs) if value and not is_constant(value)
        ]
        rank = max((len(value.shape or ()) for value in values), default=0)
        if not any(value in values and not is_known(value) for value in node.outputs if value):
            continue  # it is folded away
        if node.op in target.cpu_ops:
            yield OffAccelerator(node.label, node.op, "the target has no kernel for it")
        elif limit and rank > limit:
            yield OffAccelerator(
                node.label, node.op, f"the rank is {rank}, and the limit is {limit}"
            )
        elif node.op == "Transpose" and (perm := transpose_perm(node)) in target.cpu_perms:
            yield OffAccelerator(
                node.label, node.op, f"the target has no kernel for the perm {list(perm)}"
            )
        elif node.op in target.axes and not keeps_its_axes(node, target.axes[node.op]):
            yield OffAccelerator(
                node.label,
                node.op,
                f"the op may work only along the axes {list(target.axes[node.op])}",
            )


def _risks(traits: Counter[str], target: Target) -> Iterator[str]:
    if not traits or (target.consumer and not any(traits[each] for each in _UNQUANTIZABLE)):
        return
    others = [] if target.consumer else [load_target(name) for name in builtin_names()]
    found = {each.consumer: traits.keys() & each.mishandles for each in others}
    if consumers := [name for name, known in found.items() if known]:
        causes = ", ".join(sorted(set[str]().union(*found.values())))
        yield f"{', '.join(consumers)} mishandled such forms ({causes}); use their --target"
    if count := sum(traits[each] for each in _UNQUANTIZABLE):
        yield f"a quantizer run afterwards may miss {count:,} of the weights, so quantize first"

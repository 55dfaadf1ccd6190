"""Draws up the report on a run: the figures, what the target will make of them, and the risks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from layoutopt.driver import Outcome
from layoutopt.interface.hints import layout_hints
from layoutopt.ir.counting import guessed_transposes, rests_on_nominal_sizes, transposes
from layoutopt.ir.dims import static
from layoutopt.ir.model import Model
from layoutopt.options import Options
from layoutopt.plan.price import CostModel, Price
from layoutopt.report import Counts, Executed, OffAccelerator, Report, TargetReport
from layoutopt.target.kernels import cancelled_transposes
from layoutopt.target.limits import advice_for, reason_for, refusal
from layoutopt.target.loader import builtin_names, load_target
from layoutopt.target.model import Target
from layoutopt.util.text import some_of

_UNQUANTIZABLE = ("weight-on-left", "fold-heads")


def measure(model: Model) -> Counts:
    """The figures of a model whose shapes are inferred."""
    moved = [size for _, size in transposes(model)]
    nodes = sum(len(graph.nodes) for graph in model.scopes())
    return Counts(len(moved), nodes, sum(moved), guessed_transposes(model))


class Start(NamedTuple):
    """The figures of the model as it was given, which is edited afterwards."""

    counts: Counts
    nominal: bool
    executed: Executed | None
    """What the target runs, if the report is to say."""
    price: Price
    typical: dict[str, tuple[int, ...]]
    """The shapes of the dynamic inputs at which bytes are counted."""

    @classmethod
    def of(cls, model: Model, options: Options, for_target: bool) -> Start:
        price = CostModel(options).price_of(model) if for_target else Price()
        run = _executed(model, price, options) if for_target else None
        dynamic = {v.name for v in model.graph.inputs if static(v.shape) is None}
        typical = {name: shape for name, shape in model.typical.items() if name in dynamic}
        return cls(measure(model), rests_on_nominal_sizes(model), run, price, typical)


def _executed(model: Model, price: Price, options: Options) -> Executed:
    cancelled = cancelled_transposes(model, options.target)
    return Executed(price.transposes, price.moved, len(cancelled))


def report_on(outcome: Outcome, start: Start, options: Options, turned: set[str]) -> Report:
    """The caller has chosen the layouts of the `turned` inputs and outputs."""
    model, costs, target, warnings = outcome.model, CostModel(options), None, []
    if start.executed:
        after = _executed(model, outcome.price, options)
        leaving = tuple(off_accelerator(model, costs.target))
        target = TargetReport(costs.target.name, start.executed, after, leaving, costs.target.unit)
    elif (rank := options.max_rank) and (left := [*off_accelerator(model, Target(max_rank=rank))]):
        names = some_of(each.node for each in left)
        warnings.append(f"these nodes could not be lowered to rank {rank}: {names}")
    nominal = start.nominal or rests_on_nominal_sizes(model)
    return Report(
        start.counts,
        measure(model),
        proven=outcome.proven,
        nominal_sizes=nominal,
        typical_shapes=start.typical if nominal else {},
        renamed=outcome.renamed,
        rewritten=tuple(outcome.rewritten),
        hints=() if options.holds_nodes else tuple(layout_hints(model, options.target, turned)),
        warnings=tuple(warnings),
        risks=tuple(_risks(outcome.traits, options.target)),
        target=target,
        expected_time=round(outcome.price.cost / start.price.cost, 3)
        if costs.prices_layers and start.price.cost
        else None,
    )


def off_accelerator(model: Model, target: Target) -> Iterator[OffAccelerator]:
    for node in model.nodes():
        if found := refusal(node, target):
            yield OffAccelerator(node.label, node.op, reason_for(found), advice_for(found, node))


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

"""Which versions of a model the driver is run on, and which result is taken."""

from dataclasses import replace

from layoutopt.driver import Driver, Outcome, Progress
from layoutopt.ir.copying import copy_of, have_one_form
from layoutopt.ir.counting import transposes
from layoutopt.ir.invariants import check_invariants
from layoutopt.ir.model import Model
from layoutopt.ops.registry import OPS
from layoutopt.options import Options
from layoutopt.patterns.matching import SAME_OPS, may_match
from layoutopt.plan.cost_model import CostModel, Price
from layoutopt.plan.limits import faults_of
from layoutopt.rewrite.lowering import kernel_nodes, lowered
from layoutopt.rules.traits import TARGET_REWRITES
from layoutopt.target.model import Rates

_MOST_PASSES = 4

_GAMBLES = frozenset({"split-projection"})
"""The patterns that pay only if the planner can make something of them."""


def improve(start: Outcome, options: Options, progress: Progress) -> Outcome:
    """Optimizes a model whose shapes are inferred. The result's are too; `start` is used up."""
    driver, best = Driver(start.model, options, progress), start
    for _ in range(_MOST_PASSES):
        # A kernel op that is lowered in rank is one no longer, and leaves its Transposes behind.
        had_kernels = bool(kernel_nodes(best.model, options.target))
        rounds, best = best.rounds, _one_pass(driver, best)
        if best.rounds == rounds or not (had_kernels or _may_gain_again(driver, best)):
            break
    return driver.finish(best)


def _one_pass(driver: Driver, start: Outcome) -> Outcome:
    options = driver.options
    best = driver.replace_patterns(start, options.rewrites & TARGET_REWRITES.keys())
    if kernel_nodes(best.model, options.target):
        return _for_channels_last(driver, best)
    return _with_patterns(driver, best)


def _may_gain_again(driver: Driver, outcome: Outcome) -> bool:
    """Planning can leave a pattern where there was none, or a kernel op in a new place."""
    kinds = {SAME_OPS, *driver.options.rewrites}
    if not any(transposes(outcome.model)):
        kinds &= TARGET_REWRITES.keys()
    return bool(kernel_nodes(outcome.model, driver.options.target)) or (
        driver.replace_patterns(outcome, kinds) is not outcome
    )


def executed(model: Model, options: Options) -> Price:
    """The layout work that the target is expected to run for a model as it stands.

    A channels-last consumer pushes its own Transposes through the ops that run in any layout, but
    not through a Reshape or a product.
    """
    if not kernel_nodes(model, options.target):
        return CostModel(options).price_of(model)
    opaque = {op for op, family in OPS.items() if family.mult_adds or family.reshapes} - {
        "Identity"
    }
    target = replace(
        options.target, objective="cost", axes={}, rates=Rates(options.target.rates.transpose)
    )
    driver = Driver(
        model, Options(target=target, excluded_ops=frozenset(opaque)), lambda line: None
    )
    pushed = driver.remove_transposes(Outcome(lowered(model, target, driver.namer)))
    return CostModel(options).price_of(pushed.model)


def _for_channels_last(driver: Driver, start: Outcome) -> Outcome:
    options = driver.options
    model = lowered(start.model, options.target, driver.namer, options.max_rank)
    check_invariants(model, "lower", start.model)
    result = driver.raise_kernels(_with_patterns(driver, replace(start, model=model)))
    if have_one_form(result.model, start.model):
        return start
    before, after = (
        start.executed or executed(start.model, options),
        executed(result.model, options),
    )
    is_better = driver.costs.is_better(
        after._replace(faults=faults_of(result.model, options)),
        before._replace(faults=faults_of(start.model, options)),
    )
    return replace(result, executed=after) if is_better else replace(start, executed=before)


def _with_patterns(driver: Driver, start: Outcome) -> Outcome:
    """The Attention op fixes the layout of its operands, so it can leave more Transposes than the
    MatMuls would. It runs faster than their other forms, and so wins a tie."""
    kinds = driver.options.rewrites
    if "swap-matmul" not in kinds or not may_match(start.model, kinds & {"attention"}):
        return _replaced_and_planned(driver, start, kinds)
    fused = _replaced_and_planned(driver, replace(start, model=copy_of(start.model)), kinds)
    price = driver.price_of(fused.model)
    if price.transposes <= 1:
        return fused
    other = _replaced_and_planned(driver, start, kinds - {"attention"})
    return other if driver.costs.is_far_better(driver.price_of(other.model), price) else fused


def _replaced_and_planned(driver: Driver, start: Outcome, kinds: frozenset[str]) -> Outcome:
    """Patterns are replaced first, since planning would change them past recognition."""
    costs, price = driver.costs, driver.price_of(start.model)
    if not price.transposes:
        return driver.remove_transposes(start)
    sure = driver.replace_patterns(start, {SAME_OPS, *kinds} - {*_GAMBLES, *TARGET_REWRITES})
    bold = driver.replace_patterns(sure, kinds & _GAMBLES)
    best = driver.remove_transposes(sure)
    if sure is not start and not costs.is_better(driver.price_of(best.model), price):
        best = driver.remove_transposes(start)
    if bold is not sure:
        other = driver.remove_transposes(bold)
        new, old = driver.price_of(other.model), driver.price_of(best.model)
        if costs.is_better(new, price) and costs.is_far_better(new, old):
            return other
    return best

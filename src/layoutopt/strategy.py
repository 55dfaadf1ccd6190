"""Which versions of a model the driver is run on, and which result is taken."""

from dataclasses import replace

from layoutopt.driver import Driver, Outcome, Progress
from layoutopt.ir.copying import copy_of
from layoutopt.ir.counting import transposes
from layoutopt.ir.model import Model
from layoutopt.options import Options
from layoutopt.patterns.matching import SAME_OPS
from layoutopt.rules.traits import TARGET_REWRITES
from layoutopt.shapes.declared import shared_names
from layoutopt.shapes.infer import infer_shapes

_GAMBLES = frozenset({"split-projection"})
"""The patterns that pay only if the planner can make something of them."""


def improve(model: Model, options: Options, progress: Progress) -> Outcome:
    """Optimizes a model whose shapes are inferred. The result's are too; `model` is used up."""
    driver = Driver(model, options, progress)
    best = driver.replace_patterns(Outcome(model), options.rewrites & TARGET_REWRITES.keys())
    best = _with_patterns(driver, best)
    if not options.distinct_dims:
        best = _trusting_names(driver, best)
    return driver.finish(best)


def _with_patterns(driver: Driver, start: Outcome) -> Outcome:
    """Patterns are replaced first, since planning would change them past recognition."""
    costs, kinds = driver.costs, driver.options.rewrites
    price = costs.price_of(start.model)
    if not price.transposes:
        return driver.remove_transposes(start)
    sure = driver.replace_patterns(start, {SAME_OPS, *kinds} - _GAMBLES)
    bold = driver.replace_patterns(sure, kinds & _GAMBLES)
    best = driver.remove_transposes(sure)
    if sure is not start and not costs.is_better(costs.price_of(best.model), price):
        best = driver.remove_transposes(start)
    if bold is not sure:
        other = driver.remove_transposes(bold)
        new, old = costs.price_of(other.model), costs.price_of(best.model)
        if costs.is_better(new, price) and costs.rank(new)[:2] < costs.rank(old)[:2]:
            return other
    return best


def _trusting_names(driver: Driver, start: Outcome) -> Outcome:
    """The last resort, which the report owns up to: input dims of one name are taken to be equal."""
    if not (names := shared_names(start.model)) or not any(transposes(start.model)):
        return start
    model = replace(copy_of(start.model), trusts_names=True)
    infer_shapes(model, driver.options, again=True)
    before = driver.costs.price_of(model).transposes
    trusting = _with_patterns(driver, replace(start, model=model, trusted_names=names))
    return trusting if driver.costs.price_of(trusting.model).transposes < before else start

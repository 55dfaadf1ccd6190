"""Tries the flags that may remove the remaining Transposes, and offers those that pay.

A trial costs about as much as optimizing, so each kind of flag gets one. The flags that narrow the
model's use are tried only while some Transpose has no other fix.
"""

import gc
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

import onnx

from layoutopt.driver import Progress
from layoutopt.errors import LayoutoptError, OptionError
from layoutopt.interface.caches import find_caches, perms_as_read
from layoutopt.ir.copying import release
from layoutopt.ir.counting import transposes
from layoutopt.ir.model import Node
from layoutopt.optimizer import bugs_reported, silent
from layoutopt.patterns.matching import near_misses
from layoutopt.plan.price import CostModel, Price
from layoutopt.plan.strip import LayerGraph
from layoutopt.shapes.declared import shared_names
from layoutopt.target.kernels import cancelled_transposes
from layoutopt.tools.explain.option_changes import (
    Changes,
    OptionChange,
    Wishes,
    freedoms,
    pins,
    turns,
)
from layoutopt.tools.explain.provenance import Provenance, exchanges
from layoutopt.tools.explain.result import Trial
from layoutopt.tools.explain.trials import Trials
from layoutopt.util.text import some_of

_USUAL_TARGET = "onnxruntime"
"""This is tried if the caller names no target. A plan for each would take too long."""
_AXIS_OPSET = 13  # from which a Softmax works along one axis
_ATTENTION_OPSET = 23
_WORTHWHILE_BYTES = 0.9


class FixSearch:
    """Collects fixes for the Transposes of `base`, which the caller's own keywords give."""

    def __init__(self, trials: Trials, base: Provenance, say: Progress) -> None:
        self.trials, self.base, self.say = trials, base, say
        self.fixes: dict[Node, dict[Trial, bool]] = defaultdict(dict)
        """For each Transpose, these are the trials to offer. A partial fix maps to False."""
        self.made: list[Trial] = []
        self.warnings: list[str] = []
        self._open = set(base.readers)

    def run(self, wishes: Wishes, blocking_ops: Collection[str | None], turned: set[str]) -> None:
        """The caller has `turned` some inputs and outputs already."""
        for changes in self._worth_trying(wishes, blocking_ops, turned):
            flags = " ".join(map(str, changes))
            self.say(f"trying {flags}")
            try:
                with suppress(OptionError), bugs_reported():  # the flags may not fit the model
                    self._try(changes, flags)
            except LayoutoptError as error:
                self.warnings.append(f"could not try {flags}: {error}")
            gc.collect(0)  # the collector is paused, and this frees what the trial left behind

    def _worth_trying(
        self, wishes: Wishes, blocking_ops: Collection[str | None], turned: set[str]
    ) -> Iterator[Changes]:
        model, keywords = self.trials.narrowed(()).model, self.trials.keywords
        caches, request = find_caches(model), self.trials.request(())
        images, permutes = turns(self.base.model, wishes, turned.union(*(c[:2] for c in caches)))
        if not request.names_target and not keywords.get("rewrite_ops"):
            yield (OptionChange("target", _USUAL_TARGET),)
        if request.cache_layout == "keep" and perms_as_read(model, request.options.target):
            yield (OptionChange("cache_layout", "auto"),)
        if images:
            yield images
        yield from ((each,) for each in freedoms(self.base.model, keywords, blocking_ops))
        if opset := self._newer_opset((), blocking_ops):
            yield opset

        is_open = bool(self._open)  # what pinning removes, the names may remove at any size
        for pin in pins(model, caches) if is_open else ():
            if self._fits((pin,)):
                yield (pin,)
                break
        if (names := shared_names(model)) and is_open:
            premise = f"the dims named {some_of(names)} are always equal"
            yield (trusting := (OptionChange("distinct_dims", False, premise),))
            if not opset and (opset := self._newer_opset(trusting, ())):
                yield (*opset, *trusting)
        if permutes and self._open:
            yield permutes

    def _fits(self, changes: Changes) -> bool:
        try:
            return bool(self.trials.narrowed(changes))
        except LayoutoptError:
            return False

    def _newer_opset(self, changes: Changes, blocking_ops: Collection[str | None]) -> Changes:
        """A newer opset matters only to an old Softmax, or to a pattern that waits for it."""
        model, options = self.trials.narrowed(changes).model, self.trials.request(changes).options
        if not model.graph.opset < _ATTENTION_OPSET <= onnx.defs.onnx_opset_version():
            return ()
        helps = model.graph.opset < _AXIS_OPSET and "Softmax" in blocking_ops
        if not helps and "attention" in options.rewrites:
            misses = near_misses(LayerGraph(model, options), ["attention"])
            helps = any(miss.reason.startswith("the opset is") for miss in misses)
        return (OptionChange("opset", _ATTENTION_OPSET),) if helps else ()

    def _try(self, changes: Changes, flags: str) -> None:
        """Plans with the changes. The result and the base are priced for the same target."""
        prepared, outcome = self.trials.run(changes, silent)
        costs, model = CostModel(self.trials.request(changes).options), outcome.model
        old = costs.price_of(self.base.model)
        new = old if prepared.obstacle else outcome.price
        # Rates do not choose the layout of a cache, and do not compare runs of different sizes.
        keyword, is_resized = changes[0].keyword, model.typical != self.base.model.typical
        by_count = keyword == "input_shape" and is_resized
        by_rates = costs.by_rates and keyword != "cache_layout" and not by_count
        share = round(new.cost / old.cost, 3) if by_rates and old.cost else None
        pays = new.transposes < old.transposes if by_count else _pays(new, old, by_rates)
        premise = " and ".join(change.premise for change in changes if change.premise)
        time = share if costs.prices_layers else None
        trial = Trial(flags, new.transposes, new.moved, time, pays, premise)
        self.made.append(trial)
        if trial.pays:
            sizes = dict([*transposes(self.base.model), *transposes(model)])
            after = Provenance(model, self.base.given, cancelled_transposes(model, costs.target))
            for gone, come in exchanges(self.base, after):
                is_smaller = 2 * sum(sizes[n] for n in come) < sum(sizes[n] for n in gone)
                for node in gone if len(come) < len(gone) or is_smaller else ():
                    self.fixes[node][trial] = not come
                if not come and keyword != "target":  # it may not be the caller's
                    self._open.difference_update(gone)
        release(model)
        release(prepared.model)


def _pays(new: Price, old: Price, by_rates: bool) -> bool:
    """No two sets of flags can each pay against the other, so advice never goes in circles."""
    if new.violations != old.violations or by_rates:
        return (new.violations, new.cost) < (old.violations, old.cost)
    has_fewer = new.transposes < old.transposes and new.moved <= old.moved
    return has_fewer or new.moved < _WORTHWHILE_BYTES * old.moved

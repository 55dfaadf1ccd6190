"""Searches for the flags that remove the remaining Transposes. Each fix that it offers was run.

A trial costs about as much as optimizing, so the search goes in steps, and ends as soon as every
Transpose has a fix that puts no other in its place. It begins with single flags such as
``--rewrite-ops``. Then come the last resorts, such as ``--input-shape``, and then all together.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from layoutopt.driver import Progress
from layoutopt.errors import LayoutoptError, OptionError
from layoutopt.ir.copying import release
from layoutopt.ir.model import Node
from layoutopt.optimizer import bugs_reported, require_loads
from layoutopt.patterns.matching import near_misses
from layoutopt.plan.strip import LayerGraph
from layoutopt.target.kernels import cancelled_transposes
from layoutopt.tools.explain.option_changes import OptionChange, flags_of
from layoutopt.tools.explain.provenance import Provenance, exchanges
from layoutopt.tools.explain.result import Trial
from layoutopt.tools.explain.trials import Trials

MAX_TRIALS = 40
_AXIS_OPSET = 13  # from which a Softmax works along one axis
_REWRITING = ("rewrite_ops", "opset")
"""Fusing attention takes both of these keywords, and often leaves nothing else to search for."""

Changes = tuple[OptionChange, ...]


class _Effect(NamedTuple):
    trial: Trial
    left: int
    """This many Transposes of the result are not cancelled by the target."""
    removed: dict[Node, bool]
    """This holds each Transpose that went, with whether no new one took its place."""


class FixSearch:
    """Collects fixes for the Transposes of `base`, which the caller's own keywords give."""

    def __init__(self, trials: Trials, base: Provenance, say: Progress) -> None:
        self.trials, self.base, self.say = trials, base, say
        self.fixes: dict[Node, dict[Trial, bool]] = defaultdict(dict)
        """For each Transpose, these are the trials to offer. A partial fix maps to False."""
        self.made: list[Trial] = []
        self.warnings: list[str] = []
        self._nothing = _Effect(Trial("", 0), len(base.readers), {})
        self._effects: dict[Changes, _Effect] = {(): self._nothing}
        self._earned: set[OptionChange] = set()
        self._open = dict.fromkeys(base.readers, len(base.readers))
        """This holds each Transpose that no fix removes outright, with the fewest Transposes that
        any of its partial fixes leaves."""

    def run(self, first: Changes, last_resorts: Iterable[OptionChange]) -> None:
        """Does the search. It reads `last_resorts` only if it needs them."""
        self._try_singly(first)
        if self._open:
            self._offer(tuple(change for change in first if change.keyword in _REWRITING))
        last = tuple(last_resorts) if self._open else ()
        self._try_singly(last)
        # Turning a tensor can cost a Transpose and so hide a gain, which is why turns join in last.
        together = tuple(change for change in (*first, *last) if change.combines)
        for changes in (tuple(change for change in together if not change.turns), together):
            if self._open:
                self._combine(changes)

    def _try_singly(self, changes: Changes) -> None:
        for change in changes:
            if change.alone and (not change.within or self._effect((change.within,)).removed):
                self._offer((change,))

    def _combine(self, changes: Changes) -> None:
        """Makes all the changes. If that helps, it leaves out each one that is not needed.

        Those that have already earned their place as a fix are not questioned again.
        """
        if self._shortfall(changes) == self._shortfall(()):
            return
        for spared in reversed(changes):
            rest = tuple(change for change in changes if change is not spared)
            if spared not in self._earned and self._shortfall(rest) <= self._shortfall(changes):
                changes = rest
        for tried in sorted(self._effects, key=len):  # some Transposes need only a part of them
            if {*tried} <= {*changes}:
                self._offer(tried)

    def _shortfall(self, changes: Changes) -> int:
        """Measures how far the open Transposes would be from removal with this fix offered too."""
        _, left, removed = self._effect(changes)
        reached = {node: 0 if is_whole else left for node, is_whole in removed.items()}
        return sum(
            reached.get(node, least) if left < least else least
            for node, least in self._open.items()
        )

    def _offer(self, changes: Changes) -> None:
        """A single flag is offered wherever it helps, and several only where they do better."""
        trial, left, removed = self._effect(changes)
        for node, is_whole in removed.items():
            is_better = left < self._open.get(node, 0)
            if is_better or len(changes) == 1:
                self.fixes[node][trial] = is_whole
                self._earned.update(x for x in changes if x.keyword in _REWRITING)
                if is_whole:
                    self._open.pop(node, None)
                elif is_better:
                    self._open[node] = left

    def _effect(self, changes: Changes) -> _Effect:
        """Runs a trial, without the changes that could make no difference to it."""
        if changes not in self._effects and len(self.made) < MAX_TRIALS:
            try:
                with bugs_reported():
                    useful = tuple(x for x in changes if self._may_matter(x, changes))
                    effect = self._run(changes) if useful == changes else self._effect(useful)
            except LayoutoptError as error:
                effect = self._nothing
                if not isinstance(error, OptionError):  # which says that the flags do not fit
                    self.warnings.append(f"could not try {flags_of(changes)}: {error}")
            self._effects[changes] = effect
            gc.collect(0)  # the collector is paused, and this frees what the trial left behind
        return self._effects.get(changes, self._nothing)

    def _may_matter(self, change: OptionChange, changes: Sequence[OptionChange]) -> bool:
        """A newer opset matters only to an old Softmax, or to a pattern that waits for it."""
        if change.keyword != "opset":
            return change.within not in changes
        others = [each for each in changes if each is not change]
        model, options = self.trials.narrowed(others).model, self.trials.request(others).options
        if model.graph.opset < _AXIS_OPSET and "softmax" not in options.rewrites:
            return any(node.op == "Softmax" for node in model.nodes())
        versions = (LayerGraph(each, options) for each in (model, self.base.model))
        misses = (miss for each in versions for miss in near_misses(each, options.rewrites))
        return any(miss.reason.startswith("the opset is") for miss in misses)

    def _run(self, changes: Changes) -> _Effect:
        flags, request = flags_of(changes), self.trials.request(changes)
        self.say(f"trying {flags}")
        prepared, outcome = self.trials.run(changes, lambda line: None)
        model, removed = outcome.model, dict[Node, bool]()
        count = sum(node.op == "Transpose" for node in model.nodes())
        cancelled = cancelled_transposes(model, request.options.target)
        if count - len(cancelled) < len(self.base.readers):
            require_loads(prepared)
            for old, new in exchanges(self.base, Provenance(model, self.base.given, cancelled)):
                if len(new) < len(old):
                    removed |= dict.fromkeys(old, not new)
        release(model)
        release(prepared.model)
        is_predicted = request.names_target and not prepared.obstacle
        self.made.append(Trial(flags, outcome.price.transposes if is_predicted else count))
        return _Effect(self.made[-1], count - len(cancelled), removed)

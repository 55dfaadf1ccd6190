"""Runs the pass again with other flags, and notes which Transposes each run is rid of."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from layoutopt.driver import Progress
from layoutopt.errors import LayoutoptError, OptionError
from layoutopt.files.load import Loaded
from layoutopt.ir.model import Node
from layoutopt.optimizer import optimize
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.kernels import cancelled_transposes
from layoutopt.target.loader import load_target
from layoutopt.tools.explain.option_changes import Keywords, OptionChange, flags_of, options_of
from layoutopt.tools.explain.places import Places, Survey
from layoutopt.tools.explain.result import Trial
from layoutopt.tools.graphs import import_draft

MAX_TRIALS = 40
_MAX_PARTS = 6
_SMALL = 500
"""In a model of up to so many tensors, even the trials that seldom help take little time."""

Changes = tuple[OptionChange, ...]


class Trials:
    """`base` surveys the model that `keywords` alone give."""

    def __init__(
        self, original: Loaded, keywords: Keywords, places: Places, base: Survey, say: Progress
    ) -> None:
        self.original, self.keywords, self.say = original, keywords, say
        self.places, self.base = places, base
        self.fixes: dict[Node, list[str]] = defaultdict(list)
        self.made: list[Trial] = []
        self.warnings: list[str] = []
        self.rewrites: set[str] = set()
        """The kinds of rewrite that any trial was allowed to use."""
        self._removed: dict[Changes, set[Node]] = {}
        self._left: dict[Changes, int] = {}
        self._warned: dict[str, tuple[str, ...]] = {}

    def caveats(self, known: Collection[str]) -> list[str]:
        """The warnings that each fix brings with it, other than the `known` ones."""
        offered = {flags for fixes in self.fixes.values() for flags in fixes}
        return [
            f"with {flags}, {warning}"
            for flags, warnings in self._warned.items()
            for warning in warnings
            if flags in offered and warning not in known
        ]

    def search(self, changes: Sequence[OptionChange], blocking_ops: Collection[str | None]) -> None:
        """Tries each change, then combinations for the Transposes that no single one removes."""
        named = [(op,) for op in blocking_ops]
        # A custom op that blocks nothing can matter only once some blocker has given way.
        later = [x for x in changes if x.keyword == "elementwise" and x.setting not in named]
        later += [change for change in changes if change.needs]
        singles = [change for change in changes if change not in later]
        for change in singles:
            self._run((change,))
        is_small = len(self.base.places) <= _SMALL
        for change in singles:
            # Turning one tensor may be enough, or may help where turning them all does not.
            parts = change.parts()[:_MAX_PARTS] if is_small or self._run((change,)) else []
            by_parts = {node for part in parts for node in self._credit(part)}
            self._credit(change, besides=by_parts)
        ran = [change for change in changes if change in later or (change,) in self._left]
        count = len(self.base.transposes)
        harmless = [change for change in ran if self._left.get((change,), 0) <= count]
        for listed in (harmless, ran):
            # --permute and --channels-first refuse to name one tensor together.
            sized = [x for x in listed if x.keyword in ("dim", "input_shape")]
            usable = [x for x in listed if x not in sized[:-1] and x.keyword != "target"]
            kinds = [[x for x in usable if x.keyword.startswith(k)] for k in ("permute", "channel")]
            for left_out in kinds if all(kinds) else [[]]:
                self._combine(tuple(change for change in usable if change not in left_out))

    def _open(self) -> list[Node]:
        return [node for node in self.base.transposes if node not in self.fixes]

    def _combine(self, changes: Changes) -> None:
        """Makes all the changes, and for each Transpose that goes, finds which are needed."""
        if len(changes) < 2 or not self._open():
            return
        for node in self._open():
            if node in self._run(changes) and node not in self.fixes:
                needed = changes
                for spared in reversed(changes):
                    rest = tuple(x for x in needed if x is not spared and x.needs != spared.keyword)
                    if len(rest) > 1 and node in self._run(rest):
                        needed = rest
                for each in self._run(needed).intersection(self._open()):
                    self.fixes[each].append(flags_of(needed))

    def _credit(self, change: OptionChange, besides: Collection[Node] = ()) -> set[Node]:
        removed = self._run((change,)).difference(besides)
        for node in removed:
            self.fixes[node].append(str(change))
        return removed

    def _run(self, changes: Changes) -> set[Node]:
        """The Transposes that these changes remove. None count as removed unless fewer are left."""
        if changes in self._removed or len(self._removed) >= MAX_TRIALS:
            return self._removed.get(changes, set())
        removed = self._removed[changes] = set()
        flags, keywords = flags_of(changes), self.keywords
        for change in changes:
            keywords = change.apply(keywords)
        self.say(f"trying {flags}")
        try:
            result = optimize(self.original, **keywords)
        except OptionError:  # these flags do not fit the model
            return removed
        except LayoutoptError as error:
            self.warnings.append(f"could not try {flags}: {error}")
            return removed
        target, count = result.report.target, len(self.base.transposes)
        left = result.report.after.transposes - (target.after.cancelled if target else 0)
        self.made.append(Trial(flags, result.report.transposes_run))
        self.rewrites |= options_of(keywords).rewrites
        self._left[changes], self._warned[flags] = left, result.report.warnings
        if left < count:
            model = import_draft(result._draft)
            cancelled = set[Node]()
            if target and target.after.cancelled:
                infer_shapes(model)
                cancelled = cancelled_transposes(model, load_target(keywords["target"]))
            survey = self.places.survey(model, cancelled)
            removed.update(self.base.transposes.keys() - self.places.successors(self.base, survey))
        return removed

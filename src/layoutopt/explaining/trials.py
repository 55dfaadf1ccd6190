"""Runs the pass again with other flags, and notes which Transposes each run is rid of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from layoutopt.driver import Progress
from layoutopt.errors import LayoutoptError, OptionError
from layoutopt.explaining.graphs import import_draft
from layoutopt.explaining.levers import Keywords, Lever, flags_of
from layoutopt.explaining.places import Places, Survey
from layoutopt.explaining.result import Trial
from layoutopt.files.load import Loaded
from layoutopt.graph.ir import Node
from layoutopt.optimizer import optimize

MAX_TRIALS = 40
_MAX_PARTS = 6

Levers = tuple[Lever, ...]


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
        self._removed: dict[Levers, set[Node]] = {}
        self._left: dict[Levers, int] = {}

    def search(self, levers: Sequence[Lever], pinning_ops: Collection[str | None]) -> None:
        """Tries each lever, and then combinations for the Transposes that no single one removes."""
        named = [(op,) for op in pinning_ops]
        # A custom op that pins nothing can matter only once some pin has given way.
        later = [x for x in levers if x.keyword == "elementwise" and x.setting not in named]
        singles = [lever for lever in levers if lever not in later]
        for lever in singles:
            self._run((lever,))
        for lever in singles:
            # Turning one tensor may be enough, or may help where turning them all does not.
            parts = lever.parts()[:_MAX_PARTS]
            by_parts = {node for part in parts for node in self._credit(part)}
            self._credit(lever, besides=by_parts)
        ran = [lever for lever in levers if lever in later or (lever,) in self._left]
        count = len(self.base.transposes)
        harmless = [lever for lever in ran if self._left.get((lever,), 0) <= count]
        for usable in (harmless, ran):
            # --permute and --channels-first refuse to name one tensor together.
            kinds = [[x for x in usable if x.keyword.startswith(k)] for k in ("permute", "channel")]
            for left_out in kinds if all(kinds) else [[]]:
                self._combine(tuple(lever for lever in usable if lever not in left_out))

    def _open(self) -> list[Node]:
        return [node for node in self.base.transposes if node not in self.fixes]

    def _combine(self, levers: Levers) -> None:
        """Pulls all the levers, and for each Transpose that goes, finds which are needed."""
        if len(levers) < 2 or not self._open():
            return
        for node in self._open():
            if node in self._run(levers) and node not in self.fixes:
                needed = levers
                for spared in reversed(levers):
                    rest = tuple(lever for lever in needed if lever is not spared)
                    if len(rest) > 1 and node in self._run(rest):
                        needed = rest
                for each in self._run(needed).intersection(self._open()):
                    self.fixes[each].append(flags_of(needed))

    def _credit(self, lever: Lever, besides: Collection[Node] = ()) -> set[Node]:
        removed = self._run((lever,)).difference(besides)
        for node in removed:
            self.fixes[node].append(str(lever))
        return removed

    def _run(self, levers: Levers) -> set[Node]:
        """The Transposes that these levers remove. None count as removed unless fewer are left."""
        if levers in self._removed or len(self._removed) >= MAX_TRIALS:
            return self._removed.get(levers, set())
        removed = self._removed[levers] = set()
        flags, keywords = flags_of(levers), self.keywords
        for lever in levers:
            keywords = lever.apply(keywords)
        self.say(f"trying {flags}")
        try:
            result = optimize(self.original, **keywords)
        except OptionError:  # these flags do not fit the model
            return removed
        except LayoutoptError as error:
            self.warnings.append(f"could not try {flags}: {error}")
            return removed
        left, count = result.report.after.transposes, len(self.base.transposes)
        self.made.append(Trial(flags, left))
        self._left[levers] = left
        if left < count:
            survey = self.places.survey(import_draft(result._draft))
            removed.update(self.base.transposes.keys() - self.places.successors(self.base, survey))
        return removed

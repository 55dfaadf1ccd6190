"""The search itself: writes each plan, measures it, and keeps those that beat the best so far."""

from __future__ import annotations

import hashlib
import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from shutil import copyfile, rmtree

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import Loaded
from layoutopt.files.save import save
from layoutopt.files.stubs import outline
from layoutopt.optimizer import Result
from layoutopt.report import Report
from layoutopt.target.model import Target
from layoutopt.tools.check.result import CheckResult
from layoutopt.tools.runtime.clock import Clock
from layoutopt.tools.tune.candidates import single_changes
from layoutopt.tools.tune.duel import challenger_wins
from layoutopt.tools.tune.result import Candidate

Measure = Callable[[Path], float]

_LARGEST_HASHED = 1 << 16
_LONGEST_ERROR = 240


@dataclass
class Entry:
    name: str
    target: Target | None
    draft: Loaded
    transposes: int
    report: Report | None = None
    file: Path | None = None
    """Holds exactly this model already."""
    path: Path = field(default_factory=Path)
    figures: list[float] = field(default_factory=list)
    error: str | None = None
    same_file: list[str] = field(default_factory=list)

    def candidate(self) -> Candidate:
        figure = statistics.median(self.figures) if self.figures and not self.error else None
        return Candidate(
            self.name, self.transposes, figure, len(self.figures), self.error, (*self.same_file,)
        )


@dataclass
class Search:
    plan: Callable[[Target], Result]
    measure: Measure
    check: Callable[[Path, Path], CheckResult] | None
    clock: Clock
    folder: Path
    entries: list[Entry] = field(default_factory=list)
    champions: list[Entry] = field(default_factory=list)
    """Each beat the one before it, and passed the check."""
    warnings: list[str] = field(default_factory=list)
    _by_content: dict[bytes, Entry] = field(default_factory=dict)

    def run(self, original: Entry, points: list[Target], keep_prohibitions: bool) -> None:
        self._enter(original, _fingerprint(original.draft))
        self._try(points, are_named=True)
        explored = None
        # A measure that fails on every plan would fail on their variants too.
        # If the original is still the best, a change to the first plan may yet beat it.
        while self.champions and (best := self.champions[-1].target or points[0]) is not explored:
            explored = best
            self._try(single_changes(best, keep_prohibitions), are_named=False)

    def _try(self, targets: Iterable[Target], are_named: bool) -> None:
        """Single changes are tried up to the first that wins, as the rest are then stale."""
        for target in takewhile(lambda _: self.clock.has_time(), targets):
            self._say(f"planning {target.name}")
            result = self.plan(target)
            report, key = result.report, _fingerprint(result._draft)
            if twin := self._by_content.get(key) if report.changed else self.entries[0]:
                twin.same_file += [target.name] * are_named
                continue
            entry = Entry(target.name, target, result._draft, report.after.transposes, report)
            if self._enter(entry, key) and not are_named:
                break

    def _enter(self, entry: Entry, key: bytes) -> bool:
        """Returns whether the entry is the new champion."""
        entry.path = self.folder / str(len(self.entries)) / "model.onnx"
        entry.path.parent.mkdir()
        if entry.file:
            copyfile(entry.file, entry.path)
        else:
            save(entry.draft, entry.path)
        self.entries.append(entry)
        self._by_content[key] = entry
        try:
            self._measure_first(entry)
            wins = not self.champions or self._beats(entry, self.champions[-1])
            wins = wins and self._is_right(entry)
        except RunError:  # the entry's own failure, or one that leaves the duel undecided
            wins = False
        if wins:
            self.champions.append(entry)
        elif entry is not self.entries[0]:
            rmtree(entry.path.parent, ignore_errors=True)
        return wins

    def _measure_first(self, entry: Entry) -> None:
        """The original gets a second try, as the very first run may have met a cold cache."""
        try:
            self._measure(entry)
        except RunError:
            if entry is not self.entries[0] or not self.clock.has_time():
                raise
            self._excuse(entry)
            self._measure(entry)

    def _beats(self, entry: Entry, champion: Entry) -> bool:
        """Measures both anew, in turn. A duel that runs out of time is lost."""
        start, pair = len(champion.figures) - 1, [champion, entry]
        wins = None if entry.figures[0] < statistics.median(champion.figures[-5:]) else False
        while wins is None:
            try:
                for each in pair:
                    self._measure(each)
            finally:
                if champion.error:  # it has run before, so it stays the best so far
                    entry.error = f"its comparison with {champion.name} failed"
                    self._excuse(champion)
            pair.reverse()
            wins = challenger_wins(champion.figures[start:], entry.figures)
            if wins is None and not self.clock.has_time():
                return False
        return wins

    def _is_right(self, entry: Entry) -> bool:
        if entry is self.entries[0] or not self.check:
            return True
        self._say(f"checking {entry.name}")
        try:
            status: str = self.check(self.entries[0].path, entry.path).status
        except RunError as error:
            status = str(error)
        if status != "equal":
            entry.error = f"the check did not pass ({status})"
            advice = "" if status == "differs" else "; --inputs or --no-check may help"
            self.warnings.append(f"{entry.name} measured better, but {entry.error}{advice}")
        return status == "equal"

    def _excuse(self, entry: Entry) -> None:
        """Turns the failure of an entry that stays in the search into a warning."""
        self.warnings.append(f"a measurement of {entry.name} failed: {entry.error}")
        entry.error = None

    def _measure(self, entry: Entry) -> None:
        self._say(f"measuring {entry.name}")
        start = time.monotonic()
        try:
            figure = float(self.measure(entry.path))
            if not math.isfinite(figure):
                raise RunError(f"the figure is {figure}")
        except OptionError:
            raise
        except Exception as error:  # the measure is the user's code, and may fail in any way
            cause = str(error) if isinstance(error, RunError | OSError) else repr(error)
            entry.error = " ".join(cause.split())[:_LONGEST_ERROR]
            raise RunError(entry.error) from error
        self.clock.longest = max(self.clock.longest, time.monotonic() - start)
        entry.figures.append(figure)

    def _say(self, doing: str) -> None:
        best = f", best {self.champions[-1].candidate().figure:.6g}" if self.champions else ""
        self.clock.say(f"{len(self.entries)} tried{best}: {doing}")


def _fingerprint(draft: Loaded) -> bytes:
    """Equal files have equal ones. Large weights count by their shape, so that none is read."""
    model, detached = outline(draft)
    digest = hashlib.sha256(model.SerializeToString(deterministic=True))
    for _, payload in detached:
        for chunk in payload.chunks() if payload.size <= _LARGEST_HASHED else ():
            digest.update(chunk)
    return digest.digest()

"""`stats`: running statistics over a stream of batches."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from layoutopt.errors import LayoutoptError, OptionError
from layoutopt.files.load import ModelSource
from layoutopt.interface.inputs import InputShapes
from layoutopt.options import Names, listed
from layoutopt.tools.stats.accumulator import Accumulator, is_numeric
from layoutopt.tools.stats.batches import Batch, SourceError
from layoutopt.tools.stats.defaults import DEFAULT_COUNT, DEFAULT_TIMEOUT, DEFAULT_URL
from layoutopt.tools.stats.result import Stats
from layoutopt.tools.stats.sources import Source, is_stream, read_batches
from layoutopt.tools.stats.watching import Watcher
from layoutopt.util.selection import Selection

_MAX_ARRAYS = 10_000  # a sender that labels every array anew must not fill the memory


def stats(
    source: Source | None = None,
    *,
    model: ModelSource | Sequence[ModelSource] | None = None,
    count: int | None = None,
    unbatched: bool = False,
    raw: bool = False,
    off_value: float = 0.0,
    include: Names = (),
    exclude: Names = (),
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    every: int = 1,
    progress: Callable[[Stats], None] | None = None,
) -> Stats:
    """Gathers statistics of the arrays in some batches, or of the tensors inside `model`.

    `source` is a path or a tensorcom URL, a list of those, or any iterable of batches. Without
    one, a model gets random batches, and otherwise the default URL is listened to. `model` may be
    a pair, whose shared tensors are lined up. `progress` gets the figures so far after every
    `every` batches, and again if an error or Ctrl-C ends the run midway. Raises LayoutoptError for
    a source that is unreadable, malformed or silent for `timeout` seconds, and its subclass
    RunError if a model does not run.
    """
    given: Any = () if model is None else model
    models = given if isinstance(given, list | tuple) else [given]
    if len(models) > 2:
        raise OptionError(f"--model takes one model or two, not {len(models)}")
    if math.isnan(off_value):
        raise OptionError("--off-value must be a number")
    for flag, number in (("--count", count), ("--timeout", timeout), ("--every", every)):
        if number is not None and not number > 0:
            raise OptionError(f"{flag} must be above 0, not {number}")
    if seed < 0:
        raise OptionError(f"--seed must not be negative, but is {seed}")
    selection = Selection(listed(include), listed(exclude))
    watcher = Watcher(models, selection) if models else None
    if source is None and watcher:
        if unbatched:
            raise OptionError("--unbatched describes a source, but none was given")
        batches, endless = watcher.random_batches(input_shape, dim, seed), True
    elif input_shape or dim:
        flag = "--dim" if dim else "--input-shape"
        raise OptionError(f"{flag} needs --model and no source, since it sizes random batches")
    else:
        source = DEFAULT_URL if source is None else source
        batches, endless = read_batches(source, timeout), is_stream(source)
    limit = min(count or (DEFAULT_COUNT if endless else sys.maxsize), sys.maxsize)
    gatherer = _Gatherer(watcher, selection, unbatched, raw, Accumulator(float(off_value)))
    try:
        with closing(batches):
            for number, batch in enumerate(itertools.islice(batches, limit), 1):
                gatherer.add(batch, number)
                if progress and number % every == 0:
                    progress(gatherer.result())
    except (KeyboardInterrupt, LayoutoptError) as error:
        if progress and (gatherer.first.batches or isinstance(error, KeyboardInterrupt)):
            progress(gatherer.result())
        raise
    return gatherer.result()


@dataclass(frozen=True)
class _Volume:
    """The amount of data that had arrived by some moment."""

    time: float = 0.0
    batches: int = 0
    samples: int = 0
    bytes: int = 0


_NOTHING = _Volume()


@dataclass
class _Gatherer:
    """Takes in batches. `result` counts only whole ones, so it is valid after an error too."""

    watcher: Watcher | None
    selection: Selection
    unbatched: bool
    raw: bool
    empty: Accumulator
    names: set[str] = field(default_factory=set)
    not_numbers: dict[str, None] = field(default_factory=dict)
    first: _Volume = _NOTHING
    state: tuple[_Volume, Sequence[Mapping[str, Accumulator]]] = _NOTHING, ({}, {})

    def result(self) -> Stats:
        (last, (before, after)), first = self.state, self.first
        seconds = last.time - first.time if last.batches else 0.0

        def rate(total: int, at_first: int) -> float | None:
            return (total - at_first) / seconds if seconds > 0 else None

        return Stats(
            batches=last.batches,
            samples=last.samples,
            bytes=last.bytes,
            seconds=seconds,
            batches_per_second=rate(last.batches, first.batches),
            samples_per_second=rate(last.samples, first.samples),
            bytes_per_second=rate(last.bytes, first.bytes),
            tensors={name: running.result() for name, running in before.items()},
            after={name: running.result() for name, running in after.items()},
            renamed=dict(self.watcher.renamed) if self.watcher else {},
            warnings=tuple(self._warnings()),
        )

    def add(self, batch: Batch, number: int) -> None:
        if self.watcher:
            try:
                fed = self.watcher.feeds(batch, self.unbatched)
            except OptionError as error:
                raise OptionError(f"batch {number} does not fit the model: {error}") from None
            watched = self.watcher.tensors(fed)
        else:
            watched = [self._selected(batch)]
        volume, sides = self.state
        if not self.raw:
            sides = [*map(self._added, sides, watched), *sides[len(watched) :]]
        leading = next((array.shape[0] for array in batch.values() if array.ndim), 1)
        volume = _Volume(
            time.perf_counter(),
            number,
            volume.samples + (1 if self.unbatched else leading),
            volume.bytes + sum(array.nbytes for array in batch.values()),
        )
        if number == 1:
            self.first = volume
        self.state = volume, sides

    def _selected(self, batch: Batch) -> Batch:
        self.names.update(batch)
        if len(self.names) > _MAX_ARRAYS:
            raise SourceError(f"the batches name more than {_MAX_ARRAYS:,} different arrays")
        return {name: array for name, array in batch.items() if self.selection.selects(name)}

    def _added(self, running: Mapping[str, Accumulator], batch: Batch) -> dict[str, Accumulator]:
        updated = dict(running)
        for name, array in batch.items():
            if is_numeric(array):
                updated[name] = running.get(name, self.empty).added(array)
            else:
                self.not_numbers[name] = None
        return updated

    def _warnings(self) -> list[str]:
        skipped = [f"left out {name!r}: it holds no real numbers" for name in self.not_numbers]
        if self.watcher:
            return self.watcher.warnings + skipped
        unmatched = self.selection.unmatched(self.names)
        return [f"the pattern {pattern!r} matches no array" for pattern in unmatched] + skipped

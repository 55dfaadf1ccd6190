"""`stats`: running statistics over a stream of batches."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from layoutopt.errors import OptionError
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
    `every` batches. Raises LayoutoptError for a source that is unreadable, malformed or silent
    for `timeout` seconds, and its subclass RunError if a model does not run.
    """
    gatherer = Gatherer(model, include, exclude, unbatched=unbatched, raw=raw, off_value=off_value)
    for _ in gatherer.gather(source, count, input_shape, dim, seed, timeout, every):
        if progress:
            progress(gatherer.result())
    return gatherer.result()


@dataclass(frozen=True)
class _Volume:
    """The amount of data that had arrived by some moment."""

    time: float = 0.0
    batches: int = 0
    samples: int = 0
    bytes: int = 0


class Gatherer:
    """Takes in batches. `result` counts only whole ones, so it is valid after an error too."""

    def __init__(
        self,
        model: ModelSource | Sequence[ModelSource] | None,
        include: Names,
        exclude: Names,
        *,
        unbatched: bool,
        raw: bool,
        off_value: float,
    ) -> None:
        given: Any = () if model is None else model
        models = given if isinstance(given, list | tuple) else [given]
        if len(models) > 2:
            raise OptionError(f"--model takes one model or two, not {len(models)}")
        if math.isnan(off_value):
            raise OptionError("--off-value must be a number")
        self._selection = Selection(listed(include), listed(exclude))
        self._unbatched, self._raw, self._empty = unbatched, raw, Accumulator(float(off_value))
        self._watcher = Watcher(models, self._selection) if models else None
        self._names: dict[str, None] = {}
        self._not_numbers: dict[str, None] = {}
        self._first = _Volume()
        self._state: tuple[_Volume, list[dict[str, Accumulator]]] = _Volume(), [{}, {}]

    def gather(
        self,
        source: Source | None,
        count: int | None,
        input_shape: InputShapes | None,
        dim: Mapping[str, int] | None,
        seed: int,
        timeout: float,
        every: int,
    ) -> Iterator[None]:
        """Takes in the batches, pausing after every `every` of them."""
        for flag, number in (("--count", count), ("--timeout", timeout), ("--every", every)):
            if number is not None and not number > 0:
                raise OptionError(f"{flag} must be above 0, not {number}")
        if seed < 0:
            raise OptionError(f"--seed must not be negative, but is {seed}")
        if source is None and self._watcher:
            if self._unbatched:
                raise OptionError("--unbatched describes a source, but none was given")
            batches, endless = self._watcher.random_batches(input_shape, dim, seed), True
        elif input_shape or dim:
            flag = "--dim" if dim else "--input-shape"
            raise OptionError(f"{flag} needs --model and no source, since it sizes random batches")
        else:
            source = DEFAULT_URL if source is None else source
            batches, endless = read_batches(source, timeout), is_stream(source)
        limit = count or (DEFAULT_COUNT if endless else sys.maxsize)
        with closing(batches):
            for number, batch in enumerate(itertools.islice(batches, min(limit, sys.maxsize)), 1):
                self._add(batch, number)
                if number % every == 0:
                    yield

    def result(self) -> Stats:
        (last, (before, after)), first = self._state, self._first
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
            renamed=dict(self._watcher.renamed) if self._watcher else {},
            warnings=tuple(self._warnings()),
        )

    def _add(self, batch: Batch, number: int) -> None:
        if self._watcher:
            try:
                fed = self._watcher.feeds(batch, self._unbatched)
            except OptionError as error:
                raise OptionError(f"batch {number} does not fit the model: {error}") from None
            watched = self._watcher.tensors(fed)
        else:
            watched = [self._selected(batch)]
        volume, sides = self._state
        if not self._raw:
            sides = [*map(self._added, sides, watched), *sides[len(watched) :]]
        leading = next((array.shape[0] for array in batch.values() if array.ndim), 1)
        volume = _Volume(
            time.perf_counter(),
            number,
            volume.samples + (1 if self._unbatched else leading),
            volume.bytes + sum(array.nbytes for array in batch.values()),
        )
        if number == 1:
            self._first = volume
        self._state = volume, sides

    def _selected(self, batch: Batch) -> Batch:
        self._names.update(dict.fromkeys(batch))
        if len(self._names) > _MAX_ARRAYS:
            raise SourceError(f"the batches name more than {_MAX_ARRAYS:,} different arrays")
        return {name: array for name, array in batch.items() if self._selection.selects(name)}

    def _added(self, running: dict[str, Accumulator], batch: Batch) -> dict[str, Accumulator]:
        updated = dict(running)
        for name, array in batch.items():
            if is_numeric(array):
                updated[name] = running.get(name, self._empty).added(array)
            else:
                self._not_numbers[name] = None
        return updated

    def _warnings(self) -> list[str]:
        skipped = [f"left out {name!r}: it holds no real numbers" for name in self._not_numbers]
        if self._watcher:
            return self._watcher.warnings + skipped
        unmatched = self._selection.unmatched(self._names)
        return [f"the pattern {pattern!r} matches no array" for pattern in unmatched] + skipped

"""Running statistics of one tensor, in constant memory.

Blocks of values are reduced to a count, a mean and a sum of squared deviations, and merged by
the pairwise formula of Chan, Golub and LeVeque. All of it is relative to an origin near the data,
so a mean that dwarfs the spread costs no digits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from layoutopt.files.weights import Array

MAX_SHAPES = 1000
"""How many different shapes are remembered for one tensor."""

_BLOCK = 1 << 16  # elements that are widened to float64 at a time


@dataclass(frozen=True)
class TensorStats:
    """What one tensor held. The four moments cover its finite values, and are None without any."""

    batches: int
    elements: int
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    """The standard deviation of the population, as ``numpy.std`` gives it."""
    nans: int
    infs: int
    active: float | None
    """The share of all elements that are above the off value."""
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    more_shapes: bool
    """More different shapes were seen than `shapes` lists."""


@dataclass(frozen=True)
class _Moments:
    """The moments of some finite values. `offset` is their mean minus `origin`."""

    origin: float
    count: int
    low: float
    high: float
    offset: float
    squares: float

    @classmethod
    def of(cls, block: Array, origin: float) -> _Moments:
        shifted = _shifted(block, origin)
        offset = float(shifted.mean())
        shifted -= offset
        squares = float(np.square(shifted, out=shifted).sum())
        return cls(origin, block.size, block.min().item(), block.max().item(), offset, squares)

    def merged(self, other: _Moments) -> _Moments:
        count, gap = self.count + other.count, other.offset - self.offset
        return _Moments(
            self.origin,
            count,
            min(self.low, other.low),
            max(self.high, other.high),
            self.offset + gap * other.count / count,
            self.squares + other.squares + gap * gap * self.count * other.count / count,
        )


@dataclass(frozen=True)
class Accumulator:
    """The running figures. They are immutable, so an interrupt never leaves a batch half counted.

    >>> Accumulator().added(np.array([1.0, np.nan])).added(np.array([3.0])).result().mean
    2.0
    """

    off_value: float = 0.0
    batches: int = 0
    elements: int = 0
    nans: int = 0
    active: int = 0
    moments: _Moments | None = None
    dtypes: frozenset[str] = frozenset()
    shapes: frozenset[tuple[int, ...]] = frozenset()
    more_shapes: bool = False

    def added(self, array: Array) -> Accumulator:
        """Returns the figures with one more batch, for which `is_numeric` must hold."""
        moments, nans, active = self.moments, self.nans, self.active
        flat = array.ravel(order="K")
        with np.errstate(all="ignore"):
            for start in range(0, flat.size, _BLOCK):
                block = _plain(flat[start : start + _BLOCK])
                active += int(np.count_nonzero(block > self.off_value))
                if not (finite := np.isfinite(block)).all():
                    nans += int(np.count_nonzero(np.isnan(block)))
                    block = block[finite]
                if block.size and moments:
                    moments = moments.merged(_Moments.of(block, moments.origin))
                elif block.size:
                    moments = _Moments.of(block, _origin(block))
        fits = array.shape in self.shapes or len(self.shapes) < MAX_SHAPES
        return replace(
            self,
            batches=self.batches + 1,
            elements=self.elements + array.size,
            nans=nans,
            active=active,
            moments=moments,
            dtypes=self.dtypes | {array.dtype.name},
            shapes=self.shapes | {array.shape} if fits else self.shapes,
            more_shapes=self.more_shapes or not fits,
        )

    def result(self) -> TensorStats:
        moments = self.moments
        return TensorStats(
            batches=self.batches,
            elements=self.elements,
            min=moments.low if moments else None,
            max=moments.high if moments else None,
            mean=moments.origin + moments.offset if moments else None,
            std=math.sqrt(moments.squares / moments.count) if moments else None,
            nans=self.nans,
            infs=self.elements - self.nans - (moments.count if moments else 0),
            active=self.active / self.elements if self.elements else None,
            dtypes=tuple(sorted(self.dtypes)),
            shapes=tuple(sorted(self.shapes)),
            more_shapes=self.more_shapes,
        )


def is_numeric(array: Array) -> bool:
    """Tells whether `array` holds real numbers or booleans, as bfloat16, float8 and int4 do."""
    return array.dtype.kind in "biuf" or np.can_cast(array.dtype, np.float64)


def _plain(block: Array) -> Array:
    """Converts `block` to one of numpy's own types, whose elements convert to Python numbers."""
    if block.dtype.kind == "b":
        return block.astype(np.uint8)
    if block.dtype.kind in "iu" or block.dtype.type in (np.float16, np.float32):
        return block
    return block.astype(np.float64, copy=False)


def _origin(block: Array) -> float:
    """Picks a number near the values. For integers it is whole, so that they shift exactly."""
    mean = float(block.mean(dtype=np.float64))
    if not math.isfinite(mean):
        return float(block[0])
    return round(mean) if block.dtype.kind in "iu" else mean


def _shifted(block: Array, origin: float) -> Array:
    """``block - origin`` as a new float64 array."""
    if block.dtype.kind in "iu" and block.itemsize == 8:
        # float64 has too few digits for these, so each half of the bits is shifted by itself.
        high, low = divmod(origin, 1 << 32)
        upper = (block >> 32).astype(np.float64) - float(high)
        return upper * 2.0**32 + ((block & 0xFFFFFFFF).astype(np.float64) - float(low))
    return block.astype(np.float64) - float(origin)

"""How far two tensors may lie apart: ``|actual - expected| <= atol + rtol * |expected|``.

The least tolerance follows from a tensor's type. It is widened only by measured deviations, which
are the errors of runs of the first model that differ in nothing but their rounding.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from layoutopt.errors import OptionError
from layoutopt.files.weights import Array

_MARGIN = 2


@dataclass(frozen=True)
class Tolerance:
    """The caller's bounds. A bound that is None is derived from the tensor."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, bound in (("rtol", self.rtol), ("atol", self.atol)):
            if bound is not None and not (isinstance(bound, Real) and 0 <= bound < math.inf):
                raise OptionError(f"{name} must be a finite number that is not negative: {bound!r}")

    def least(self, dtype: np.dtype[Any], sizes: Array, change: Array) -> tuple[Any, float]:
        """Returns the atol, perhaps one for each element, and the rtol before any measuring.

        `sizes` holds the magnitude of each element, and `change` how far it moves with the inputs.
        """
        atol, rtol = 0.0, 0.0
        if dtype.kind not in "biuOSU":
            rtol = 1e-4 if dtype.itemsize > 2 else 5e-3
            # An element near zero carries the rounding errors of its neighbours. The slice with the
            # smallest values counts, so that masked logits or boxes do not loosen it for scores.
            moving = sizes[(sizes > 0) & (change > 0)]
            usual = np.quantile(moving, 0.25) if moving.size else 0.0
            for axes in _slices(sizes.ndim):
                usual = np.minimum(usual, np.mean(sizes + change, axes, keepdims=True))
            atol = np.maximum(rtol * usual, 1e-7)
        rtol = rtol if self.rtol is None else float(self.rtol)
        return (atol if self.atol is None else self.atol), rtol


def allowance(deviations: Iterable[Array], least: Array) -> Array:
    """Returns what to add to `least`: for each element, twice its largest deviation.

    A jump that only one run shows, such as a rare rounding step, could have struck anywhere, so
    every element is allowed twice that.
    """
    largest = second = np.zeros_like(least)
    for size in map(np.abs, deviations):
        second = np.maximum(second, np.minimum(largest, size))
        largest = np.maximum(largest, size)
    rare = np.max(largest, where=largest > least + _MARGIN * second, initial=0)
    return np.asarray(_MARGIN * np.maximum(largest, rare))


def drifts(errors: Array, deviations: Sequence[Array], least: Array) -> bool:
    """Whether the mean error of a slice, such as a channel, or of the whole exceeds its allowance.

    A mean reveals a steady error that is smaller than the jumps of single elements. In the mean of
    signed errors, noise cancels out but a wrong gain does not.
    """
    for axes, measure in product(_slices(errors.ndim), (np.abs, np.positive)):
        found, *usual = (measure(each).mean(axes) for each in (errors, *deviations))
        floor = least.mean(axes)
        if np.any(np.abs(found) > floor + allowance(usual, floor)):
            return True
    return False


def _slices(rank: int) -> list[tuple[int, ...]]:
    """The axes to average over for the slices along each axis, and for the whole tensor."""
    whole = tuple(range(rank))
    return [*(whole[:axis] + whole[axis + 1 :] for axis in whole), whole]

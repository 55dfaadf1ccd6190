"""Compares two tensors, and tells whether the comparison could have failed."""

import zlib
from collections.abc import Iterable

import numpy as np

from layoutopt.files.weights import Array
from layoutopt.tools.check.result import Comparison, Status
from layoutopt.tools.check.tolerance import Tolerance
from layoutopt.tools.runtime.subject import type_text

_MARGIN = 4
"""A tensor must change by this many tolerances with its inputs, or a fault could hide in it."""

_GRAVITY: dict[Status, int] = {"inconclusive": 0, "equal": 1, "differs": 2}


@np.errstate(all="ignore")  # the gap between two float64 can overflow
def compare(
    name: str, expected: Array, actual: Array, contrast: Array | None, tolerance: Tolerance
) -> Comparison:
    """`contrast` is what `expected` was for other inputs, if that is known."""
    if (wanted := type_text(expected)) != (found := type_text(actual)):
        return Comparison(name, "differs", reason=f"it is {found:.200}, not {wanted:.200}")
    expected, actual = np.asarray(expected), np.asarray(actual)
    want, got = _numbers(expected), _numbers(actual)
    finite = np.isfinite(want) & np.isfinite(got)
    change = _change(want, None if contrast is None else _numbers(contrast))
    sizes = np.where(finite, np.abs(want), 0)
    atol, rtol = tolerance.bounds(name, expected, sizes, change)
    allowed = atol + rtol * sizes
    errors = np.abs(np.subtract(got, want, out=np.zeros_like(want), where=finite))
    if expected.dtype.kind in "iu":  # a float64 cannot tell large integers apart
        errors = np.maximum(errors, (expected != actual).ravel())
    relative = np.divide(errors, np.maximum(sizes, atol), out=errors.copy(), where=sizes + atol > 0)

    status: Status = "differs"
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        reason: str | None = "its NaNs or infinities are in other places"
    elif wrong := np.count_nonzero(errors > allowed):
        reason = f"{wrong:,} of {want.size:,} values are off, by up to {errors.max():.3g}"
    else:
        reason = _why_blind(want[finite], change[finite], allowed[finite], want.size)
        status = "inconclusive" if reason else "equal"
    worst_errors = float(errors.max(initial=0)), float(relative.max(initial=0))
    return Comparison(name, status, *worst_errors, float(np.max(atol, initial=0)), rtol, reason)


def worst(comparisons: Iterable[Comparison]) -> Comparison:
    """Of the comparisons of one tensor, the one to report. One conclusive run is enough."""
    return max(comparisons, key=lambda one: (_GRAVITY[one.status], one.max_abs_error or 0))


def overall(comparisons: Iterable[Comparison]) -> Status:
    """Any tensor that differs decides; failing that, any that could have."""
    statuses: list[Status] = ["inconclusive", *(one.status for one in comparisons)]
    return max(statuses, key=_GRAVITY.__getitem__)


def _numbers(array: Array) -> Array:
    """The elements as flat float64. A string counts as its checksum."""
    if array.dtype.kind in "OSU":
        return np.array([zlib.crc32(ascii(text).encode()) for text in array.flat], np.float64)
    return np.asarray(array, np.float64).ravel()


def _change(values: Array, contrast: Array | None) -> Array:
    """How far each element moves with the inputs. Failing a contrast, how far from the median."""
    finite = np.isfinite(values)
    if contrast is None or contrast.size != values.size:
        # A lone value that changes its shape, or has no contrast, can only be held against zero.
        centre = np.median(values[finite]) if np.count_nonzero(finite) > 1 else 0.0
        contrast = np.full_like(values, centre)
    both = finite & np.isfinite(contrast)
    change = np.abs(np.subtract(values, contrast, out=np.zeros_like(values), where=both))
    return np.asarray(np.minimum(change, np.finfo(np.float64).max))


def _why_blind(values: Array, change: Array, allowed: Array, size: int) -> str | None:
    """Why a wrong model might have passed too. The arrays hold the finite elements only."""
    if not values.size:
        return "it is all NaN or infinite" if size else "it is empty"
    if np.any(change > _MARGIN * allowed):
        return None
    if not change.any():
        return "it is constant"
    return (
        f"it changes by at most {change.max():.2g} with the inputs, "
        "which is too small for the tolerance"
    )

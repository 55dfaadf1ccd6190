"""Compares two tensors, and tells whether the comparison could have failed."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from layoutopt.files.weights import Array
from layoutopt.tools.check.result import Comparison, Status
from layoutopt.tools.check.tolerance import Tolerance, allowance, drifts
from layoutopt.tools.runtime.subject import type_text

_MARGIN = 4
"""A tensor must change with its inputs by this many tolerances, or an error could hide in it."""

_CHAOS = 8
"""On average, the inputs must move a tensor this many times as far as rounding does."""

_PRECEDENCE: dict[Status, int] = {"inconclusive": 0, "equal": 1, "differs": 2}

CHAOTIC = "it is off, but rounding alone or the first model's error may explain that"


@np.errstate(all="ignore")  # the gap between two float64 can overflow
def compare(
    name: str,
    expected: Array,
    actual: Array,
    contrast: Array | None,
    tolerance: Tolerance,
    samples: Sequence[Array] = (),
) -> Comparison:
    """Compares `actual` with `expected`, which is the first model's result.

    `contrast` is the first model's result for other inputs, if that is known. `samples` are its
    results for the same inputs, from runs that rounded differently.
    """
    alike = [sample for sample in samples if not _mismatch(expected, sample)]
    if mismatch := _mismatch(expected, actual):
        if len(alike) < len(samples):
            return Comparison(name, "inconclusive", reason=CHAOTIC)
        return Comparison(name, "differs", reason=mismatch)
    want = _numbers(expected)
    if not (finite := np.isfinite(want)).any():
        void = "it is all NaN or infinite" if want.size else "it is empty"
        return Comparison(name, "inconclusive", reason=void)
    sizes, change = np.where(finite, np.abs(want), 0), _change(want, contrast)
    atol, rtol = tolerance.least(expected.dtype, sizes, change)
    least, signed = atol + rtol * sizes, _errors(expected, actual)
    deviations = [_errors(expected, each) for each in alike if each.dtype.kind not in "OSU"]
    errors, noise = np.abs(signed), allowance(deviations, least)

    status: Status = "differs"
    reason: str | None
    if wrong := np.count_nonzero(errors > least + noise):
        reason = f"{wrong:,} of {want.size:,} values are off, by up to {errors.max():.3g}"
    elif deviations and drifts(signed, deviations, least):
        reason = f"its values are off too steadily for rounding, by up to {errors.max():.3g}"
    else:
        reason = _why_inconclusive(change, least, deviations)
        status = "inconclusive" if reason else "equal"
    scale = np.maximum(sizes, atol)
    relative = np.divide(errors, scale, out=errors.copy(), where=scale > 0)
    worst_errors = float(errors.max()), float(relative.max())
    return Comparison(name, status, *worst_errors, float(np.max(atol + noise)), rtol, reason)


def worst(comparisons: Iterable[Comparison]) -> Comparison:
    """Picks which of a tensor's comparisons to report. One conclusive run is enough."""
    return max(comparisons, key=lambda one: (_PRECEDENCE[one.status], one.max_abs_error or 0))


def overall(comparisons: Sequence[Comparison]) -> Status:
    """Gives the status of a whole run from the comparisons of its outputs.

    The run differs if any output does. Otherwise it is equal if some output is, unless another is
    too sensitive to rounding to be judged.
    """
    statuses: list[Status] = ["inconclusive", *(one.status for one in comparisons)]
    if "differs" not in statuses and any(CHAOTIC in str(one.reason) for one in comparisons):
        return "inconclusive"
    return max(statuses, key=_PRECEDENCE.__getitem__)


def _mismatch(expected: Array, actual: Array) -> str | None:
    """Says why the two cannot be compared element by element, or returns None if they can."""
    if (wanted := type_text(expected)) != (found := type_text(actual)):
        return f"it is {found:.200}, not {wanted:.200}"
    want, got = _numbers(expected), _numbers(actual)
    odd = ~(np.isfinite(want) & np.isfinite(got))
    if not np.array_equal(want[odd], got[odd], equal_nan=True):
        return "its NaNs or infinities are in other places"
    return None


def _numbers(array: Array) -> Array:
    """The elements as float64, with at least one axis. A string counts as its checksum."""
    if array.dtype.kind in "OSU":
        array = np.array([zlib.crc32(ascii(text).encode()) for text in array.flat])
    return np.atleast_1d(np.asarray(array, np.float64))


def _errors(expected: Array, actual: Array) -> Array:
    """Returns signed errors, which are positive where `actual` lies further from zero."""
    want = _numbers(expected)
    errors = np.nan_to_num((_numbers(actual) - want) * np.copysign(1, want))
    if expected.dtype.kind in "iu":  # a float64 cannot tell large integers apart
        errors = np.where(errors == 0, expected != actual, errors)
    return np.asarray(errors)


def _change(values: Array, contrast: Array | None) -> Array:
    """Measures each element's distance from `contrast`, or without one from the median."""
    finite = np.isfinite(values)
    if contrast is not None and contrast.size == values.size:
        other = _numbers(contrast).reshape(values.shape)
    else:  # a single value has no useful median, so it is measured from zero
        other = np.median(values[finite]) if np.count_nonzero(finite) > 1 else np.zeros(())
    return np.nan_to_num(np.where(finite & np.isfinite(other), np.abs(values - other), 0))


def _why_inconclusive(change: Array, least: Array, deviations: list[Array]) -> str | None:
    """Says why a wrong model might have passed too, or returns None if it would have failed."""
    if any(_CHAOS * np.abs(each).mean() > change.mean() for each in deviations):
        return CHAOTIC
    if np.any(change > _MARGIN * least):
        return None
    if not change.any():
        return "it is constant"
    return (
        f"it changes by at most {change.max():.2g} with the inputs, "
        "which is too small for the tolerance"
    )

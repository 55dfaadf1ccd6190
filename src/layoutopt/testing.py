"""Assertions for the tests of a model or a converter. They work under any test runner."""

from collections.abc import Mapping, Sequence

import layoutopt
from layoutopt.files.load import ModelSource
from layoutopt.tools.check.checker import check
from layoutopt.tools.count import count_transposes
from layoutopt.tools.runtime.given import Inputs

__all__ = [
    "assert_max_transposes",
    "assert_no_transposes",
    "assert_outputs_equal",
    "assert_transpose_count",
]

__tracebackhide__ = True  # pytest then points at the caller's line


def assert_max_transposes(model: ModelSource, limit: int) -> None:
    """Raises AssertionError, explaining each Transpose, if the model has more than `limit`."""
    if (count := count_transposes(model)) > limit:
        raise _miscount(model, count, f"at most {limit}")


def assert_no_transposes(model: ModelSource) -> None:
    """Raises AssertionError, explaining each Transpose, if the model has any."""
    if count := count_transposes(model):
        raise _miscount(model, count, "none")


def assert_transpose_count(model: ModelSource, expected: int) -> None:
    """Raises AssertionError, explaining each Transpose, unless there are exactly `expected`."""
    if (count := count_transposes(model)) != expected:
        raise _miscount(model, count, str(expected))


def assert_outputs_equal(
    a: ModelSource,
    b: ModelSource,
    *,
    input_shape: Mapping[str, Sequence[int]] | None = None,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> None:
    """Raises AssertionError if `layoutopt.check` finds a difference, or could not have found one.

    The message has each output's errors and the first tensor that differs. Raises RunError if
    a model cannot be run.
    """
    result = check(a, b, input_shape=input_shape, inputs=inputs, rtol=rtol, atol=atol, seed=seed)
    if not result:
        raise AssertionError(str(result))


def _miscount(model: ModelSource, count: int, expected: str) -> AssertionError:
    found = f"{count} Transpose{'s' * (count != 1)}"
    return AssertionError(f"the model has {found}, expected {expected}\n{layoutopt.explain(model)}")

"""Assertions for the tests of a model or a converter. They work under any test runner."""

import os
from collections.abc import Mapping
from typing import Any

import layoutopt
from layoutopt.files.load import ModelSource, load
from layoutopt.interface.inputs import InputShapes
from layoutopt.report_builder import off_accelerator
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.model import Target
from layoutopt.tools.check.checker import check
from layoutopt.tools.count import count_transposes
from layoutopt.tools.runtime.given import Inputs

__all__ = [
    "assert_max_rank",
    "assert_max_transposes",
    "assert_no_transposes",
    "assert_outputs_equal",
    "assert_transpose_count",
]

__tracebackhide__ = True  # pytest then points at the caller's line

_Target = str | os.PathLike[str] | None
"""With a target, only the Transposes that it is expected to execute count."""


def assert_max_rank(model: ModelSource, limit: int) -> None:
    """Raises AssertionError, naming the nodes, if one works on a tensor of a higher rank."""
    imported = import_model(load(model, lazy=True))
    infer_shapes(imported)
    if found := list(off_accelerator(imported, Target(max_rank=limit))):
        raise AssertionError("\n".join(f"{each.op} {each.node!r}: {each.reason}" for each in found))


def assert_max_transposes(model: ModelSource, limit: int, *, target: _Target = None) -> None:
    """Raises AssertionError, with what `explain` says, if the model has more than `limit`."""
    if (count := count_transposes(model, target)) > limit:
        raise _miscount(model, target, count, f"at most {limit}")


def assert_no_transposes(model: ModelSource, *, target: _Target = None) -> None:
    """Raises AssertionError, with what `explain` says, if the model has any."""
    if count := count_transposes(model, target):
        raise _miscount(model, target, count, "none")


def assert_transpose_count(model: ModelSource, expected: int, *, target: _Target = None) -> None:
    """Raises AssertionError, with what `explain` says, unless there are exactly `expected`."""
    if (count := count_transposes(model, target)) != expected:
        raise _miscount(model, target, count, str(expected))


def assert_outputs_equal(
    a: ModelSource,
    b: ModelSource,
    *,
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    distinct_dims: bool = True,
) -> None:
    """Raises AssertionError if `layoutopt.check` finds a difference, or could not have found one.

    The message has each output's errors and the first tensor that differs. Raises RunError if
    a model cannot be run.
    """
    feeding: dict[str, Any] = {"input_shape": input_shape, "dim": dim, "inputs": inputs}
    result = check(a, b, **feeding, rtol=rtol, atol=atol, seed=seed, distinct_dims=distinct_dims)
    if not result:
        raise AssertionError(str(result))


def _miscount(model: ModelSource, target: _Target, count: int, expected: str) -> AssertionError:
    found = "1 Transpose" if count == 1 else f"{count} Transposes"
    subject = "the model has" if target is None else f"{target} executes"
    return AssertionError(
        f"{subject} {found}, expected {expected}\n{layoutopt.explain(model, target=target)}"
    )

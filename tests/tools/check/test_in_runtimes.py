"""A check in the user's own runtime, and a check that has to end in time."""

from importlib.util import find_spec

import numpy as np
import pytest

import layoutopt
from layoutopt import RunError
from layoutopt.runtimes.catalog import RUNTIMES
from models import parse

pytestmark = pytest.mark.usefixtures("fake_runtime")


def model(fault="none", op="Tanh"):
    made = parse(
        f"(float[2,3,5] x) => (float[2,5,3] y) {{ t = {op}(x) y = Transpose<perm=[0,2,1]>(t) }}"
    )
    made.graph.node[0].name = fault
    return made


@pytest.mark.parametrize(
    ("first", "second", "status", "words"),
    [
        ("none", "none", "equal", "ran in fake"),
        ("none", "wrong", "differs", "in fake, "),
        ("none", "crash", "differs", "second model: fake crashed"),
        ("none", "half", "differs", "in fake, "),
        ("half", "half", "equal", "ran in fake"),
        ("wrong", "none", "equal", "ran in fake"),
        ("wrong", "wrong", "inconclusive", "the first model's error"),
        ("refuse", "none", "equal", "first model: fake failed"),
    ],
)
def test_the_second_model_may_be_as_far_off_as_the_first(first, second, status, words):
    result = layoutopt.check(model(first), model(second), runtime="fake")
    assert result.status == status
    assert words in str(result)


def test_a_runtime_that_computes_in_float16_is_allowed_its_rounding(monkeypatch):
    monkeypatch.setitem(RUNTIMES, "fake", RUNTIMES["fake"]._replace(rounding=2**-9))
    assert layoutopt.check(model(), model("half"), runtime="fake")


def test_a_runtime_that_takes_neither_model_names_the_first():
    with pytest.raises(RunError, match="first model: fake failed"):
        layoutopt.check(model("refuse"), model("refuse"), runtime="fake")


@pytest.mark.skipif(not find_spec("openvino"), reason="needs openvino")
def test_openvino_follows_a_changed_interface():
    result = layoutopt.optimize(model(), permute={"y": (2, 0, 1)}).model
    assert layoutopt.check(model(), result, runtime="openvino").status == "equal"


def slow_on_other_inputs():
    """It loops for as long as its input says, as a text-to-speech model does."""
    text = """(float[n] x) => (float[n] y) {
        wrong = Sub(x, known)  far = ReduceL1 <keepdims = 0> (wrong)  many = Mul(far, huge)
        turns = Cast <to = 7> (many)
        y = Loop(turns, "", x) <body = b (int64 i, bool go, float[n] a) => (bool on, float[n] c)
            { on = Identity(go) c = Neg(a) }> }"""
    return parse(text, known=np.float32([1, 2, 4]), huge=np.float32(1e12))


def test_given_inputs_are_the_only_ones_that_run():
    slow, lines = slow_on_other_inputs(), []
    result = layoutopt.check(slow, slow, inputs={"x": [1, 2, 4]}, budget=60, progress=lines.append)
    assert (result.status, result.runs, result.warnings) == ("equal", 1, ())
    assert "x [3] (the inputs given)" in str(result)
    assert lines[0] == "running the first model on the inputs given"


def test_a_model_that_never_ends_is_stopped():
    slow = slow_on_other_inputs()
    with pytest.raises(RunError, match="first model: onnxruntime timed out"):
        layoutopt.check(slow, slow, dim={"n": 3}, budget=1)


def test_a_spent_budget_leaves_one_run_and_says_so(monkeypatch):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr("layoutopt.tools.runtime.clock.monotonic", lambda: next(clock))
    result = layoutopt.check(model(), model(), budget=60)
    assert (result.status, result.runs) == ("equal", 1)
    assert "ran out" in result.warnings[0]


def test_a_difference_whose_rounding_there_was_no_time_to_measure_proves_nothing(monkeypatch):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr("layoutopt.tools.runtime.clock.monotonic", lambda: next(clock))
    assert layoutopt.check(model(), model(op="Erf"), budget=60).status == "inconclusive"

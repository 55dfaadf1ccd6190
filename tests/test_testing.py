import pytest

import layoutopt
from interface.networks import keras_style, parse
from layoutopt import testing


def test_counts_that_hold():
    testing.assert_max_transposes(keras_style(), 4)
    testing.assert_transpose_count(keras_style(), 4)
    testing.assert_no_transposes(layoutopt.optimize(keras_style(), channels_first=True).model)


@pytest.mark.parametrize(
    ("assertion", "arguments", "expected"),
    [
        (testing.assert_max_transposes, [3], "at most 3"),
        (testing.assert_transpose_count, [5], "5"),
        (testing.assert_no_transposes, [], "none"),
    ],
)
def test_a_wrong_count_is_explained(assertion, arguments, expected):
    with pytest.raises(AssertionError, match=f"has 4 Transposes, expected {expected}\n") as caught:
        assertion(keras_style(), *arguments)
    assert str(layoutopt.explain(keras_style())) in str(caught.value)


def test_equal_outputs():
    testing.assert_outputs_equal(keras_style(), layoutopt.optimize(keras_style()).model)
    wrong = keras_style()
    wrong.graph.node[4].attribute[0].i = 1
    with pytest.raises(AssertionError, match="first tensor that differs: 'd'"):
        testing.assert_outputs_equal(keras_style(), wrong)


def test_outputs_that_prove_nothing_are_not_equal():
    model = parse("(float[2,3] x) => (float[2,3] y) { y = Sub(x, x) }")
    with pytest.raises(AssertionError, match="inconclusive"):
        testing.assert_outputs_equal(model, model)

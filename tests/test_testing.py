import pytest

import layoutopt
from interface.networks import keras_style, parse
from layoutopt import testing
from target.npu import grouped_block, npu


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


def test_with_a_target_only_the_executed_transposes_count(tmp_path):
    target = npu(tmp_path)
    after = layoutopt.optimize(grouped_block(), target=target).model
    testing.assert_no_transposes(grouped_block())
    testing.assert_transpose_count(grouped_block(), 4, target=target)
    testing.assert_max_transposes(after, 2, target=target)
    with pytest.raises(AssertionError, match=r"npu\.toml executes 2 Transposes, expected none"):
        testing.assert_no_transposes(after, target=target)


def test_a_rank_that_is_too_high_names_its_nodes():
    model = parse(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y) { axes = Constant <value_ints = [1]> ()
        ["up"] a = Unsqueeze(x, axes) ["down"] b = Squeeze(a, axes) ["low"] y = Relu(b) }"""
    )
    testing.assert_max_rank(model, 5)
    with pytest.raises(
        AssertionError, match=r"^Unsqueeze 'up': its rank is above.*\nSqueeze 'down'.*$"
    ):
        testing.assert_max_rank(model, 4)

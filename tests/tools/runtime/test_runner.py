"""Random inputs must be ones that real models take, wherever their weights lie."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from interface.networks import keras_style, noise, parse, run
from layoutopt import RunError, check, optimize
from layoutopt.files.load import load
from layoutopt.serde.importer import import_model
from layoutopt.tools.runtime.feeds import random_feeds
from layoutopt.tools.runtime.subject import Subject

EXPORTS = sorted(Path(__file__).parents[3].glob("fixtures/exports/*.onnx"))


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
@pytest.mark.parametrize("keywords", [{}, {"channels_first": True}], ids=["default", "first"])
def test_real_exports_pass(path, keywords):
    assert check(path, optimize(path, **keywords).model)


def test_token_ids_masks_and_lengths():
    model = parse(
        """(int64[n,t] ids, int64[n,t] attention_mask, int64[n] input_lengths) => (float[n,t,4] y) {
            narrow = Cast<to=6>(ids)
            y = Gather(table, narrow)
        }""",
        table=(50, 4),
    )
    shapes = {"ids": (2, 300), "attention_mask": (2, 300), "input_lengths": (2,)}
    feeds = random_feeds(import_model(load(model)).graph, shapes)
    assert set(feeds["ids"].flat) == set(range(50))
    assert feeds["attention_mask"].tolist() == [[1] * 250 + [0] * 50] * 2
    assert feeds["input_lengths"].tolist() == [300, 300]


def test_sizes_are_tried_until_the_model_takes_them():
    model = parse("(float[n,c,h,w] x) => (float[n,4,?,?] y) { y = Conv(x, k) }", k=(4, 3, 1, 1))
    assert [shapes["x"][1] for shapes in check(model, model).input_shapes] == [3, 3]


def test_a_model_that_takes_one_size_only_passes_with_a_warning():
    model = parse(
        "(float[n,5] x) => (float[5] y) { s = Constant<value_ints=[5]>() y = Reshape(x, s) }"
    )
    result = check(model, model)
    assert result
    assert "only one of the sizes" in result.warnings[0]


def test_indices_are_narrowed_until_they_are_in_range():
    model = parse("(float[2,9] x, int64[2,9] i) => (float[2,9] y) { y = GatherElements(x, i) }")
    assert check(model, model)


def test_an_input_of_unknown_rank_needs_a_shape():
    model = parse("(float[] x) => (float[] y) { y = Neg(x) }")
    with pytest.raises(RunError, match="--input-shape"):
        check(model, model)
    assert check(model, model, input_shape={"x": (2, 3)})


def test_random_ops_draw_alike_in_both_models():
    def noisy(op):
        return parse(
            f"(float[n,5] x) => (float[n,5] y) {{ r = RandomNormalLike(x) y = {op}(x, r) }}"
        )

    assert check(noisy("Add"), noisy("Sum"))
    assert check(noisy("Add"), noisy("Sub")).status == "differs"


@pytest.mark.parametrize("storage", ["inline", "lazy", "external", "linked"])
def test_inner_tensors_are_exposed_wherever_the_weights_lie(tmp_path, storage):
    text = "(float[2,40] x) => (float[2,50] y) { a = MatMul(x, w) y = Neg(a) }"
    path, x = tmp_path / "m.onnx", noise(2, 40)
    (want,) = run(parse(text, w=(40, 50)), x=x)
    external = storage in ("external", "linked")
    onnx.save(parse(text, w=(40, 50)), path, save_as_external_data=external, location="data")
    if storage == "linked":
        (tmp_path / "cache").mkdir()
        for name in ("m.onnx", "data"):
            (tmp_path / "cache" / name).symlink_to(tmp_path / name)
        path = tmp_path / "cache/m.onnx"
    got = Subject(load(path, lazy=storage == "lazy"), "it").run({"x": x}, expose=["a"])
    assert_array_equal(np.stack([got["y"], got["a"]]), [want, -want])


def test_running_prints_nothing(capfd):
    check(keras_style(), keras_style())
    assert capfd.readouterr() == ("", "")

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import layoutopt
from fuzz.runtime import newest_opset
from layoutopt.cli.main import main
from tools.building import channels_last_model, model_of, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def expected(array):
    wide = array.astype("f8")
    return [wide.min(), wide.max(), wide.mean(), wide.std(ddof=1)]


def probed_input(array, opset=17):
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    name = onnx.TensorProto.DataType.Name(dtype).lower()
    declared = f"{name}{list(array.shape) or ''}"
    model = model_of(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}", opset)
    return layoutopt.probe(model, include="x").model


@pytest.mark.parametrize("opset", range(7, newest_opset() + 1))
@pytest.mark.parametrize("dtype", ["f2", "f4", "i8"])
def test_every_opset_in_two_runtimes(opset, dtype):
    x = np.random.default_rng(0).normal(50, 20, (2, 3, 5)).astype(dtype)
    model = probed_input(x, opset)
    onnx.checker.check_model(model, full_check=True)
    np.testing.assert_allclose(run(model, {"x": x})["x_summary"], expected(x), rtol=1e-5)
    (reference,) = ReferenceEvaluator(model).run(["x_summary"], {"x": x})
    np.testing.assert_allclose(reference, expected(x), rtol=1e-5)


@pytest.mark.parametrize(
    "array",
    [
        np.full(5000, 60000, "f2"),
        np.arange(5000).astype("u1"),
        np.arange(5000).astype("i1"),
        np.arange(7) % 3 == 0,
        np.arange(9, dtype="i4") + 2**30,
        np.arange(9) / 7 + 1e9,
        np.random.default_rng(0).normal(1e4, 0.01, 2_000_000).astype("f4"),
        np.array([0, 0, np.finfo("f4").min, np.finfo("f4").min], "f4"),
        np.array([1, -np.inf, 2], "f4"),
        np.array(3, "f4"),
    ],
    ids=lambda array: f"{array.dtype}-{array.size}",
)
def test_sums_neither_overflow_nor_drift(array):
    summary = run(probed_input(array), {"x": array})["x_summary"]
    np.testing.assert_allclose(summary, expected(array), rtol=1e-3)


def test_an_empty_tensor_does_not_stop_the_model():
    x = np.zeros((0, 3), "f4")
    assert np.isnan(run(probed_input(x), {"x": x})["x_summary"][3])


def test_the_model_and_its_outputs_are_unchanged():
    model = channels_last_model()
    serialized = model.SerializeToString()
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 5, 7, 3)).astype("f4")}
    results = run(layoutopt.probe(model, exclude=["[a-d]", "conv"]).model, feeds)
    assert list(results) == ["y", "x_summary", "relu_summary", "tanh_summary", "y_summary"]
    assert np.array_equal(results["y"], run(model, feeds)["y"])
    np.testing.assert_allclose(results["y_summary"], expected(results["y"]), rtol=1e-5)
    assert model.SerializeToString() == serialized


def test_summaries_need_not_be_outputs():
    model = channels_last_model()
    probed = layoutopt.probe(model, include="relu", outputs=False)
    assert probed.model.graph.output == model.graph.output
    assert probed.summaries == {"relu": "relu_summary"}
    feeds = {"x": np.ones((1, 5, 7, 3), "f4")}
    relu, summary = ReferenceEvaluator(probed.model).run(["relu", "relu_summary"], feeds)
    np.testing.assert_allclose(summary, expected(relu), rtol=1e-5)


@pytest.mark.parametrize("ir_version", [3, 8])
def test_weights_are_chosen_by_kind_layer_or_name(ir_version):
    model = model_of(
        """(float[2,3] x, float[3,4] w, int64[1] flat) => (float[8] y) {
            ["/head/dense"] h = MatMul(x, w)
            y = Reshape(h, flat)
        }""",
        opset=8,
        ir_version=ir_version,
        w=(3, 4),
        flat=np.array([-1]),
    )
    weight = numpy_helper.to_array(model.graph.initializer[0])
    for keywords in ({"weights": True}, {"weights": True, "include": "head/"}, {"include": "w"}):
        probed = layoutopt.probe(model, **keywords)
        onnx.checker.check_model(probed.model, full_check=True)
        assert list(probed.summaries) == ["w"]
        results = run(probed.model, {"x": np.ones((2, 3), "f4")})
        np.testing.assert_allclose(results["w_summary"], expected(weight), rtol=1e-5)
    assert list(layoutopt.probe(model, include="head/").summaries) == ["h"]


def test_names_are_unique_even_against_bodies_and_earlier_probes():
    model = model_of(
        """(float[3] "a:0", bool c) => (float[3] y) {
            "a/0" = Neg("a:0")
            y = If(c) <
                then_branch = t () => (float[3] "a:0_summary") { "a:0_summary" = Abs("a/0") },
                else_branch = e () => (float[3] probe_one) { probe_one = Neg("a/0") }>
        }"""
    )
    once = layoutopt.probe(model, include="a")
    assert once.summaries == {"a:0": "a:0_summary_2", "a/0": "a/0_summary"}
    twice = layoutopt.probe(once.model, include="a/0", exclude="*summary")
    onnx.checker.check_model(twice.model, full_check=True)
    x = np.array([1, 2, 6], "f4")
    results = run(twice.model, {"a:0": x, "c": np.array(True)})
    np.testing.assert_allclose(results["a/0_summary_2"], expected(-x), rtol=1e-5)


def test_text_sequences_and_shapes_are_left_out():
    model = model_of(
        """(float[3] x, string[2] s) => (float[3] y, string[2] t, int64[1] dims) {
            list = SequenceConstruct(x)
            y = ConcatFromSequence<axis=0>(list)
            t = Identity(s)
            dims = Shape(x)
        }"""
    )
    probed = layoutopt.probe(model)
    assert list(probed.summaries) == ["x", "y"]
    assert "'list'" in probed.warnings[0]


def test_the_command_keeps_external_data(tmp_path, capsys):
    source, target = tmp_path / "in" / "m.onnx", tmp_path / "probed.onnx"
    source.parent.mkdir()
    onnx.save(channels_last_model(), source, save_as_external_data=True, size_threshold=0)
    words = ["probe", str(source), "-o", str(target)]
    assert main([*words, "--include", "nothing"]) == 2
    assert not target.exists()
    assert main([*words, "--weights", "--json", "--exclude", "typo"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["summaries"] == {"w1": "w1_summary", "w2": "w2_summary"}
    assert "'typo' matches no tensor" in err
    results = run(onnx.load(target), {"x": np.ones((1, 5, 7, 3), "f4")})
    weight = numpy_helper.to_array(channels_last_model().graph.initializer[0])
    np.testing.assert_allclose(results["w1_summary"], expected(weight), rtol=1e-5)


@pytest.mark.parametrize("name", ["probed.onnx", "probed.textproto"])
def test_the_file_holds_the_same_nodes_as_the_model_in_memory(tmp_path, name):
    onnx.save(channels_last_model(), tmp_path / "model.onnx")
    layoutopt.probe(tmp_path / "model.onnx").save(tmp_path / name)
    assert onnx.load(tmp_path / name) == layoutopt.probe(channels_last_model()).model


def test_the_nodes_of_probes_are_not_held_as_protos(tmp_path):
    onnx.save(model := channels_last_model(), tmp_path / "model.onnx")
    probed = layoutopt.probe(tmp_path / "model.onnx")
    assert len(probed._draft.proto.graph.node) == len(model.graph.node)
    assert len(probed.model.graph.node) > len(model.graph.node) + 20 * len(probed.summaries)

import json
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import layoutopt
from fuzz.runtime import newest_opset
from layoutopt.cli.main import main
from tools.building import channels_last_model, model_of, run

BFLOAT16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)


def figures_of(*arrays, **keywords):
    return layoutopt.stats(iter(arrays), **keywords).tensors["0"]


def assert_agrees(figures, arrays, off_value=0):
    values = np.concatenate([array.astype("f8").ravel() for array in arrays])
    expected = values.min(), values.max(), values.mean(), values.std(), np.mean(values > off_value)
    actual = figures.min, figures.max, figures.mean, figures.std, figures.active
    assert actual == pytest.approx(expected, rel=1e-6)
    assert (figures.batches, figures.elements) == (len(arrays), values.size)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", "i1", "u1", "i8", "u8", "?", BFLOAT16])
def test_figures_agree_with_numpy(dtype):
    rng = np.random.default_rng(0)
    shapes = [(3, 5), (70_000, 2), (), (0, 4)]
    arrays = [np.asarray(rng.integers(0, 120, shape)).astype(dtype).T for shape in shapes]
    figures = figures_of(*arrays, off_value=0.5)
    assert_agrees(figures, arrays, 0.5)
    assert set(figures.shapes) == {array.shape for array in arrays}
    assert figures.dtypes == (np.dtype(dtype).name,)


@pytest.mark.parametrize("offset", [np.float64(1e15), np.int64(-(2**62)), np.uint64(2**64 - 9)])
def test_a_mean_that_dwarfs_the_spread(offset):
    spread = np.random.default_rng(0).integers(0, 5, (200, 7))
    figures = figures_of(*(spread.astype(offset.dtype) + offset))
    assert figures.std == pytest.approx(spread.std(), rel=1e-12)
    assert figures.max == offset.item() + 4


def test_nan_and_inf_are_counted_apart():
    figures = figures_of(np.array([np.nan, np.inf, -np.inf, 1], "f4"), np.array([3, -1]))
    assert (figures.nans, figures.infs, figures.elements, figures.active) == (1, 2, 6, 0.5)
    assert (figures.min, figures.max, figures.mean) == (-1, 3, 1)
    assert figures.dtypes == ("float32", "int64")
    assert figures_of(np.array([np.nan])).mean is None


def test_memory_stays_constant_though_every_shape_is_new():
    tracemalloc.start()
    result = layoutopt.stats(np.ones(size) for size in range(1, 3000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < result.bytes / 30
    assert (len(result.tensors["0"].shapes), result.tensors["0"].more_shapes) == (1000, True)
    assert "and over 997 more" in str(result)


def test_batches_may_be_mappings_tuples_or_numbers():
    batch = {"enc/a": [1, 2], "enc/b": [3], "dec": [4], "enc/text": ["x"]}
    result = layoutopt.stats([batch], include="enc/", exclude=["*b", "nothing"])
    assert list(result.tensors) == ["enc/a"]
    assert ["nothing" in result.warnings[0], "enc/text" in result.warnings[1]] == [True, True]
    assert list(layoutopt.stats([(np.ones(2), np.ones(3))]).tensors) == ["0", "1"]
    assert figures_of([1, 2], [6]).mean == 3


def test_count_takes_no_more_than_it_needs():
    batches, seen = iter(np.ones((30, 2))), []
    layoutopt.stats(batches, count=5, every=2, progress=lambda so_far: seen.append(so_far.batches))
    assert seen == [2, 4]
    assert layoutopt.stats(batches).batches == 25


def test_a_folder_is_read_in_numeric_order(tmp_path):
    for number in range(25):
        np.save(tmp_path / f"batch_{number}.npy", np.full((2, 3), number))
    (tmp_path / "notes.txt").write_text("not data")
    assert layoutopt.stats(tmp_path).samples == 50
    assert layoutopt.stats(str(tmp_path), count=3).tensors["0"].max == 2


def test_archives_and_test_data_sets(tmp_path):
    arrays = np.random.default_rng(0).normal(size=(2, 1, 5, 7, 3)).astype("f4")
    for number, array in enumerate(arrays):
        np.savez_compressed(tmp_path / f"{number}.npz", x=array, label=[number])
        folder = tmp_path / "sets" / f"test_data_set_{number}"
        folder.mkdir(parents=True)
        onnx.save_tensor(numpy_helper.from_array(array), folder / "input_0.pb")
        onnx.save_tensor(numpy_helper.from_array(-array, "y"), folder / "output_0.pb")
    assert_agrees(layoutopt.stats([tmp_path / "0.npz", tmp_path / "1.npz"]).tensors["x"], arrays)
    assert_agrees(layoutopt.stats(tmp_path / "sets").tensors["y"], -arrays)
    assert_agrees(layoutopt.stats(folder).tensors["input_0"], arrays[1:])
    for source in (tmp_path, tmp_path / "sets"):
        assert_agrees(layoutopt.stats(source, model=channels_last_model()).tensors["a"], arrays)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez, "a.npz")])
def test_nothing_is_unpickled(tmp_path, save, name):
    save(tmp_path / name, np.array([Trap(tmp_path / "sprung")]))
    with pytest.raises(layoutopt.LayoutoptError, match="pickled objects"):
        layoutopt.stats(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore")  # numpy warns of odd headers
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damaged_files_are_refused_by_name(tmp_path, save):
    path, rng, refused = tmp_path / "data", random.Random(0), 0
    with path.open("wb") as file:
        save(file, np.arange(6.0))
    intact = path.read_bytes()
    for _ in range(300):
        data = bytearray(intact)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data[: rng.choice([None, rng.randrange(len(data))])])
        try:
            layoutopt.stats(path)
        except layoutopt.LayoutoptError as error:
            refused += str(path) in str(error)
    assert refused > 150


def test_inner_tensors_agree_with_numpy():
    model = model_of("(float[n,3] x) => (float[n,4] y) { h = MatMul(x, w) y = Relu(h) }", w=(3, 4))
    weight = numpy_helper.to_array(model.graph.initializer[0])
    batches = [np.random.default_rng(rows).normal(size=(rows, 3)) for rows in (2, 5)]
    result = layoutopt.stats(batches, model=model, include=["h", "y", "w"])
    assert_agrees(result.tensors["h"], [batch @ weight for batch in batches])
    assert_agrees(result.tensors["y"], [np.maximum(batch @ weight, 0) for batch in batches])
    assert_agrees(result.tensors["w"], [weight, weight])
    assert layoutopt.stats(batches[1], model=model).samples == 5
    samples = layoutopt.stats(list(batches[1]), model=model, unbatched=True)
    assert (samples.samples, samples.tensors["y"].shapes) == (5, ((1, 4),))


@pytest.mark.skipif(newest_opset() < 24, reason="this onnxruntime does not hand float8 over")
def test_float8_is_read_as_numbers():
    text = "(float[2] x) => (float[2] y) { q = Cast<to=17>(x) y = Cast<to=1>(q) }"
    model = model_of(text, opset=19, ir_version=9)
    figures = layoutopt.stats([np.array([-2, 0.5])], model=model).tensors["q"]
    assert (figures.min, figures.max) == (-2, 0.5)


def test_random_batches_are_seeded_and_differ():
    def output(**keywords):
        shape = {"x": (2, 5, 7, 3)}
        return layoutopt.stats(model=channels_last_model(), input_shape=shape, **keywords).tensors

    assert output() == output() != output(seed=1)
    assert (output()["y"].batches, output()["y"].shapes) == (20, ((2, 5, 7, 2),))
    assert output(count=1)["y"].mean != output(count=2)["y"].mean


@pytest.mark.parametrize("keywords", [{}, {"channels_first": True}])
def test_two_models_are_lined_up(keywords):
    model = channels_last_model()
    batch = np.random.default_rng(0).normal(size=(2, 5, 7, 3)).astype("f4")
    result = layoutopt.stats([batch], model=(model, layoutopt.optimize(model, **keywords).model))
    assert {"x", "relu", "y"} <= set(result.tensors) == set(result.after)
    assert result.after["relu"].shapes == ((2, 4, 5, 7),) != result.tensors["relu"].shapes
    assert f"after: {result.renamed['relu']}" in str(result)
    assert_agrees(result.after["y"], [run(model, {"x": batch})["y"]])
    for name, before in result.tensors.items():
        after = result.after[name]
        assert (after.mean, after.std) == pytest.approx((before.mean, before.std))


def test_arrays_are_not_guessed_onto_inputs():
    model = model_of("(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }")
    assert layoutopt.stats([(np.ones(2), np.zeros(2))], model=model).tensors["y"].mean == 1
    with pytest.raises(layoutopt.OptionError, match=r"batch 1 does not fit.*'a'"):
        layoutopt.stats([{"left": np.ones(2), "right": np.ones(2)}], model=model)


def test_the_command_prints_every_few_batches(tmp_path, capsys):
    onnx.save(channels_last_model(), tmp_path / "m.onnx")
    words = ["stats", "--model", str(tmp_path / "m.onnx"), "-c", "5", "--every", "2"]
    assert main([*words, "--json", "--include", "relu", "--off-value", "-1"]) == 0
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [state["batches"] for state in printed] == [2, 4, 5]
    assert printed[-1]["tensors"]["relu"]["active"] == 1
    assert main(words) == 0
    assert capsys.readouterr().out.count("\nrelu ") == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.npy"], "cannot read missing.npy"),
        (["."], "holds no .npy"),
        (["m.onnx"], "--model"),
        ([".", "-c", "0"], "--count"),
        ([".", "--every", "0"], "--every"),
        ([".", "--input-shape", "x:1"], "--input-shape"),
        (["--model", "m.onnx", "--include", "nothing"], "'nothing' matches no tensor"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    onnx.save(channels_last_model(), "m.onnx")
    assert main(["stats", *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), message in err) == ("", 1, True)

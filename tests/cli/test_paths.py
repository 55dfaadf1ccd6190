"""No run loses a model or its weights, by whatever names they are reached."""

import json
import os
from pathlib import Path

import onnx
import pytest
from numpy.testing import assert_array_equal

from files.samples import NHWC, run, sandwich, store
from layoutopt.cli.main import main

PERMUTE = ("--permute", "x:0,2,3,1")


@pytest.fixture(autouse=True)
def two_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put("in/a.onnx", 1, "a.bin")
    put("in/b.onnx", 2)


def put(path, seed, location=None):
    Path(path).parent.joinpath(location or "x").parent.mkdir(parents=True, exist_ok=True)
    store(sandwich(seed=seed), path, location)


def link(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    os.symlink(os.path.abspath(target), name)


def holds(path, seed):
    assert_array_equal(run(path), run(sandwich(seed=seed)))


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(capsys, *words):
    before = everything()
    assert main(words) == 2
    assert everything() == before
    return capsys.readouterr().err


def input_shape(path):
    return [dim.dim_value for dim in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("name", "target", "words", "cause"),
    [
        ("out/a.onnx", "out/b.onnx", "in -o out", "several models would be written to"),
        ("in/latest.onnx", "in/b.onnx", "in -o in", "several models would be written to"),
        ("out/a.onnx", "in/b.onnx", "in -o out", "in/a.onnx would overwrite in/b.onnx"),
        ("out/b.onnx", "in/b.onnx", "in -o out", "in/b.onnx would overwrite in/b.onnx"),
        ("out/b.onnx", "in/a.bin", "in -o out", "would overwrite in/a.onnx's weights"),
        ("in/a.opt.onnx", "in/b.onnx", "in", "would overwrite in/b.onnx"),
        ("farm/b.onnx", "in/b.onnx", "farm -o in", "would overwrite farm/b.onnx"),
        ("out/in", "in", ". -o out", "would overwrite in/a.onnx"),
    ],
)
def test_a_link_that_would_lose_a_file_is_refused(capsys, name, target, words, cause):
    link(name, target)
    assert cause in refusal(capsys, *words.split())


@pytest.mark.parametrize("first", ["in", "in/b.onnx"])
def test_a_default_name_does_not_land_on_an_input_that_was_named(capsys, first):
    put("in/b.opt.onnx", 3)
    assert "would overwrite in/b.opt.onnx" in refusal(capsys, first, "in/b.opt.onnx")


@pytest.mark.parametrize("command", [[], ["tune", "--run", "echo {model}"], ["probe"]])
def test_a_default_name_does_not_land_on_the_file_behind_the_input(capsys, command):
    default = "m.probed.onnx" if command == ["probe"] else "m.opt.onnx"
    put(default, 3)
    link("m.onnx", default)
    assert "the input under another name" in refusal(capsys, *command, "m.onnx")


def test_one_input_that_lies_in_the_output_folder_is_not_work_in_place(capsys):
    put("c.onnx", 3)
    assert "would overwrite in/b.onnx" in refusal(capsys, "c.onnx", "in/b.onnx", "-o", "in")


def test_originals_in_a_subfolder_are_not_taken_for_earlier_results(capsys):
    put("in/int8/b.onnx", 3)
    assert "may be originals" in refusal(capsys, "in", "-o", "in/int8")


@pytest.mark.parametrize("name", ["a.onnx.data", "a.onnx.0123456789ab.data"])
def test_a_data_file_spares_the_weights_of_another_input(name):
    put("in/c.onnx", 3, f"store/{name}")
    assert main(["in", "-o", "in/store"]) == 0
    for path, seed in (("in/c.onnx", 3), ("in/store/c.onnx", 3), ("in/store/a.onnx", 1)):
        holds(path, seed)


def test_a_data_file_spares_another_result():
    link("out/b.onnx", "out/a.onnx.data")
    assert main(["in", "-o", "out"]) == 0
    holds("out/a.onnx", 1)
    holds("out/b.onnx", 2)


def test_a_data_file_spares_the_input():
    os.rename("in/a.onnx", "in/m.onnx.data")
    assert main(["in/m.onnx.data", "-o", "in/m.onnx"]) == 0
    holds("in/m.onnx.data", 1)
    holds("in/m.onnx", 1)


def test_a_data_file_spares_the_model_behind_a_link_that_is_replaced():
    put("out/m.onnx", 3, "m.onnx.data")
    os.rename("out/m.onnx", "out/v1.onnx")
    link("out/m.onnx", "out/v1.onnx")
    assert main(["in/a.onnx", "-o", "out/m.onnx"]) == 0
    holds("out/v1.onnx", 3)
    holds("out/m.onnx", 1)


def test_hard_links_to_the_inputs_are_replaced_and_not_written_through():
    os.mkdir("out")
    for name, target in (("a.onnx", "b.onnx"), ("b.onnx", "a.onnx"), ("a.onnx.data", "a.bin")):
        os.link(f"in/{target}", f"out/{name}")
    assert main(["in", "-o", "out"]) == 0
    for folder in ("in", "out"):
        holds(f"{folder}/a.onnx", 1)
        holds(f"{folder}/b.onnx", 2)


@pytest.mark.parametrize(
    "words", ["in -o in", "in alias in/b.onnx -o alias", "in/a.onnx in/b.onnx alias/c.onnx -o in"]
)
def test_in_place_each_model_is_changed_once(words):
    link("alias", "in")
    os.link("in/a.onnx", "in/c.onnx")  # which shares its weights too
    assert main([*words.split(), *PERMUTE]) == 0
    assert [input_shape(f"in/{name}.onnx") for name in "abc"] == [NHWC] * 3


def test_one_model_is_changed_in_place_if_it_is_named():
    assert main(["in/a.onnx", "-o", "in/a.onnx", *PERMUTE]) == 0
    assert input_shape("in/a.onnx") == NHWC


def test_linked_folders_are_named_as_skipped(capsys):
    put("elsewhere/c.onnx", 3)
    link("in/more", "elsewhere")
    link("in/circle", "in")
    link("in/loop.onnx", "in/loop.onnx")
    assert main(["in", "-o", "out", "--json"]) == 2
    out, err = capsys.readouterr()
    codes = {each["input"]: each["exit_code"] for each in json.loads(out)["models"]}
    assert codes == {"in/a.onnx": 0, "in/b.onnx": 0, "in/loop.onnx": 2}
    assert "skipped in/more: it is a link" in err
    assert "skipped in/circle: it is a link" in err
    assert main(["in/more", "-o", "out"]) == 0
    holds("out/c.onnx", 3)

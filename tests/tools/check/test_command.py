import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from interface.networks import keras_style, noise, parse
from layoutopt import optimize, optimizer
from layoutopt.cli.main import main


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(keras_style(), "a.onnx")
    optimize("a.onnx", channels_first=True).save("right.onnx")
    wrong, broken = keras_style(), keras_style()
    wrong.graph.node[4].attribute[0].i = 1
    broken.graph.node[4].op_type = "Nonesuch"
    onnx.save(wrong, "wrong.onnx")
    onnx.save(broken, "broken.onnx")
    onnx.save(parse("(float[2,3] x) => (float[2,3] y) { y = Sub(x, x) }"), "zero.onnx")


@pytest.mark.parametrize(
    ("a", "b", "code", "status", "words"),
    [
        ("a", "right", 0, "equal", "check passed"),
        ("a", "wrong", 1, "differs", "first tensor that differs: 'd', from a Softmax node"),
        ("a", "broken", 3, "could-not-run", "could not run the second model"),
        ("zero", "zero", 4, "inconclusive", "it is constant"),
    ],
)
def test_each_outcome_has_its_exit_code(capsys, a, b, code, status, words):
    assert main(["check", f"{a}.onnx", f"{b}.onnx"]) == code
    assert words in "".join(capsys.readouterr())
    assert main(["check", f"{a}.onnx", f"{b}.onnx", "--json"]) == code
    assert json.loads(capsys.readouterr().out)["status"] == status


def test_a_name_may_hold_colons(capsys):
    model = keras_style()
    model.graph.input[0].name = model.graph.node[0].input[0] = "serving:x:0"
    onnx.save(model, "tf.onnx")
    assert main(["check", "tf.onnx", "tf.onnx", "--input-shape", "serving:x:0:2,6,7,3"]) == 0
    assert "serving:x:0 [2,6,7,3]" in capsys.readouterr().out


def test_inputs_from_a_file(capsys):
    np.savez("in.npz", x=noise(2, 6, 7, 3).astype(np.float64))
    assert main(["check", "a.onnx", "right.onnx", "--inputs", "in.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["input_shapes"] == [{"x": [2, 6, 7, 3]}]


@pytest.mark.parametrize("path", ["missing.npz", "a.onnx", "objects.npz", "torn.npz", "."])
def test_a_bad_inputs_file_is_one_line(capsys, path):
    np.savez("objects.npz", x=np.array([{}]))
    with zipfile.ZipFile("torn.npz", "w") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\x01\x00\x04\x00{(((")
    assert main(["check", "a.onnx", "right.onnx", "--inputs", path]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert path in line


def test_check_on_the_main_command_writes_what_passes():
    words = [
        "a.onnx",
        "-o",
        "out.onnx",
        "--check",
        "--channels-first",
        "--input-shape",
        "x:2,6,7,3",
    ]
    assert main(words) == 0
    assert Path("out.onnx").exists()


def test_check_on_the_main_command_writes_nothing_that_fails(monkeypatch):
    monkeypatch.setattr(optimizer, "optimize", lambda *_, **__: optimize("wrong.onnx"))
    assert main(["a.onnx", "-o", "out.onnx", "--check"]) == 1
    assert not Path("out.onnx").exists()


def test_a_tolerance_without_check_is_refused(capsys):
    assert main(["a.onnx", "--rtol", "0.1"]) == 2
    assert "--rtol needs --check" in capsys.readouterr().err


def test_the_user_can_state_that_dim_names_hold():
    for by in "xz":
        body = f"s = Shape({by}) mean = ReduceMean(x) y = Expand(mean, s)"
        onnx.save(parse(f"(float[t,3] x, float[t,3] z) => (float[?,3] y) {{ {body} }}"), by)
    assert main(["check", "x", "z"]) == 1
    assert main(["check", "x", "z", "--no-distinct-dims"]) == 0

"""`profile`, `runtimes` and ``--runtime`` report what a real runtime does."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import layoutopt
from layoutopt.cli.main import main
from layoutopt.runtimes.catalog import RUNTIMES
from layoutopt.runtimes.drivers import Inspection, Kernel
from layoutopt.runtimes.runtime import Runtime
from models import parse

TEXT = """(float[n,24,40,56] x) => (float[n,56,24,40] y) {
    a = TO_LAST (x)  b = Softmax <axis = 1> (a)  c = TO_FIRST (b)
    d = Softmax <axis = 1> (c)  y = TO_FIRST (d) }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, fake_runtime):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Runtime.times, "__defaults__", (0.01,))
    for name in ("m", "refuse", "crash", "secret"):
        model = parse(TEXT)
        model.graph.node[1].name = name
        onnx.save(model, f"{name}.onnx")


def pretend(monkeypatch, found, *abilities):
    """Stands in for the runtimes that CI lacks."""
    monkeypatch.setitem(RUNTIMES, "fake", RUNTIMES["fake"]._replace(abilities=abilities))
    monkeypatch.setattr(Runtime, "inspect", lambda *_: found)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_move_is_traced_to_its_node_and_explained(runtime):
    if not find_spec(runtime):
        pytest.skip(f"needs {runtime}")
    model = parse("(float[n,24,40,56] x) => (float[n,56,24,40] y) { a = Erf(x) y = TO_FIRST(a) }")
    before = model.SerializeToString()
    found = layoutopt.profile(model, runtime=runtime, dim={"n": 2})
    (move,) = found.moves
    assert (found.executed_transposes, found.cpu_ops, move.node) == (1, None, "y")
    assert 0 < found.layout_share == move.share < 1
    assert found.input_shapes == {"x": (2, 24, 40, 56)}
    assert move.advice[0].startswith("from input 'x'")
    assert found.milliseconds > 0
    assert model.SerializeToString() == before


def test_a_second_model_gets_the_inputs_in_its_own_layout_and_sizes(capsys):
    layoutopt.optimize("m.onnx", permute={"x": (0, 2, 3, 1)}, dim={"n": 3}).save("o.onnx")
    assert main(["profile", "m.onnx", "o.onnx", "--json", "--no-explain"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["input_shapes"] == {"x": [3, 24, 40, 56]}
    assert data["other"]["input_shapes"] == {"x": [3, 40, 56, 24]}
    assert data["time_ratio"] > 0


@pytest.mark.parametrize(
    ("op", "ms", "verdict"),
    [
        ("Transpose", 1.5, "at most 2% of the time: not worth it"),
        ("Transpose", 25, "at most 25% of the time: worth a try with --target onnxruntime"),
        ("ShuffleChannels", 25, "at most 25% of the time: worth a try with --target onnxruntime"),
    ],
)
def test_the_verdict_follows_the_share(monkeypatch, op, ms, verdict):
    kernels = [Kernel(op, "a", cost=ms), Kernel("Softmax", "m_nchwc", cost=100 - ms)]
    pretend(monkeypatch, Inspection.of(kernels, "Transpose"), "kernels")
    found = layoutopt.profile("m.onnx", runtime="fake", explain=False)
    assert str(found).endswith(verdict)
    assert found.node_milliseconds == {"a": ms, "m": 100 - ms}


def test_a_compilers_estimate_is_never_a_time(monkeypatch, capsys):
    found = Inspection.of([Kernel("Transpose", "a_token_3", cost=300)], "Transpose")
    found.place([("Conv", False), ("Erf", True), ("Conv", False)])
    found.estimates = {"traffic_bytes": 1000, "layout_bytes": 300}
    pretend(monkeypatch, found, "estimate", "kernels", "placement")
    result = layoutopt.profile("m.onnx", runtime="fake")
    assert (result.layout_share, result.milliseconds, result.moves[0].node) == (None, None, None)
    assert (result.cpu_ops, result.partitions, result.off_accelerator) == (1, 2, {"Erf": 1})
    assert "30% of the estimated traffic" in str(result)
    assert "time" not in str(result).replace("runtime", "")
    pair = layoutopt.profile("m.onnx", "m.onnx", runtime="fake")
    assert str(pair).endswith("m.onnx has 1.00 times the estimated traffic of m.onnx")
    assert main(["check", "m.onnx", "m.onnx", "--runtime", "fake"]) == 2
    assert main(["m.onnx", "--check", "--runtime", "fake"]) == 0
    assert "ran in onnxruntime" in capsys.readouterr().out


def test_a_failure_names_the_model_and_spares_the_other(capsys):
    assert main(["profile", "crash.onnx", "--runtime", "fake"]) == 3
    assert "could not profile crash.onnx: fake crashed" in capsys.readouterr().err
    found = layoutopt.profile("refuse.onnx", "m.onnx", runtime="fake", explain=False)
    assert (found.milliseconds, found.time_ratio) == (None, None)
    assert found.other.milliseconds > 0
    assert "refuse.onnx: fake failed: no such op" in str(found)


def test_a_model_whose_kernels_cannot_be_listed_is_still_timed_and_written(capsys):
    found = layoutopt.profile("secret.onnx", runtime="fake")
    assert found.milliseconds > 0
    assert (found.layout_share, found.executed_transposes, found.error) == (None, None, None)
    assert "its kernels are unknown" in str(found)
    assert main(["secret.onnx", "--runtime", "fake", "--exclude", "*"]) == 0
    assert main(["m.onnx", "--runtime", "onnx.reference", "--check"]) == 0


def test_the_gate_takes_the_measured_count(capsys):
    """onnxruntime folds this Transpose into the MatMul, and the portable result keeps it."""
    text = "(float[3,5] x, float[3,7] w) => (float[5,7] y) { t = Transpose(x) y = MatMul(t, w) }"
    onnx.save(parse(text), "t.onnx")
    words = ["t.onnx", "--exclude", "*", "--max-transposes", "0"]
    assert main(words) == 1
    main([*words, "--target", "onnxruntime"])
    assert "run by onnxruntime (estimate)" in capsys.readouterr().out
    assert main([*words, "--runtime", "onnxruntime", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert data["measured"] == {"runtime": "onnxruntime", "before": 0, "after": 0}
    assert data["profile"]["time_ratio"] > 0
    assert "--target onnxruntime plans for this runtime" in data["hints"]
    assert main(["m.onnx", "--runtime", "onnxruntime", "--max-transposes", "0"]) == 1
    assert "run by onnxruntime (measured)" in capsys.readouterr().err


def test_a_result_that_the_runtime_refuses_is_not_written(capsys):
    assert main(["refuse.onnx", "--runtime", "fake"]) == 3
    assert "nothing was written" in capsys.readouterr().err
    assert not Path("refuse.opt.onnx").exists()


def test_the_list_says_what_is_installed_and_how_to_install_the_rest(monkeypatch, capsys):
    for name in set(RUNTIMES) - {"onnxruntime", "fake"}:
        monkeypatch.delitem(RUNTIMES, name)
    RUNTIMES["fake"] = RUNTIMES["fake"]._replace(driver="absent:Absent", packages="absent")
    assert main(["runtimes", "--json"]) == 0
    here, absent = json.loads(capsys.readouterr().out)["runtimes"]
    assert (here["installed"], absent["installed"]) == (True, False)
    assert absent["install"] == "pip install absent"
    assert main(["profile", "m.onnx", "--runtime", "fake"]) == 2
    assert "pip install absent" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.onnx --python python", "--python needs --runtime"),
        ("m.onnx --runtime onnxruntime --seed 1", "--seed needs --check"),
        ("profile m.onnx --runtime abacus", "invalid choice: 'abacus'"),
        ("profile m.onnx --inputs x.npz --dim n=2", "--inputs fixes the shapes"),
        ("profile m.onnx crash.onnx --report crash.onnx", "would overwrite the model"),
    ],
)
def test_bad_flags(words, message, capsys):
    np.savez("x.npz", x=np.ones((1, 24, 40, 56)))
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err

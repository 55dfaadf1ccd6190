"""One worker answers for a runtime, whatever a model does to it."""

import os
import shlex
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from layoutopt import OptionError
from layoutopt.runtimes.catalog import RUNTIMES
from layoutopt.runtimes.process import Refusal
from layoutopt.runtimes.runtime import Job, Runtime
from models import parse
from processes import eventually, has_ended, needs_linux

PROJECT = Path(__file__).parents[2] / "pyproject.toml"
X = np.random.default_rng(0).random((2, 3, 5), np.float32)
Y = -X.transpose(1, 2, 0)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch, fake_runtime):
    monkeypatch.chdir(tmp_path)


def job(fault="none", timeout=60):
    model = parse(
        "(float[n,3,5] x) => (float[3,5,n] y) { t = Transpose<perm=[1,2,0]>(x) y = Neg(t) }"
    )
    model.graph.node[0].name = fault
    onnx.save(model, f"{fault}.onnx")
    return Job(Path(f"{fault}.onnx"), {"x": X}, timeout)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_runtime_runs_times_and_lists_its_kernels(name):
    if not find_spec(name):
        pytest.skip(f"needs {name}")
    with Runtime(name) as runtime:
        one, other = job("move"), job()
        assert_allclose(runtime.run(one)["y"], Y)
        assert_allclose(runtime.run(one, {"x": 2 * X})["y"], 2 * Y)
        found = runtime.inspect(one)
        (move,) = (*found.transposes, *found.reorders)
        assert move.cost >= 0
        assert found.cpu_ops is None
        first, second = runtime.times([one, other], 0.01)
        assert len(first) == len(second) > 2
        assert runtime.cost(one) > 0


def test_a_transpose_in_a_loop_counts_each_time_that_it_runs():
    text = """(float[4,4] x) => (float[4,4] y) { y = Loop(turns, "", x) <body =
        b (int64 i, bool go, float[4,4] a) => (bool on, float[4,4] c)
        { on = Identity(go) t = Transpose(a) c = Add(a, t) }> }"""
    onnx.save(parse(text, turns=np.int64(3)), "loop.onnx")
    with Runtime("onnxruntime") as runtime:
        found = runtime.inspect(Job(Path("loop.onnx"), {"x": np.ones((4, 4), np.float32)}))
    assert [kernel.bytes for kernel in found.transposes] == [64] * 3
    assert "Loop" not in {kernel.op for kernel in found.kernels}


def test_each_kind_of_refusal_is_short_and_leaves_the_runtime_usable():
    with Runtime("fake") as runtime:
        good = job()
        for fault, kind in (("refuse", "failed"), ("crash", "crashed"), ("hang", "timed out")):
            assert_allclose(runtime.run(good)["y"], Y)
            with pytest.raises(Refusal, match=f"^fake {kind}.{{,420}}$") as caught:
                runtime.run(job(fault, 0.5 if fault == "hang" else 60))
            assert caught.value.kind == kind
        runtime.run(job("corrupt"))
        assert_allclose(runtime.run(good)["y"], Y)  # it is not blamed for the crash that follows


def test_a_converter_gets_a_copy_and_its_outputs_are_restored():
    half = job("half")
    half.feeds, before = {"x": X[:1]}, half.model.read_bytes()
    with Runtime("fake") as runtime:
        assert runtime.run(half)["y"].shape == (3, 5)
        restored = runtime.run(half, like={"y": Y[..., :1]})["y"]
    assert (restored.dtype, restored.shape) == (np.float32, (3, 5, 1))
    assert half.model.read_bytes() == before


@needs_linux
def test_a_busy_worker_ends_with_a_parent_that_is_killed():
    job("hang")
    code = f"""
import numpy as np
from layoutopt.runtimes import catalog, runtime
catalog.RUNTIMES["fake"] = catalog.About(*{tuple(RUNTIMES["fake"])})
runtime.Runtime("fake").run(runtime.Job("hang.onnx", {{"x": np.ones((1, 3, 5), "f")}}))"""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": "."}
    with subprocess.Popen([sys.executable, "-c", code], env=env) as parent:
        eventually(Path("pid").exists)
        parent.kill()
    eventually(lambda: has_ended(Path("pid").read_text()))


@needs_linux
def test_another_environment_needs_the_runtime_but_not_layoutopt():
    venv.create("other")
    with pytest.raises(OptionError, match=r"not installed.*numpy.*pip install onnxruntime"):
        Runtime("onnxruntime", python="other/bin/python").load(job())
    (packages,) = Path("other").glob("lib/*/site-packages")
    for path in Path(np.__file__).parents[1].iterdir():
        if path.name.startswith(("numpy", "onnxruntime")):
            (packages / path.name).symlink_to(path)
    with Runtime("onnxruntime", python="other/bin/python") as runtime:
        assert_allclose(runtime.run(job())["y"], Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tensorflow"], "must be one of onnxruntime"),
        (["mnn", "CUDA"], "--provider needs"),
        (["mnn", None, "nowhere/python"], "cannot run 'nowhere/python'"),
    ],
)
def test_bad_options(arguments, message):
    with pytest.raises(OptionError, match=message):
        Runtime(*arguments)


def test_each_runtime_has_an_extra_that_installs_its_packages():
    project = pytest.importorskip("tomllib").loads(PROJECT.read_text())["project"]
    for name in RUNTIMES.keys() - {"fake", "rknn", "onnx.reference"}:
        wanted = set(shlex.split(RUNTIMES[name].packages)) - {"onnx"}
        listed = project["optional-dependencies"][name]
        assert {each.replace("onnxruntime>=1.21", "onnxruntime") for each in listed} == wanted


def test_a_provider_is_not_planned_for_as_if_it_were_the_cpu():
    targets = [Runtime("onnxruntime", provider).target for provider in ("CPU", "CUDA")]
    assert targets == ["onnxruntime", "portable"]


def test_an_unknown_provider_is_named_beside_the_known_ones():
    with Runtime("onnxruntime", "Abacus") as runtime, pytest.raises(Refusal, match=r"only .*CPU"):
        runtime.run(job())

"""The command and the runtimes that `tune` measures with."""

import os
import signal
import subprocess
import sys
import tracemalloc
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import layoutopt
from layoutopt.errors import RunError
from layoutopt.tools.tune import measures
from layoutopt.tools.tune.measures import Command
from models import parse
from processes import eventually, has_ended, needs_linux

# One child has an empty environment, and the other leaves the process group.
CHILDREN = """
import os, subprocess, time
plain = subprocess.Popen(["/bin/sleep", "600"], env={})
detached = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True)
with open("new", "w") as file:
    print(os.getpid(), plain.pid, detached.pid, file=file)
os.rename("new", "pids")
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(code):
    return [sys.executable, "-S", "-c", code, "{model}"]


def all_have_ended():
    return all(map(has_ended, Path("pids").read_text().split()))


@needs_linux
def test_no_child_outlives_a_command_that_ends():
    assert Command(python(f"{CHILDREN}print(7)"), None, lambda: 60)(Path()) == 7
    eventually(all_have_ended)


@needs_linux
def test_no_child_outlives_a_command_that_times_out():
    def limit():
        eventually(Path("pids").exists)
        return 0.01

    with pytest.raises(RunError, match="timed out"):
        Command(python(f"{CHILDREN}time.sleep(600)"), None, limit)(Path())
    eventually(all_have_ended)


@needs_linux
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_child_outlives_tune(name):
    Path("m.onnx").write_bytes(parse("(float x) => (float y) { y = Neg(x) }").SerializeToString())
    Path("cost.py").write_text(f"{CHILDREN}time.sleep(600)")
    words = ["-m", "layoutopt", "tune", "m.onnx", "--run", f"'{sys.executable}' cost.py {{model}}"]
    with subprocess.Popen([sys.executable, *words], env={**os.environ, "TMPDIR": "."}) as tune:
        eventually(Path("pids").exists)
        tune.send_signal(getattr(signal, name))
    eventually(all_have_ended)


@pytest.mark.parametrize(("pattern", "figure"), [(None, 7), (r"cost: (\d+)", 5), (r"(\d+) ms", 3)])
def test_little_is_kept_of_a_huge_output(monkeypatch, pattern, figure):
    monkeypatch.setattr(measures, "_BLOCK", 1 << 12)
    code = """import sys
print("cost: 4, cost: 5"); print("3 ms", file=sys.stderr)
for stream in sys.stdout, sys.stderr: print("log\\n" * 250_000, "." * 1_000_000, file=stream)
print(7, "\\n" * 100_000)"""
    command = Command(python(code), pattern, lambda: 60)
    tracemalloc.start()
    found = command(Path())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == figure
    assert peak < 500_000


@pytest.mark.parametrize("pattern", [None, r"(\d+)$"])
def test_a_number_is_read_whole_wherever_a_block_ends(monkeypatch, pattern):
    monkeypatch.setattr(measures, "_BLOCK", 8)
    for length in range(8):
        code = f"print('.' * {length}); print(' ' * 9, 123456)"
        assert Command(python(code), pattern, lambda: 60)(Path()) == 123456


@pytest.mark.skipif(not find_spec("openvino"), reason="needs OpenVINO")
@pytest.mark.parametrize("is_given", [False, True])
def test_openvino_is_fed_whatever_it_calls_the_inputs(is_given):
    model = parse(
        """(float[4] w, float[2,3] x, float[5] unused, float[3,4] z) => (float[2,4] y)
        { d = Dropout(x)  p = MatMul(d, z)  y = Mul(p, w) }""",
        w=(4,),
    )
    shapes = {"z": (3, 4), "w": 4, "unused": 5, "x": (2, 3)}
    inputs = {name: np.ones(shape, "f") for name, shape in shapes.items()} if is_given else None
    report = layoutopt.tune(
        model, runtime="openvino", budget=0.01, timeout=60, inputs=inputs
    ).report
    assert report.candidates[0].figure > 0

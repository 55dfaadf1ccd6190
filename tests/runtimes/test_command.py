"""A command of the user's gives a number, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from layoutopt.errors import RunError
from layoutopt.runtimes.command import Command
from layoutopt.runtimes.runtime import Job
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
    assert Command(python(f"{CHILDREN}print(7)"), None).cost(Job(Path())) == 7
    eventually(all_have_ended)


@needs_linux
def test_no_child_outlives_a_command_that_times_out():
    class Late(Job):
        timeout = property(lambda _: eventually(Path("pids").exists) or 0.01, lambda *_: None)

    with pytest.raises(RunError, match="timed out"):
        Command(python(f"{CHILDREN}time.sleep(600)")).cost(Late(Path()))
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
    monkeypatch.setattr("layoutopt.runtimes.command._BLOCK", 1 << 12)
    code = """import sys
print("cost: 4, cost: 5"); print("3 ms", file=sys.stderr)
for stream in sys.stdout, sys.stderr: print("log\\n" * 250_000, "." * 1_000_000, file=stream)
print(7, "\\n" * 100_000)"""
    command = Command(python(code), pattern)
    tracemalloc.start()
    found = command.cost(Job(Path()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == figure
    assert peak < 500_000


@pytest.mark.parametrize("pattern", [None, r"(\d+)$"])
def test_a_number_is_read_whole_wherever_a_block_ends(monkeypatch, pattern):
    monkeypatch.setattr("layoutopt.runtimes.command._BLOCK", 8)
    for length in range(8):
        code = f"print('.' * {length}); print(' ' * 9, 123456)"
        assert Command(python(code), pattern).cost(Job(Path())) == 123456

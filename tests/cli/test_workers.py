"""What a signal to a worker, or to the command, does to a run on several models."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from files.samples import sandwich, store
from layoutopt.cli import batch
from layoutopt.cli.main import main
from processes import eventually, has_ended, needs_linux

pytestmark = needs_linux

# The command, with two workers that each stop for good just before they rename their result.
STALLED = """
import multiprocessing, os, time
from layoutopt.cli.main import console

def stall(*_):
    os.mkdir(f"pids/{os.getpid()}")
    time.sleep(600)

multiprocessing.set_start_method("fork")
os.replace, os.cpu_count = stall, lambda: 2
console()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    for name in "abcd":
        store(sandwich(), f"in/{name}.onnx")


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_killed_worker_fails_its_one_file_and_none_is_run_twice(monkeypatch, capfd, name):
    attempt = batch.optimize_file

    def dying(args, path, *rest):
        with open("log", "a") as log:
            print(path, file=log)
        if path == "in/b.onnx":
            signal.raise_signal(getattr(signal, name))
        return attempt(args, path, *rest)

    monkeypatch.setattr(batch, "optimize_file", dying)
    monkeypatch.setattr(batch, "Process", multiprocessing.get_context("fork").Process)
    assert main(["in", "-o", "out", "--json"]) == 2
    out, err = capfd.readouterr()
    assert [each["exit_code"] for each in json.loads(out)["models"]] == [0, 2, 0, 0]
    assert err == "layoutopt: error: in/b.onnx: its process was killed, perhaps for memory\n"
    assert sorted(Path("log").read_text().split()) == [f"in/{each}.onnx" for each in "abcd"]
    assert sorted(os.listdir("out")) == ["a.onnx", "c.onnx", "d.onnx"]


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGKILL", -9)])
def test_the_workers_end_with_the_command_and_write_nothing_more(name, code):
    os.mkdir("pids")
    words = [sys.executable, "-c", STALLED, "in", "-o", "out"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as command:
        eventually(lambda: len(os.listdir("pids")) == 2)
        command.send_signal(getattr(signal, name))
        assert "Traceback" not in command.communicate(timeout=60)[1]
    assert command.returncode == code
    eventually(lambda: all(map(has_ended, os.listdir("pids"))))
    assert os.listdir("out") == []


def test_workers_that_start_afresh_do_the_same(monkeypatch):
    monkeypatch.setattr(batch, "Process", multiprocessing.get_context("spawn").Process)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    assert main(["in", "-o", "out"]) == 0
    assert len(os.listdir("out")) == 4

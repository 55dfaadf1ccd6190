import json
import os
import subprocess
import sys

import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import helper, numpy_helper

import layoutopt
from files.samples import NCHW, NHWC, info, model_of, run, sandwich, snapshot, store
from layoutopt import optimizer
from layoutopt.cli.main import main


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return store(sandwich(), tmp_path / "m.onnx")


def command(*words, python=(), **keywords):
    keywords.setdefault("stdout", subprocess.PIPE)
    line = [sys.executable, *python, "-m", "layoutopt", *words]
    return subprocess.run(line, stderr=subprocess.PIPE, **keywords)


def test_the_main_job(capsys):
    assert main(["m.onnx", "-o", "out.onnx"]) == 0
    out, err = capsys.readouterr()
    assert [line.split() for line in out.splitlines()] == [
        ["before", "after"],
        ["Transposes", "2", "0"],
        ["Nodes", "4", "2"],
        ["Bytes", "transposed", "12.2", "KiB", "0", "B"],
        ["wrote", "out.onnx"],
    ]
    assert err == ""
    assert_array_equal(run("out.onnx"), run("m.onnx"))


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("a b/é.onnx", "a b/é.opt.onnx"),
        ("a b/NET.ONNX", "a b/NET.opt.onnx"),
        ("a b/net", "a b/net.opt.onnx"),
        ("a b/net.v1.5", "a b/net.v1.5.opt.onnx"),
        ("a b/net.json", "a b/net.opt.onnx"),
    ],
)
def test_the_default_output_lies_beside_the_input(tmp_path, capsys, name, output):
    (tmp_path / "a b").mkdir()
    store(sandwich(), name)
    assert main([name, "--quiet"]) == 0
    assert capsys.readouterr() == ("", "")
    assert_array_equal(run(output), run("m.onnx"))


def test_a_dry_run_prints_json_and_writes_nothing(tmp_path, capsys):
    assert main(["m.onnx", "--dry-run", "--json"]) == 0
    nothing = {"output": None, "data_file": None, "check": None, "profile": None}
    want = {**layoutopt.optimize("m.onnx").report.to_dict(), **nothing}
    assert json.loads(capsys.readouterr().out) == want
    assert list(snapshot(tmp_path)) == ["m.onnx"]


def test_json_names_the_files_and_holds_the_check(capsys):
    store(sandwich(), "e.onnx", "w.bin")
    assert main(["e.onnx", "--json", "--check"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["output"], data["data_file"]) == ("e.opt.onnx", "e.opt.onnx.data")
    assert data["check"]["status"] == "equal"


def test_a_check_that_fails_writes_nothing(tmp_path, monkeypatch, capsys):
    wrong = layoutopt.optimize(sandwich(seed=1))
    monkeypatch.setattr(optimizer, "optimize", lambda *_, **__: wrong)
    before = snapshot(tmp_path)
    assert main(["m.onnx", "-o", "m.onnx", "--check", "--report", "report.html"]) == 1
    assert "nothing was written" in capsys.readouterr().err
    assert snapshot(tmp_path) == before
    assert main(["m.onnx", "-o", "-", "--check"]) == 1
    assert capsys.readouterr().out == ""


def test_the_report_shows_the_input_that_was_replaced(tmp_path):
    assert main(["m.onnx", "-o", "m.onnx", "--report", "report.html"]) == 0
    assert "to_last" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert layoutopt.count_transposes("m.onnx") == 0


@pytest.mark.parametrize("report", ["m.onnx", "weights.bin", "out.onnx", "out.onnx.data"])
def test_the_report_overwrites_no_model_and_no_weights(tmp_path, capsys, report):
    store(sandwich(), tmp_path / "m.onnx", "weights.bin")
    before = snapshot(tmp_path)
    assert main(["m.onnx", "-o", "out.onnx", "--report", report]) == 2
    assert report in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_max_transposes_sets_the_exit_code_but_the_model_is_written(capsys):
    assert main(["m.onnx", "--dry-run", "--max-transposes", "0"]) == 0
    assert main(["m.onnx", "--exclude-op", "Add", "--max-transposes", "1"]) == 1
    assert "Transposes left: 2" in capsys.readouterr().err
    assert layoutopt.count_transposes("m.opt.onnx") == 2


def test_a_warning_goes_to_stderr_even_when_quiet(capsys):
    assert main(["m.onnx", "--quiet", "--exclude", "nosuch/"]) == 0
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("layoutopt: warning: ")
    assert "nosuch/" in err


def test_channels_first_may_come_before_the_model():
    nodes = [
        helper.make_node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]),
        helper.make_node("MaxPool", ["a"], ["y"], kernel_shape=[1, 1]),
    ]
    store(model_of(nodes, [info("x", NHWC)], [info("y", NCHW)]), "m.onnx")
    assert main(["--channels-first", "m.onnx"]) == 0
    assert run("m.opt.onnx").shape == tuple(NCHW)
    assert layoutopt.count_transposes("m.opt.onnx") == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no model"),
        (["gone.onnx"], "gone.onnx"),
        (["m.onnx", "--nonsense"], "--nonsense"),
        (["m.onnx", "-o", "no/out.onnx"], "does not exist"),
        (["m.onnx", "-o", ""], "folder"),
        (["m.onnx", "--report", "m.onnx"], "would overwrite"),
        (["m.onnx", "--report", "no/report.html"], "does not exist"),
        (["m.onnx", "--skip-rewrite", "nosuch"], "layer-norm"),
        (["m.onnx", "--input-shape", "x:1,-3"], "whole numbers"),
        (["m.onnx", "--rtol", "0.1"], "needs --check"),
        (["new\nline\x1b[2J.onnx"], r"new\nline\x1b[2J"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, capsys, words, cause):
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert list(snapshot(tmp_path)) == ["m.onnx"]


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [(KeyError("k"), 70, "please report"), (KeyboardInterrupt(), 130, "interrupted")],
)
def test_a_crash_or_ctrl_c_while_writing_leaves_no_file(
    tmp_path, monkeypatch, capsys, error, code, words
):
    def fail(*_):
        raise error

    monkeypatch.setattr(os, "replace", fail)
    assert main(["m.onnx"]) == code
    assert words in capsys.readouterr().err
    assert list(snapshot(tmp_path)) == ["m.onnx"]


def test_a_pipe_carries_the_model_alone(model):
    done = command("-", "--check", input=model.read_bytes())
    assert done.returncode == 0
    assert done.stdout == layoutopt.optimize(model).model.SerializeToString()
    assert b"Transposes" in done.stderr


def test_external_data_is_inlined_for_a_pipe(capsysbinary):
    assert main([str(store(sandwich(), "e.onnx", "w.bin")), "-o", "-", "-q"]) == 0
    piped = onnx.load_from_string(capsysbinary.readouterr().out)
    assert all(numpy_helper.to_array(tensor).size for tensor in piped.graph.initializer)
    assert_array_equal(run(piped), run("m.onnx"))


def test_a_reader_that_has_gone_ends_the_command_silently():
    reading, writing = os.pipe()
    os.close(reading)
    done = command("m.onnx", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("words", "shows", "unneeded"),
    [
        (["--help"], "examples:", {"onnx", "networkx", "numpy", "rich"}),
        (["--version"], layoutopt.__version__, {"onnx", "networkx", "numpy", "rich"}),
        (["m.onnx"], "Transposes", {"rich", "onnxruntime"}),
    ],
)
def test_only_what_is_needed_is_imported(words, shows, unneeded):
    done = command(*words, python=["-X", "importtime"], text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert shows in done.stdout
    assert "argparse" in imported
    assert not imported & unneeded

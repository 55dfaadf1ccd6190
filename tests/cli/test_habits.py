"""What the commands have in common, and argument orders that people type."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import layoutopt
from files.samples import sandwich, store
from layoutopt.cli.main import main
from layoutopt.target.loader import load_target

EXPORT = Path(__file__).parents[2] / "fixtures" / "exports" / "tf2onnx_raw.onnx"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layoutopt.optimize(store(sandwich(), "a.onnx")).save("b.onnx")
    np.save("x.npy", np.array([-1.0, -1e-4, 1.0, 2.0]))


@pytest.fixture
def printed(capsys):
    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "line",
    [
        *("a.onnx", "check a.onnx b.onnx", "explain a.onnx", "probe a.onnx", "stats x.npy"),
        *("summary a.onnx", "summary a.onnx b.onnx"),
    ],
)
def test_all_json_has_a_format_version(printed, line):
    assert json.loads(printed(f"{line} --json"))["format_version"] == 1


@pytest.mark.parametrize(
    "words", ["a.onnx b.onnx --csv", "--csv a.onnx b.onnx", "a.onnx --csv b.onnx"]
)
def test_csv_may_stand_anywhere_among_two_models(printed, words):
    assert printed(f"summary {words}") == layoutopt.summary("a.onnx", "b.onnx").to_csv()


def test_flags_may_stand_between_paths(printed):
    pair = json.loads(printed("summary a.onnx --json b.onnx"))
    assert (pair["before"]["transposes"], pair["after"]["transposes"]) == (2, 0)
    assert json.loads(printed("stats x.npy --json x.npy"))["batches"] == 2


def test_two_models_may_follow_one_flag(printed):
    figures = json.loads(printed("stats --model a.onnx b.onnx -c 1 --json"))
    assert figures["after"]["y"]["mean"] == figures["tensors"]["y"]["mean"]


def test_a_negative_number_may_have_an_exponent(printed):
    figures = json.loads(printed("stats x.npy --off-value -1e-3 --json"))
    assert figures["tensors"]["0"]["active"] == 0.75


@pytest.mark.parametrize("line", ["a.onnx out.onnx", "--json check a.onnx b.onnx"])
def test_a_word_too_many_gets_advice(capsys, line):
    assert main(line.split()) == 2
    assert "a command comes first, and the output follows -o" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("e.onnx --dry-run --report r.html", ["r.html"]),
        ("probe e.onnx", ["e.probed.onnx", "e.probed.onnx.data"]),
        ("summary e.onnx --csv t.csv", ["t.csv"]),
    ],
)
def test_every_file_that_is_written_is_named(printed, line, files):
    store(sandwich(), "e.onnx", "e.bin")
    assert printed(line).splitlines()[-1] == f"wrote {' and '.join(files)}"
    assert all(Path(name).stat().st_size for name in files)


def test_a_checks_warnings_go_to_stderr(capsys):
    model = sandwich()
    model.graph.output.add(name="c")
    onnx.save(model, "more.onnx")
    assert main(["check", "a.onnx", "more.onnx"]) == 0
    out, err = capsys.readouterr()
    assert "not compared" in err
    assert "not compared" not in out


def test_a_model_whose_shape_constants_are_external_can_be_checked():
    onnx.save(onnx.load(EXPORT), "e.onnx", save_as_external_data=True, size_threshold=0)
    assert main(["e.onnx", "--check"]) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_streams_do_no_harm():
    subprocess.run(["sh", "-c", '"$0" -m layoutopt a.onnx >&- 2>&-', sys.executable], check=True)
    assert Path("a.opt.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_the_figures_fit_a_narrow_terminal(printed, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "30")
    monkeypatch.setenv("NO_COLOR", "1")
    text = printed("a.onnx --dry-run")
    assert "12.2 KiB" in text
    assert max(map(len, text.splitlines())) <= 30


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_a_printed_target_is_toml_in_any_locale(monkeypatch, encoding):
    Path("mine.toml").write_text('description = "Zoë 芯"', encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding=encoding))
    assert main(["targets", "mine.toml"]) == 0
    Path("again.toml").write_bytes(sys.stdout.buffer.getvalue())
    assert load_target("again.toml").description == "Zoë 芯"

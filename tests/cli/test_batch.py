import json
import shutil
from pathlib import Path

import onnx
import pytest

import layoutopt
from files.samples import sandwich, store
from layoutopt.cli.main import main
from models import parse

EXPORT = Path(__file__).parents[2] / "fixtures/exports/tf2onnx_raw.onnx"


@pytest.fixture(autouse=True)
def pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/int8").mkdir(parents=True)
    store(sandwich(), "in/encoder.onnx")
    shutil.copy(EXPORT, "in/int8/encoder.onnx")


def models(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*.onnx"))


def test_a_folder_is_mirrored_and_a_bad_file_stops_no_other(capsys):
    Path("in/bad.onnx").write_text("<html>")
    assert main(["in", "-o", "out", "--check"]) == 2
    out, err = capsys.readouterr()
    assert models("out") == ["encoder.onnx", "int8/encoder.onnx"]
    assert layoutopt.count_transposes("out/encoder.onnx") == 0
    assert [line.split()[:2] for line in out.splitlines()[1:3]] == [
        ["in/bad.onnx", "failed"],
        ["in/encoder.onnx", "2"],
    ]
    assert "in/bad.onnx: it is a web page" in err


@pytest.mark.parametrize("output", [[], ["-o", "in/out"]])
def test_a_second_run_does_not_take_the_results_of_the_first(capsys, output):
    for _ in range(2):
        assert main(["in", *output, "--json"]) == 0
        done = json.loads(capsys.readouterr().out)["models"]
        assert [each["input"] for each in done] == ["in/encoder.onnx", "in/int8/encoder.onnx"]
    assert len(models("in")) == 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("in/encoder.onnx in/int8/encoder.onnx -o out", "several models would be written to"),
        ("in/int8 in/encoder.onnx -o in", "several models would be written to"),
        ("in -o out.onnx", "-o names a folder"),
        ("in --report r.html", "--report draws one model"),
        ("in -o out --target qn", "the nearest is 'qnn'"),
        ("in/encoder.onnx out.onnx", "the output follows -o"),
        ("in --fail-if-improvable -o out", "cannot be used with -o"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(capsys, words, cause):
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err
    assert len(models(".")) == 2


@pytest.mark.parametrize("flags", [[], ["--rewrite-ops"], ["--target", "webgpu"]])
def test_the_gate_fails_until_the_files_are_optimized(flags):
    assert main(["in/encoder.onnx", "--fail-if-improvable", *flags]) == 1
    assert main(["in", "--fail-if-improvable", *flags]) == 1
    assert len(models(".")) == 2
    assert main(["in", "-o", "out", *flags]) == 0
    assert main(["out", "--fail-if-improvable", *flags]) == 0


def test_with_a_target_the_limit_counts_what_it_executes():
    path = "in/int8/encoder.onnx"
    report = layoutopt.optimize(path, target="tflite").report
    assert report.transposes_run < report.after.transposes
    words = [path, "--dry-run", "--max-transposes", str(report.transposes_run)]
    assert main([*words, "--target", "tflite"]) == 0
    assert main([*words[:-1], str(report.transposes_run - 1), "--target", "tflite"]) == 1


def test_a_printed_target_plans_as_the_built_in_one_does(capsys):
    assert main(["targets", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["targets"]
    assert all(each["measured_with"] for each in listed)
    assert main(["targets", "qnn"]) == 0
    Path("mine.toml").write_text(capsys.readouterr().out)
    mine, built_in = (layoutopt.optimize(EXPORT, target=each) for each in ("mine.toml", "qnn"))
    assert mine.model == built_in.model


def test_a_dim_is_pinned_in_the_models_that_have_it(capsys):
    store(parse("(float[seq,3] x) => (float[seq,3] y) { y = Relu(x) }"), "in/decoder.onnx")
    assert main(["in", "-o", "out", "--dim", "seq=7"]) == 0
    assert "in/encoder.onnx: it has no dim 'seq'" in capsys.readouterr().err
    (pinned,) = onnx.load("out/decoder.onnx").graph.input
    assert pinned.type.tensor_type.shape.dim[0].dim_value == 7


@pytest.mark.parametrize("quiet", [[], ["-q"]])
def test_a_single_model_must_have_the_dim(quiet):
    assert main(["in/encoder.onnx", "-o", "out.onnx", "--dim", "seq=7", *quiet]) == 2
    assert not Path("out.onnx").exists()


def test_what_leaves_the_accelerator_is_told_for_each_model(capsys):
    Path("npu.toml").write_text("cpu_ops = ['Add']")
    assert main(["in", "--dry-run", "--target", "npu.toml"]) == 0
    assert "in/encoder.onnx: off the accelerator: 1 Add" in capsys.readouterr().out

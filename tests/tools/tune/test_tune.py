import json
import random
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import layoutopt
from layoutopt.cli.main import main
from layoutopt.tools.tune import tuner
from models import parse

EXPORT = Path(__file__).parents[3] / "fixtures/exports/tf2onnx_raw.onnx"
COUNT = "count = open(sys.argv[1], 'rb').read().count(b'\\x22\\x09Transpose')"


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """With a field out of order at its end, so that a model written anew has other bytes."""
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(
        EXPORT.read_bytes() + onnx.ModelProto(doc_string="a").SerializeToString()
    )


def script(*lines):
    Path("a b.py").write_text("\n".join(("import os, sys, time", COUNT, *lines)))
    return f"{shlex.quote(sys.executable)} -S 'a b.py' {{model}}"


def tune(*words):
    return main(["tune", "m.onnx", "-o", "best.onnx", *words])


def test_counting_finds_the_lowest_count_and_its_settings_give_the_same_file(capsys):
    assert tune("--run", script("print('log'); print(count)"), "--save-target", "t.toml") == 0
    lowest = layoutopt.optimize("m.onnx", rewrite_ops=True).report.after.transposes
    assert layoutopt.count_transposes("best.onnx") <= lowest
    assert lowest < layoutopt.optimize("m.onnx").report.after.transposes
    assert "its outputs are equal" in capsys.readouterr().out
    assert layoutopt.optimize("m.onnx", target="t.toml").model == onnx.load("best.onnx")


def test_an_original_that_wins_comes_back_byte_for_byte(capsys):
    command = script("print(f'cost: {-count} cycles, 7 ms')")
    assert (
        tune("--run", command, "--pattern", r"cost: (\S+)", "--json", "--save-target", "t.toml")
        == 0
    )
    assert Path("best.onnx").read_bytes() == Path("m.onnx").read_bytes()
    data = json.loads(capsys.readouterr().out)
    assert (data["best"], data["target_file"]) == ("original", None)
    assert {each["runs"] for each in data["candidates"]} == {1}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sys.exit('no licence')", "exited with 1: no licence"),
        ("print('done')", "not a number: 'done'"),
        ("print('nan')", "the figure is nan"),
        ("os.kill(os.getpid(), 9)", "crashed"),
        ("time.sleep(60)", "timed out"),
    ],
)
def test_a_command_that_always_fails_is_named_and_nothing_is_written(capsys, line, cause):
    timeout = "0.2" if "sleep" in line else "60"
    assert tune("--run", script(line), "--timeout", timeout, "--target", "fewest") == 3
    assert cause in capsys.readouterr().err
    assert not Path("best.onnx").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--run", "echo 1"], "must hold {model}"),
        (["--run", "./nowhere {model}"], "cannot run './nowhere'"),
        (["--run", "echo '{model}"], "no closing quotation"),
        (["--run", "echo {model}", "--pattern", "("], "no regular expression"),
        (["--runtime", "onnxruntime", "--budget", "0"], "positive number of seconds"),
        (["--runtime", "onnxruntime", "--save-target", "m.onnx"], "would overwrite the model"),
        ([], "exactly one of --runtime, --run"),
    ],
)
def test_bad_usage_names_its_cause(capsys, words, cause):
    assert tune(*words) == 2
    assert cause in capsys.readouterr().err


def test_a_candidate_that_fails_just_loses_and_equal_files_are_entered_once():
    contents = {}

    def measure(path):
        contents[path] = path.read_bytes()
        return -1 / (layoutopt.count_transposes(path) - 1)

    tuned = layoutopt.tune("m.onnx", measure=measure)
    assert layoutopt.count_transposes(tuned.model) == 2
    assert any("ZeroDivisionError" in (each.error or "") for each in tuned.report.candidates)
    assert len(set(contents.values())) == len(contents) > 2


@pytest.mark.parametrize(("gain", "original_wins"), [(0, True), (5, False)])
def test_a_win_must_exceed_the_noise(gain, original_wins):
    rng, before = random.Random(0), layoutopt.count_transposes("m.onnx")

    def measure(path):
        return rng.gauss(100, 1) - gain * (layoutopt.count_transposes(path) < before)

    report = layoutopt.tune("m.onnx", measure=measure, check=False).report
    assert (report.best == "original") == original_wins


def test_an_interrupt_keeps_the_best_so_far():
    def measure(path):
        if (count := layoutopt.count_transposes(path)) == 1:
            raise KeyboardInterrupt
        return count

    report = layoutopt.tune("m.onnx", measure=measure).report
    assert (report.best, report.stopped, report.checked) == ("portable", "interrupted", True)


def test_a_winner_with_other_outputs_is_refused(monkeypatch):
    def spoiled(loaded, **keywords):
        model = layoutopt.optimize(loaded).model
        output = model.graph.output[0].name
        next(node for node in model.graph.node if output in node.output).output[0] = "right"
        model.graph.node.append(onnx.helper.make_node("Neg", ["right"], [output]))
        return layoutopt.optimize(model, rewrite_ops=True)

    monkeypatch.setattr(tuner, "optimize", spoiled)
    report = layoutopt.tune("m.onnx", measure=layoutopt.count_transposes, target="mnn").report
    assert report.best == "original"
    assert "the check did not pass (differs)" in report.warnings[0]


def test_latency_is_measured_in_a_runtime():
    tuned = layoutopt.tune("m.onnx", runtime="onnxruntime", budget=1)
    assert tuned.report.candidates[0].figure > 0
    assert layoutopt.check("m.onnx", tuned.model)


def test_saved_settings_hold_the_limits_that_were_given():
    limits = {"max_rank": 4, "skip_rewrite": "first-conv"}
    tuned = layoutopt.tune("m.onnx", measure=layoutopt.count_transposes, target="mnn", **limits)
    assert tuned.save_target("t.toml")
    assert layoutopt.optimize("m.onnx", target="t.toml").model == tuned.model


def test_an_original_that_wins_has_its_opset_raised_and_says_that_its_ranks_stay():
    tuned = layoutopt.tune("m.onnx", measure=lambda _: 1, budget=0.01, opset=18, max_rank=4)
    assert tuned.model.opset_import[0].version == 18
    assert tuned.report.warnings == ("the original won, so its ranks were not lowered",)


@pytest.mark.parametrize("failures", [1, 2])
def test_the_original_gets_a_second_try_and_a_warning_after_that(failures):
    calls = []

    def measure(path):
        calls.append(path)
        if len(calls) <= failures:
            raise TimeoutError("cold")
        return -layoutopt.count_transposes(path)

    report = layoutopt.tune("m.onnx", measure=measure, target="portable").report
    assert (report.best == "original") == (failures == 1)
    assert any("not compared with the original" in w for w in report.warnings) == (failures == 2)


def test_a_plan_whose_check_is_interrupted_does_not_win(monkeypatch):
    def interrupted(*models, **keywords):
        raise KeyboardInterrupt

    monkeypatch.setattr(tuner, "check_models", interrupted)
    report = layoutopt.tune("m.onnx", measure=layoutopt.count_transposes, target="mnn").report
    assert (report.best, report.stopped) == ("original", "interrupted")


@pytest.mark.parametrize("original_wins", [False, True])
def test_the_notes_of_the_plan_that_is_written_are_passed_on(original_wins):
    def measure(path):
        return 1 if original_wins else layoutopt.count_transposes(path)

    flags = {"channels_first": True, "keep": "nothing", "target": "portable"}
    plan = layoutopt.optimize("m.onnx", **flags).report
    report = layoutopt.tune("m.onnx", measure=measure, check=False, **flags).report
    assert (report.best == "original") == original_wins
    assert report.interface == plan.interface != ()
    assert str(plan.interface[0]) in str(report)
    assert ("no tensor to keep is named 'nothing'" in report.warnings) != original_wins


@pytest.mark.parametrize("failing_call", [1, 3])
def test_a_failed_measurement_of_a_model_that_stays_in_the_search_is_reported(failing_call):
    calls = []

    def measure(path):
        calls.append(path)
        if len(calls) == failing_call:
            raise OSError("the board is busy")
        return layoutopt.count_transposes(path)

    report = layoutopt.tune("m.onnx", measure=measure, target="portable", check=False).report
    assert report.warnings[0] == "a measurement of original failed: the board is busy"
    undecided = report.candidates[1].error == "its comparison with original failed"
    assert undecided == (failing_call == 3)


@pytest.mark.parametrize("statement", [{}, {"distinct_dims": False}, {"distinct_dims": True}])
def test_no_plan_is_told_anything_about_dim_names_that_the_user_did_not_say(monkeypatch, statement):
    told = []

    def watched(model, **keywords):
        told.append({name: keywords[name] for name in keywords if name == "distinct_dims"})
        return layoutopt.optimize(model, **keywords)

    monkeypatch.setattr(tuner, "optimize", watched)
    model = parse("(float[n,3] a, float[n,3] b) => (float[n,3] y) { y = Add(a, b) }")
    layoutopt.tune(model, measure=layoutopt.count_transposes, **statement)
    assert len(told) > 1
    assert all(each == statement for each in told)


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

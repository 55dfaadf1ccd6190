"""`calibrate` learns a toolchain from its answers alone."""

import shlex
import sys
from itertools import count

import onnx
import pytest

import layoutopt
from layoutopt.cli.main import main
from layoutopt.runtimes.command import Command
from layoutopt.runtimes.process import Refusal
from layoutopt.target.loader import load_target
from layoutopt.tools.calibrate import calibrator
from layoutopt.tools.calibrate.asking import OutOfTime
from layoutopt.tools.calibrate.probes import cost_probes
from models import ops, optimized, parse, signed, target_file
from tools import stand_in

RUN = shlex.join([sys.executable, stand_in.__file__, "{model}"])


def calibrated(cost, passes=2):
    """Asks `cost` in place of a command, which would take a process for each probe."""

    def ask(command, job):
        try:
            return cost(onnx.load(job.model))
        except ValueError as error:
            raise Refusal(command.name, "failed", f": {error}") from None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Command, "cost", ask)
        patch.setattr(calibrator, "cost_probes", lambda: cost_probes()[:passes])
        return layoutopt.calibrate(run=RUN)


@pytest.fixture(scope="module")
def found():
    return calibrated(stand_in.cost)


def test_it_finds_the_limits(found):
    assert found._target.max_rank == 4
    assert found._target.axes == {"Softmax": (-1,)}
    assert found._target.kernel_layout == "channels-first"
    assert not found.unmeasured


def test_it_finds_the_rates_and_says_how_well_they_predict(found):
    rates = found._target.rates
    for name, real in ("conv", stand_in.PER_CONV_PRODUCT), ("dense", stand_in.PER_MATMUL_PRODUCT):
        assert rates[f"{name}_product"] == pytest.approx(real / stand_in.PER_MOVED_BYTE, rel=0.15)
    assert found._target.margin < 0.03
    assert any("predicts half within" in line for line in found.notes())


def test_it_uses_only_the_forms_that_paid_and_lifts_no_prohibition(found):
    assert "matmul-to-conv" in found._target.rewrites
    assert "conv-to-matmul" not in found._target.rewrites
    assert all(map(found._target.forbids, ["prelu-channels-last", "batch-axis-moved"]))


def test_its_file_plans_as_well_as_one_written_from_the_real_costs(found, tmp_path):
    text = """(float[2,24,10,14] x) => (float[2,10,14,24] y) {
        a = Conv <group = 24, pads = [1, 1, 1, 1]> (x, d)
        b = TO_LAST (a)
        c = MatMul (b, w1)
        e = Sigmoid (c)
        f = MatMul (e, w2)
        y = Softmax (f)
    }"""
    model = parse(text, d=signed(24, 1, 3, 3), w1=signed(24, 96), w2=signed(96, 24))
    by_hand = """format_version = 2
        objective = "cost"
        rewrites = ["matmul-to-conv"]
        refuses = [{ op = "Softmax", axes = [-1] }]
        [rates]
        transpose_byte = 5
        conv_product = 0.02
        dense_product = 0.3"""
    found.save(tmp_path / "found.toml")
    learned, known = (
        optimized(model, target=path).model
        for path in (tmp_path / "found.toml", target_file(tmp_path, by_hand))
    )
    assert "MatMul" not in ops(learned)
    assert stand_in.cost(learned) == stand_in.cost(known) < 0.5 * stand_in.cost(model)


def test_costs_that_nothing_explains_leave_the_careful_target():
    calls = count()
    found = calibrated(lambda _: 2.0 ** (next(calls) * 7 % 5), passes=1)
    assert found._target.objective == "count"
    assert found._target.traits == load_target("portable").traits
    assert any("no fit explains" in line for line in found.notes())


def test_a_cost_that_never_changes_leaves_the_careful_target():
    found = calibrated(lambda _: 7.0, passes=1)
    assert found._target.objective == "count"
    assert found.unmeasured == ("the rates, since it gives no costs that differ",)


def test_a_command_that_never_answers_writes_nothing(tmp_path, capsys):
    run = shlex.join([sys.executable, "-c", "import time; time.sleep(60)", "{model}"])
    assert main(["calibrate", "--run", run, "--budget", "0.2", "-o", str(tmp_path / "a")]) == 3
    assert "the budget ran out" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


def test_a_short_budget_writes_the_careful_target_and_says_so(tmp_path, capsys, monkeypatch):
    def ask(command, job):
        if next(calls) > 3:
            raise OutOfTime
        return 1.0

    path, calls = tmp_path / "npu.toml", count()
    monkeypatch.setattr(Command, "cost", ask)
    assert main(["calibrate", "--run", RUN, "-o", str(path)]) == 0
    assert "not measured: the rates" in capsys.readouterr().out
    assert load_target(path).traits == load_target("portable").traits


def test_a_command_that_always_fails_writes_nothing(tmp_path, capsys):
    run = shlex.join([sys.executable, "-c", "raise SystemExit('no board')", "{model}"])
    assert main(["calibrate", "--run", run, "-o", str(tmp_path / "npu.toml")]) == 3
    assert "no board" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    "keywords", [{}, {"run": RUN, "runtime": "onnxruntime"}, {"run": RUN, "budget": 0}]
)
def test_bad_options(keywords):
    with pytest.raises(layoutopt.OptionError):
        layoutopt.calibrate(**keywords)

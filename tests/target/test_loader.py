"""Target files: what they can say, and what a mistake in one is answered with."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from layoutopt import OptionError
from layoutopt.cli.main import main
from layoutopt.target.loader import builtin_names, load_target, target_text
from layoutopt.target.model import FORBIDDEN, Refusal, Target
from models import target_file

VERSION_1 = Path(__file__).with_name("version_1.toml")
PUSHED = "elementwise Concat Pad ReduceMax ReduceMean ReduceSum Slice Softmax Split"


def test_a_file_of_the_first_format_keeps_its_meaning():
    """Users keep such files, so this one is never edited."""
    assert load_target(VERSION_1) == Target(
        name="version_1",
        description="An imaginary NPU, for the café's camera.",
        measured_with="its manual",
        consumer="Acme",
        objective="cost",
        kernel_layout="channels-last",
        kernel_ops=("Conv", "MaxPool"),
        pushes_through=tuple(PUSHED.split()),
        max_rank=4,
        rewrites=("fuse-norm", "swap-matmul"),
        absorbs=("matmul-operand",),
        mishandles=("prelu-channels-last",),
        refuses=(
            Refusal("Erf"),
            Refusal("com.acme.Odd"),
            Refusal("Transpose", perm=(1, 0, 2, 3)),
            Refusal("Softmax", axes=(-1,)),
            Refusal("Concat", axes=(1,)),
            Refusal("com.acme.Odd", axes=(0, 2)),
        ),
        rates={"transpose": 512, "transpose_byte": 1, "reshape": 64, "reshape_byte": 0.25},
        traits={"layer-moved": 0.5, "batch-axis-moved": FORBIDDEN, "separate-bias": 0},
    )


def test_the_first_formats_tiny_prices_and_switches_keep_their_meaning(tmp_path):
    text = """[traits]\nweight-on-left = 0.0007\nscattering-transpose = 2.0003\nswap-matmul = 'free'
        bare-quantized-gemm = 'free'\nrecurrent-transpose-merged = 'forbidden'"""
    found = load_target(target_file(tmp_path, text))
    names = "weight-on-left", "scattering-transpose", "swap-matmul"
    assert [(found.price(n), found.drawbacks[n]) for n in names] == [(0, 7), (2, 3), (0, 0)]
    assert set(load_target("portable").workarounds) - set(found.workarounds) == {
        "shield-quantized-gemm"
    }


@pytest.mark.parametrize("source", [*builtin_names(), VERSION_1], ids=lambda each: Path(each).stem)
def test_a_printed_target_reads_back_the_same(tmp_path, source):
    target = load_target(source)
    assert target.description and target.measured_with
    assert load_target(target_file(tmp_path, target_text(target), target.name)) == target


def test_any_text_survives_printing(tmp_path):
    refuses = Refusal("my.Öp\U0001f600", axes=(1,)), Refusal(constant=0, wrong=True)
    target = Target("npu", description='"a\\b"\n\t\x7f \U0001f600', refuses=refuses)
    assert load_target(target_file(tmp_path, target_text(target))) == target


def test_what_the_command_prints_reads_back_the_same(tmp_path, capsys):
    path = target_file(tmp_path, 'description = "a\xa0b\u2028c"')
    expected = load_target(path)
    assert main(["targets", str(path)]) == 0
    assert load_target(target_file(tmp_path, capsys.readouterr().out)) == expected


def test_a_file_starts_from_the_default_target(tmp_path):
    own = {"name": "npu", "description": "", "measured_with": "", "max_rank": 4}
    expected = replace(load_target("portable"), **own)
    assert load_target(target_file(tmp_path, "max_rank = 4")) == expected


def test_tables_add_to_those_of_the_base_and_all_else_replaces(tmp_path):
    target_file(tmp_path, VERSION_1.read_text(encoding="utf-8"), "vendor")
    text = """base = "vendor.toml"
        max_rank = 0
        cpu_ops = ["Tanh"]
        rates.reshape = 7
        traits.batch-axis-moved = 2
        axes.Concat = [3]"""
    target = load_target(target_file(tmp_path, text))
    assert (target.max_rank, target.consumer) == (None, "")
    assert [each.op for each in target.refuses if each == Refusal(each.op)] == ["Tanh"]
    assert (target.rates["transpose"], target.rates["reshape"]) == (512, 7)
    assert (target.price("layer-moved"), target.price("batch-axis-moved")) == (0.5, 2)
    assert (target.axes["Softmax"], target.axes["Concat"]) == ((-1,), (3,))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_windows_saves_it(tmp_path, encoding, newline):
    path = tmp_path / VERSION_1.name
    path.write_text(VERSION_1.read_text(encoding="utf-8"), encoding=encoding, newline=newline)
    assert load_target(path) == load_target(VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_rnak = 4", "no key 'max_rnak'; the nearest is 'max_rank'"),
        ("base = 'qnm'", "no target 'qnm'; the nearest is 'qnn'"),
        ("base = 'npu.toml'", "go round in a circle"),
        ("base = 'gone.toml'", "cannot read .*gone.toml"),
        ("format_version = 3", "format_version is 3"),
        ("format_version = true", "format_version"),
        ("max_rank = '4'", "max_rank must be a whole number"),
        ("max_rank = -1", "max_rank must be a rank"),
        ("kernel_layout = 'channels_last'", "the nearest is 'channels-last'"),
        ("kernel_layout = 'NHWC'", "there is no kernel_layout 'NHWC'"),
        ("rewrites = ['fuse-nrom']", "the nearest is 'fuse-norm'"),
        ("refuses = [{ op = 'erf' }]", "the nearest is 'Erf'"),
        ("refuses = [{ when = 'steps' }]", "the nearest is 'stepped'"),
        ("refuses = [{}]", "needs a key"),
        ("cpu_ops = 'Erf'", "cpu_ops must be a list"),
        ("cpu_ops = ['softmax']", "the nearest is 'Softmax'"),
        ("cpu_ops = ['LRN', 'lstm']", "the nearest is 'LSTM'"),
        ("cpu_perms = [[0, 2, 2]]", "each axis once"),
        ("cpu_perms = [1, 0]", "each entry of cpu_perms must be a list"),
        ("rates.transpos = 1", "the nearest is 'transpose'"),
        ("rates.reshape = nan", "must be a number from 0"),
        ("traits.layer-moved = 'forbiden'", "the nearest is 'forbidden'"),
        ("traits.layer-moved = -1", "must be a number from 0"),
        ("axes.Softmax = -1", "axes.Softmax must be a list"),
        ("[traits]\nmax_rank = 4", r"max_rank belongs above \[traits\]"),
        ("\nmax_rank: 4", "line 2.*'max_rank: 4'"),
        ("max_rank =\xa04", r"'max_rank =\\xa04'"),
        ("cpu_ops = ['Erf'", "end of document"),
        (r'base = "a\u0000.toml"', "null"),
        ("base = '.'", "not a regular file"),
        ("max_rank = 0x1ffffffffffffffff", "max_rank is too large"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, text, message):
    with pytest.raises(OptionError, match=f"npu.toml: .*{message}"):
        load_target(target_file(tmp_path, text))


def test_a_mistake_in_a_base_is_named_with_that_file(tmp_path):
    target_file(tmp_path, "max_rnak = 4", "vendor")
    with pytest.raises(OptionError, match=r"vendor\.toml: .*max_rnak"):
        load_target(target_file(tmp_path, "base = 'vendor.toml'"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("webgl", "the nearest is 'webgpu'"),
        ("QNN", "the nearest is 'qnn'"),
        ("", "no target ''"),
        ("gone.toml", "cannot read gone.toml"),
        (4, "a name or the path"),
    ],
)
def test_a_target_that_is_not_there(source, message):
    with pytest.raises(OptionError, match=message):
        load_target(source)


def test_a_file_that_is_not_utf_8(tmp_path):
    (path := tmp_path / "npu.toml").write_text("max_rank = 4", encoding="utf-16")
    with pytest.raises(OptionError, match="not UTF-8"):
        load_target(path)


def test_a_kernel_layout_needs_its_ops(tmp_path):
    with pytest.raises(OptionError, match="needs kernel_ops"):
        load_target(target_file(tmp_path, "kernel_layout = 'channels-last'"))


@pytest.mark.parametrize("name", ["common", "common.toml"])
def test_a_base_is_relative_to_the_file_that_names_it(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("a/b").mkdir(parents=True)
    Path("a/npu.toml").write_text("base = 'b/vendor'")
    Path("a/b/vendor").write_text(f"base = '{name}'")
    for folder, rank in ((".", 2), ("a", 3), ("a/b", 4)):
        Path(folder, name).write_text(f"max_rank = {rank}")
    assert load_target("a/npu.toml").max_rank == 4
    Path("a/b", name).unlink()
    with pytest.raises(OptionError, match=name):
        load_target("a/npu.toml")


def chain_of_bases(path):
    for index in range(1500):
        target_file(path.parent, f"base = '{index + 1}.toml'", str(index))
    path.symlink_to("0.toml")


UNREADABLE = {
    "folder": Path.mkdir,
    "pipe": lambda path: os.mkfifo(path),
    "device": lambda path: path.symlink_to(os.devnull),
    "looping link": lambda path: path.symlink_to(path.name),
    "binary": lambda path: path.write_bytes(bytes(range(256))),
    "deep list": lambda path: path.write_text("cpu_ops = " + "[" * 5000),
    "long number": lambda path: path.write_text("rates.reshape = " + "9" * 5000),
    "long key": lambda path: path.write_text("k" * 5000 + " = 1"),
    "long name": lambda path: path.write_text(f"base = '{'n' * 5000}'"),
    "long chain": chain_of_bases,
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_file_or_base_is_a_short_error(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    UNREADABLE[kind](Path("odd.toml"))
    for source in ("odd.toml", target_file(Path(), "base = 'odd.toml'")):
        with pytest.raises(OptionError, match=r"odd\.toml") as caught:
            load_target(source)
        assert len(str(caught.value)) < 410

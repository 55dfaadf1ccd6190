import argparse
import inspect

import pytest

import layoutopt
from layoutopt.cli import arguments


def parse(line):
    parser = argparse.ArgumentParser()
    arguments.add_pass_arguments(parser)
    return arguments.pass_arguments(parser.parse_args(line.split()))


def test_every_keyword_of_optimize_has_a_flag():
    keywords = set(inspect.signature(layoutopt.optimize).parameters)
    assert keywords - set(parse("m.onnx")[1]) == {"model", "rules", "progress"}


@pytest.mark.parametrize(
    ("line", "first", "last"),
    [
        ("m.onnx", None, None),
        ("m.onnx --channels-first", True, None),
        ("--channels-first m.onnx", True, None),
        ("--channels-last x y m.onnx", None, ["x", "y"]),
        ("--channels-last m.onnx --channels-first x", ["x"], True),
        ("m.onnx --channels-first x --channels-first y", ["x", "y"], None),
    ],
)
def test_the_model_is_found_among_channel_names(tmp_path, monkeypatch, line, first, last):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").touch()
    path, keywords = parse(line)
    assert (path, keywords["channels_first"], keywords["channels_last"]) == ("m.onnx", first, last)


def test_names_may_hold_colons():
    _, keywords = parse("m --input-shape in:0:1,3 --input-shape s: --permute a::b:0,2,1")
    assert keywords["input_shape"] == {"in:0": (1, 3), "s": ()}
    assert keywords["permute"] == {"a::b": (0, 2, 1)}

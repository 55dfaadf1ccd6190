"""Bytes are counted at one set of inputs, which the report names and `check` feeds."""

import json
import math

import pytest

import layoutopt
from interface.decoders import decoder, merged
from interface.networks import keras_style
from layoutopt import OptionError, optimize
from layoutopt.cli.main import main
from models import parse, tensors

IMAGE = """(float[n,h,w,3] x) => (float[n,3,?,?] y)
    { t = TO_FIRST (x) p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (t)
      u = Transpose <perm = [0, 1, 3, 2]> (p) y = MaxPool <kernel_shape = [1, 1]> (u) }"""


def bytes_moved(model, sizes):
    found = tensors(model, sizes)
    return sum(found[n.output[0]].nbytes for n in model.graph.node if n.op_type == "Transpose")


@pytest.mark.parametrize(
    ("model", "typical", "sizes"),
    [
        (parse(IMAGE), None, {"n": 1, "h": 192, "w": 256}),
        (parse(IMAGE), {"h": 10}, {"n": 1, "h": 10, "w": 192}),
        (parse(IMAGE), {"x": (4, 6, 8, None)}, {"n": 4, "h": 6, "w": 8}),
        (decoder(), None, {"batch": 1, "seq": 1, "past": 447, "total": 448}),
        (decoder(), {"seq": 7, "past": 9}, {"batch": 1, "seq": 7, "past": 9, "total": 16}),
    ],
)
def test_the_bytes_are_those_of_a_run_at_the_sizes_named(model, typical, sizes):
    result = optimize(model, typical=typical)
    assert result.report.before.bytes_transposed == bytes_moved(model, sizes)
    assert result.model.graph.input == model.graph.input
    for info in model.graph.input:
        dims = (dim.dim_value or sizes[dim.dim_param] for dim in info.type.tensor_type.shape.dim)
        assert result.report.typical_shapes[info.name] == tuple(dims)


@pytest.mark.parametrize("model", [keras_style(), decoder(), merged(decoder())])
def test_check_and_profile_feed_the_same_sizes(model):
    result = optimize(model)
    for fed in (
        layoutopt.check(model, result.model).input_shapes[0],
        layoutopt.profile(model, explain=False).input_shapes,
    ):
        assert result.report.typical_shapes.items() <= fed.items()


def test_the_flag(tmp_path, capsys):
    (path := tmp_path / "decoder.onnx").write_bytes(decoder().SerializeToString())
    flags = ["--typical", "seq=3", "--typical", "past*:1,_,20,_"]
    assert main([str(path), "--dry-run", *flags]) == 0
    assert "bytes are for ids [1,3], mask [1,23], past.*.key [1,2,20,5]" in capsys.readouterr().out
    assert main(["explain", str(path), "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["typical_shapes"]["mask"] == [1, 23]


def test_sizes_that_the_data_decide_are_named_and_do_not_multiply():
    report = optimize(
        parse("""(float[n] x, int64[5] shape) => (y) {
            r = Reshape(x, shape) t = Transpose <perm = [1, 3, 0, 4, 2]> (r) y = NonZero(t) }""")
    ).report
    assert report.after.guessed == 1
    assert report.after.bytes_transposed <= 4 * math.prod([128] * 2)
    assert "1 of the Transposes depends on the data" in str(report)
    assert "depends on the data" not in str(optimize(decoder()).report)


@pytest.mark.parametrize("typical", [{"nil": 3}, {"h": -1}, {"h": "big"}, {"x": (1, 2)}, 5])
def test_bad_sizes(typical):
    with pytest.raises(OptionError):
        optimize(parse(IMAGE), typical=typical)

"""What the library's results and errors have in common."""

import json
import pickle
import subprocess
import sys
import warnings

import onnx
import pytest
from numpy.testing import assert_array_equal

import layoutopt
from files.samples import run, sandwich, store
from interface.networks import parse


@pytest.mark.parametrize("make", [layoutopt.optimize, layoutopt.probe])
@pytest.mark.parametrize("form", ["proto", "file", "external"])
def test_edits_to_the_model_are_saved(tmp_path, make, form):
    path = store(sandwich(), tmp_path / "m.onnx", "m.bin" if form == "external" else None)
    result = make(sandwich() if form == "proto" else path)
    result.model.doc_string = "edited"
    result.save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").doc_string == "edited"
    assert_array_equal(run(tmp_path / "out.onnx"), run(path))


@pytest.mark.parametrize("location", [None, "m.bin"])
def test_looking_at_the_model_does_not_change_what_is_saved(tmp_path, location):
    result = layoutopt.optimize(store(sandwich(), tmp_path / "m.onnx", location))
    result.save(tmp_path / "out.onnx")
    first = (tmp_path / "out.onnx").read_bytes()
    assert layoutopt.count_transposes(result.model) == 0
    result.save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").read_bytes() == first


def test_a_later_edit_of_the_argument_does_not_reach_the_probed_model():
    model = sandwich()
    probed = layoutopt.probe(model)
    model.graph.initializer[0].name = "other"
    assert probed.model.graph.initializer[0].name == "w"


@pytest.mark.parametrize(
    "keywords",
    [
        {"input_shape": {"x": 3}},
        {"input_shape": [2, 5, 12, 13]},
        {"permute": ["x"]},
        {"rules": {("domain", "Op"): layoutopt.AxisRule()}},
    ],
)
def test_a_keyword_of_the_wrong_form_is_not_taken_for_a_bug(keywords):
    with pytest.raises(layoutopt.OptionError, match=r"must map each name|DOMAIN\.OP"):
        layoutopt.optimize(sandwich(), **keywords)


def test_an_internal_error_can_leave_a_worker_process():
    error = layoutopt.InternalError("the node 'a'", KeyError(3))
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_the_assertions_need_no_import_of_their_own():
    line = "import layoutopt; layoutopt.testing.assert_no_transposes"
    subprocess.run([sys.executable, "-c", line], check=True)


def test_a_gap_that_overflows_differs_silently_and_is_valid_json():
    body = "(double[9] x) => (double[9] y) {{ c = Constant<value=double{{{}}}>() y = Mul(x, c) }}"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = layoutopt.check(parse(body.format("1.7e308")), parse(body.format("-1.7e308")))
    assert json.loads(result.to_json(), parse_constant=pytest.fail)["status"] == "differs"


def test_bytes_that_are_not_known_are_not_shown_as_zero():
    result = layoutopt.summary(parse("(float[] x) => (float[] y) { y = Transpose(x) }"))
    assert (result.transposes, result.bytes_transposed) == (1, None)
    assert "0 B" not in str(result)


def test_a_model_may_be_bytes_or_an_onnx_ir_model():
    onnx_ir = pytest.importorskip("onnx_ir")
    model = sandwich()
    expected, given = layoutopt.optimize(model).model, onnx_ir.from_proto(model)
    assert expected != model
    assert layoutopt.optimize(model.SerializeToString()).model == expected
    result = layoutopt.optimize(given)
    assert layoutopt.count_transposes(result.model) == layoutopt.count_transposes(expected)
    assert layoutopt.count_transposes(given) == layoutopt.count_transposes(model)
    assert layoutopt.check(given, result.model.SerializeToString())


@pytest.mark.parametrize("data", [b"", b"model.onnx", b"\x08\x08:\xff\x01"])
def test_bytes_that_are_no_model(data):
    with pytest.raises(layoutopt.ModelError, match="cannot use the bytes"):
        layoutopt.optimize(data)

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from interface.networks import dims, keras_style, noise, parse, run
from layoutopt import OptionError, count_transposes, optimize

NCHW, NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def perms(result):
    return {change.name: change.perm for change in result.report.interface}


def record(model):
    return json.loads({e.key: e.value for e in model.metadata_props}["layoutopt.interface"])


def test_channels_first_leaves_no_transpose():
    model, x = keras_style(), noise(2, 6, 7, 3)
    result = optimize(model, channels_first=True)
    new = result.model
    onnx.checker.check_model(new, full_check=True)
    assert model == keras_style()
    assert count_transposes(new) == 0
    assert dims(new.graph.input[0]) == ["n", 3, "h", "w"]
    assert dims(new.graph.output[0]) == ["n", 5, "h", "w"]
    assert record(new) == {"x": list(NCHW), "y": list(NCHW)}
    assert "feed old.transpose(0, 3, 1, 2)" in str(result.report)
    assert_allclose(run(new, x=x.transpose(NCHW))[0].transpose(NHWC), run(model, x=x)[0], atol=1e-5)


def test_asking_for_the_present_layout_changes_nothing():
    assert optimize(keras_style(), channels_last=True).model == optimize(keras_style()).model
    once = optimize(keras_style(), channels_first=True).model
    assert optimize(once, channels_first=True).model == once


def test_a_second_change_composes_with_the_first():
    once = optimize(keras_style(), channels_first=True).model
    twice = optimize(once, channels_last=["x"], permute={"y": (0, 1, 3, 2)}).model
    assert record(twice) == {"y": [0, 3, 2, 1]}


def test_names_override_the_flag_that_has_none():
    assert perms(optimize(keras_style(), channels_first=True, channels_last=["y"])) == {"x": NCHW}


@pytest.mark.parametrize(
    ("shape", "path", "kernel", "perm"),
    [
        ("2,9,3", "a = Transpose<perm=[0,2,1]>(x)", (4, 3, 1), (0, 2, 1)),
        ("2,5,6,7,3", "a = Transpose<perm=[0,4,1,2,3]>(x)", (4, 3, 1, 1, 1), (0, 4, 1, 2, 3)),
        (
            "n,6,7,1",
            "s = Constant<value_ints=[-1,1,6,7]>() a = Reshape(x, s)",
            (4, 1, 1, 1),
            NCHW,
        ),
        (
            "6,7,3",
            "z = Constant<value_ints=[0]>() u = Unsqueeze(x, z) a = Transpose<perm=[0,3,1,2]>(u)",
            (4, 3, 1, 1),
            (2, 0, 1),
        ),
        (
            "2,5,6,7,3",
            "s = Constant<value_ints=[10,6,7,3]>() r = Reshape(x, s)"
            " a = Transpose<perm=[0,3,1,2]>(r)",
            (4, 3, 1, 1),
            (0, 4, 1, 2, 3),
        ),
        (
            "2,3,3,3",
            "p = Constant<value_ints=[0,1,1,0,0,1,1,0]>() q = Pad(x, p) c = Concat<axis=3>(q, q)"
            " a = Transpose<perm=[0,3,1,2]>(c)",
            (4, 6, 1, 1),
            NCHW,
        ),
        ("2,8,6,3", "a = Relu(x)", (4, 8, 1, 1), None),
        ("3,6,7", "z = Constant<value_ints=[0]>() a = Unsqueeze(x, z)", (4, 3, 1, 1), None),
    ],
    ids=["1d", "3d", "grey", "no-batch", "frames", "equal-sizes", "looks-last", "chw"],
)
def test_the_layout_comes_from_the_convolution(shape, path, kernel, perm):
    model = parse(f"(float[{shape}] x) => (y) {{ {path} y = Conv(a, w) }}", w=kernel)
    result = optimize(model, channels_first=["x"])
    assert perms(result).get("x") == perm
    x = noise(*map(int, shape.replace("n", "2").split(",")))
    fed = x.transpose(perm) if perm else x
    assert_allclose(run(result.model, x=fed)[0], run(model, x=x)[0], atol=1e-5)
    assert not optimize(result.model, channels_first=["x"]).report.interface


def test_a_side_input_takes_the_layout_of_what_it_joins():
    model = parse(
        """(float[2,3,6,7] x, float[2,4,6,7] skip) => (float[2,4,6,7] y) {
            a = Conv(x, w)
            y = Add(a, skip)
        }""",
        w=(4, 3, 1, 1),
    )
    assert perms(optimize(model, channels_last=True)) == {"x": NHWC, "skip": NHWC, "y": NHWC}


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu(x)",
        "t = Transpose<perm=[0,3,1,2]>(x) a = Conv(x, w) b = Conv(t, w) y = Add(a, b)",
    ],
    ids=["no-convolution", "convolutions-disagree"],
)
def test_a_layout_that_cannot_be_told_is_not_guessed(body):
    model = parse(f"(float[2,3,3,3] x) => (float[2,3,3,3] y) {{ {body} }}", w=(3, 3, 1, 1))
    result = optimize(model, channels_first=True)
    assert not result.report.interface
    assert "--permute x:0,3,1,2" in result.report.warnings[0]
    with pytest.raises(OptionError, match="--permute x:0,2,3,1"):
        optimize(model, channels_last=["x"])


def test_permute_with_an_output_that_is_read_and_an_input_that_is_an_output():
    model = parse(
        """(float[2,3,4] x) => (float[2,3,4] x, float[2,3,4] y, float[2,3,4] z) {
            y = Softmax<axis=1>(x)
            z = Neg(y)
        }"""
    )
    new, x = optimize(model, permute={"x": (1, 2, 0), "y": (2, 0, 1)}).model, noise(2, 3, 4)
    onnx.checker.check_model(new, full_check=True)
    for got, want, perm in zip(
        run(new, x=x.transpose(1, 2, 0)), run(model, x=x), [(1, 2, 0), (2, 0, 1), (0, 1, 2)]
    ):
        assert_allclose(got, want.transpose(perm), atol=1e-6)


def test_a_branch_still_reads_a_permuted_input():
    model = parse(
        """(float[2,3,4] x, bool c) => (float[2,3,4] y) {
            y = If(c) <
                then_branch = t () => (float[2,3,4] a) { a = Neg(x) },
                else_branch = e () => (float[2,3,4] b) { b = Abs(x) }
            >
        }"""
    )
    new, x = optimize(model, permute={"x": (1, 2, 0)}).model, noise(2, 3, 4)
    assert_allclose(run(new, x=x.transpose(1, 2, 0), c=np.array(True))[0], -x)


def test_the_default_of_a_permuted_input_is_permuted():
    model = parse("(float[2,3,4] x) => (float[2,3,4] y) { y = Neg(x) }", x=(2, 3, 4))
    assert_allclose(run(optimize(model, permute={"x": (1, 2, 0)}).model)[0], run(model)[0])


def test_value_info_for_a_changed_output_does_not_go_stale():
    model = keras_style()
    model.graph.value_info.extend([*model.graph.input, *model.graph.output])
    new = optimize(model, channels_first=True).model
    declared = {info.name: dims(info) for info in (*new.graph.input, *new.graph.output)}
    assert all(dims(info) == declared.get(info.name, dims(info)) for info in new.graph.value_info)


def test_a_repeated_declaration_follows_an_output_whose_sizes_are_unknown():
    model = parse(
        """(float[n,h,w,3] x) => (float[n,u,v,3] y) <float[n,u,v,3] y> {
        t = Transpose<perm=[0,3,1,2]>(x) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)
        y = Transpose<perm=[0,2,3,1]>(p) }"""
    )
    graph = optimize(model, channels_first=True).model.graph
    assert [dims(info) for info in graph.value_info if info.name == "y"] == [["n", 3, "u", "v"]]


def test_an_output_that_is_declared_wrongly_is_declared_anew_when_it_turns():
    model = parse("(float[2,3,4] x) => (float[5,6] y) { y = Relu(x) }")
    model.graph.output[0].doc_string = "scores"
    (info,) = optimize(model, permute={"y": (1, 2, 0)}).model.graph.output
    assert (dims(info), info.doc_string) == ([3, 4, 2], "scores")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"channels_first": ["image"]}, "no input or output 'image'; it has 'x', 'y'"),
        ({"permute": {"image": (0, 1)}}, "it has 'x', 'y'"),
        ({"permute": {"x": (0, 2, 1)}}, "each of its 4 axes once"),
        ({"permute": {"x": (0, 1, 1, 2)}}, "each of its 4 axes once"),
        ({"permute": {"x": "0312"}}, "whole numbers"),
        ({"channels_first": ["x"], "channels_last": ["x"]}, "two layouts"),
        ({"channels_first": ["x"], "permute": {"x": NCHW}}, "two layouts"),
        ({"channels_first": True, "channels_last": True}, "cannot both"),
    ],
)
def test_bad_requests(keywords, message):
    with pytest.raises(OptionError, match=message):
        optimize(keras_style(), **keywords)


@pytest.mark.parametrize(
    ("flag", "declared", "head"),
    [
        ("channels_first", "2,20,7", "r = Reshape(c, s) y = Transpose <perm = [0, 2, 1]> (r)"),
        ("channels_last", "2,7,20", "y = Reshape(c, s)"),
    ],
    ids=["tokens", "detections"],
)
def test_a_bare_flag_skips_what_is_no_image_and_says_so(flag, declared, head):
    model = parse(
        f"""(float[2,3,4,5] x) => (float[{declared}] y)
        {{ c = Conv(x, w) s = Constant <value_ints = [2, 7, 20]> () {head} }}""",
        w=(7, 3, 1, 1),
    )
    bare, named = (optimize(model, **{flag: names}).report for names in (True, "y"))
    assert "y" not in [change.name for change in bare.interface]
    assert "'y' is no image or signal" in bare.warnings[0]
    assert [change.name for change in named.interface] == ["y"]


@pytest.mark.parametrize(
    ("element", "op", "domain", "message"),
    [
        ("float8e5m2", "Identity", "", "at opset 19, Transpose does not take float8e5m2"),
        ("float", "my.Copy", "my", "does not import the standard domain"),
    ],
)
def test_no_transpose_is_added_that_the_model_cannot_hold(element, op, domain, message):
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["{domain}" : 19]>
        g ({element}[2,3,4] x) => ({element}[2,3,4] y) {{ y = {op}(x) }}"""
    )
    with pytest.raises(OptionError, match=message):
        optimize(model, permute={"x": (1, 2, 0)})


def test_detections_are_no_signal_though_a_conv_sums_their_bins():
    model = parse(
        """(float[2,3,4,5] x) => (float[2,7,20] y) { c = Conv(x, w)
        bins = Constant <value_ints = [2, 6, 7, 20]> () a = Reshape(c, bins) b = Conv(a, sums)
        rows = Constant <value_ints = [2, 7, 20]> () boxes = Reshape(b, rows)
        d = Conv(x, v) scores = Reshape(d, rows) y = Add(boxes, scores) }""",
        w=(42, 3, 1, 1),
        v=(7, 3, 1, 1),
        sums=(1, 6, 1, 1),
    )
    assert [each.name for each in optimize(model, channels_last=True).report.interface] == ["x"]

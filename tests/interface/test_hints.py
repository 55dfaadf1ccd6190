import pytest

import models
from interface.networks import keras_style, parse
from layoutopt import optimize


def test_the_hint_says_what_the_flag_does():
    report = optimize(keras_style()).report
    assert report.hints == ("--channels-first x y would remove 2 more Transposes",)
    after = optimize(keras_style(), channels_first=["x", "y"]).report
    assert (report.after.transposes, after.after.transposes, after.hints) == (2, 0, ())


def test_a_hint_for_channels_last():
    model = parse(
        """(float[2,3,6,7] x) => (float[2,4,6,7] y) {
            a = Conv(x, w)
            b = Transpose<perm=[0,2,3,1]>(a)
            c = LayerNormalization(b, scale)
            y = Transpose<perm=[0,3,1,2]>(c)
        }""",
        w=(4, 3, 1, 1),
        scale=(4,),
    )
    assert optimize(model).report.hints == ("--channels-last y would remove 1 more Transpose",)
    assert optimize(model, channels_last=["y"]).report.after.transposes == 1


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w) z = LayerNormalization(x, scale)",
        "t = Transpose<perm=[0,3,2,1]>(x) y = Conv(t, w) z = Shape(x)",
    ],
    ids=["also-needed-as-it-is", "another-perm"],
)
def test_no_hint_where_the_flag_would_not_help(body):
    model = parse(f"(float[2,6,7,3] x) => (y, z) {{ {body} }}", w=(4, 3, 1, 1), scale=(3,))
    report = optimize(model).report
    assert report.hints == ()
    assert optimize(model, channels_first=["x"]).report.after.transposes == report.after.transposes


@pytest.mark.parametrize(
    "step", ["Dropout(b)", "CumSum(b, one)", "LpNormalization <axis = 1> (b)", "Hardmax(b)"]
)
def test_the_hint_passes_every_op_that_the_pass_does(step):
    text = f"""(float[2,4,5,3] x) => (float[2,3,4,5] y) <int64 one = {{1}}> {{
        b = Neg(x)  c = {step}  d = TO_FIRST (c)  y = MaxPool <kernel_shape = [1, 1]> (d) }}"""
    model = models.parse(text)
    assert optimize(model).report.hints == ("--channels-first x would remove 1 more Transpose",)
    assert optimize(model, channels_first="x").report.after.transposes == 0


def test_the_hint_sees_into_branches():
    branch = """{0} () => (float[2,4,5,3] {0}_y) {{ {0}_t = TO_FIRST (x)
        {0}_p = {0} <kernel_shape = [1, 1]> ({0}_t) {0}_y = TO_LAST ({0}_p) }}"""
    model = models.parse(
        f"""(float[2,4,5,3] x, bool c) => (float[2,4,5,3] y) {{ y = If (c) <
        then_branch = {branch.format("MaxPool")},
        else_branch = {branch.format("AveragePool")}> }}"""
    )
    report = optimize(model).report
    left = report.after.transposes
    assert report.hints == (f"--channels-first x y would remove {left} more Transposes",)
    assert optimize(model, channels_first=True).report.after.transposes == 0


def test_no_hint_undoes_a_layout_that_was_asked_for():
    text = "(float[2,3,4,5] x) => (float[2,3,4,5] y) { y = MaxPool <kernel_shape = [1, 1]> (x) }"
    report = optimize(models.parse(text), channels_last=True).report
    assert (report.after.transposes, report.hints) == (2, ())


@pytest.mark.parametrize(("source", "hints"), [("w", 1), ("x", 0)])
def test_freezing_is_hinted_at_only_where_it_helps(source, hints):
    text = f"""(float[4,4] x, float[4,4] w) => (float[4,4] y)
        {{ t = Transpose({source}) s = Mul(x, w) y = Add(s, t) }}"""
    model = models.parse(text, w=(4, 4))
    hint = "--freeze-initializers would remove 1 of the 1 left"
    assert sum(hint in line for line in optimize(model).report.hints) == hints
    assert optimize(model, freeze_initializers=True).report.after.transposes == 1 - hints

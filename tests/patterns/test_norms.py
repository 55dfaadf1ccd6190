"""A spelled-out norm becomes the op that a target fuses, and nothing else does."""

import numpy as np
import pytest

from models import integers, ops, optimized, parse, target_file

CENTRED = """m = ReduceMean(x, axes) d = Sub(x, m) sq = Pow(d, two) v = ReduceMean(sq, axes)
    e = Add(v, eps) s = Sqrt(e) u = Div(d, s) w = Mul(u, gain) y = Add(w, bias)"""
FOLDED = """m = ReduceMean(x, axes) sq = Mul(x, x) ms = ReduceMean(sq, axes) mm = Mul(m, m)
    v = Sub(ms, mm) e = Add(v, eps) s = Sqrt(e) r = Reciprocal(s) f = Mul(r, gain)
    w = Mul(x, f) shift = Mul(m, f) rest = Sub(bias, shift) y = Add(w, rest)"""


def fused(folder, body, shape="2,5,7", axes=(-1,), weights=(7,), opset=18):
    model = parse(
        f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}",
        opset=opset,
        axes=integers(*axes),
        other=integers(1),
        two=np.float32(2),
        eps=np.float32(0.01),
        large=np.float32(2**21),
        larger=np.float32(2**21 + 1),
        gain=weights,
        bias=weights,
    )
    return ops(optimized(model, target=target_file(folder, "rewrites = ['fuse-norm']")).model)


@pytest.mark.parametrize("body", [CENTRED, FOLDED], ids=["centred", "folded"])
@pytest.mark.parametrize(
    ("shape", "axes", "weights", "op"),
    [
        ("2,5,7", [-1], (7,), "LayerNormalization"),
        ("2,3,5,7", [1], (3, 1, 1), "LayerNormalization"),
        ("2,3,5,7", [2, 3], (3, 1, 1), "InstanceNormalization"),
        ("2,5,7,3,4", [1, 2, 4], (3, 4), "InstanceNormalization"),
    ],
    ids=["tokens", "channels", "instance", "groups last"],
)
def test_a_norm_is_fused(tmp_path, body, shape, axes, weights, op):
    found = fused(tmp_path, body, shape, axes, weights)
    assert (found[op], found["ReduceMean"]) == (1, 0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Div(d, s)", "Div(x, s)"),
        ("Div(d, s)", "Mul(d, s)"),
        ("Pow(d, two)", "Pow(x, two)"),
        ("ReduceMean(sq, axes)", "ReduceSum(sq, axes)"),
        ("ReduceMean(sq, axes)", "ReduceMean(sq, other)"),
        ("Add(v, eps)", "Add(v, gain)"),
    ],
)
def test_a_near_miss_stays_as_it_is(tmp_path, old, new):
    assert fused(tmp_path, CENTRED.replace(old, new))["Sqrt"] == 1


def test_constants_that_are_merely_close_do_not_cancel(tmp_path):
    shifted = "a = Sub(larger, large) b = Mul(a, bias) y = Add(w, b)"
    assert fused(tmp_path, CENTRED.replace("y = Add(w, bias)", shifted))["LayerNormalization"] == 1


def test_a_norm_in_a_branch_is_fused_with_the_weights_that_it_captures(tmp_path):
    model = parse(
        f"""(bool c, float[2,5,384] x) => (float[2,5,384] z) {{ z = If(c) <
        then_branch = one () => (float[2,5,384] y) {{ {CENTRED} }},
        else_branch = other () => (float[2,5,384] n) {{ n = Neg(x) }}> }}""",
        axes=integers(-1),
        two=np.float32(2),
        eps=np.float32(0.01),
        gain=(384,),
        bias=(384,),
    )
    result = optimized(model, target=target_file(tmp_path, "rewrites = ['fuse-norm']"))
    assert [each.kind for each in result.report.rewritten] == ["fuse-norm"]

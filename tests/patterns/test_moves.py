"""Forms that only move data another way, which a target must ask for."""

import pytest

import layoutopt
from models import integers, ops, optimized, parse, signed, target_file

ROLLED_WINDOWS = parse(
    """(float[2,6,20,7] x) => (float[16,15,7] y) {
    head = Slice(x, zero, two, one) tail = Slice(x, two, end, one)
    rolled = Concat <axis = 1> (tail, head) a = Reshape(rolled, s)
    b = Transpose <perm = [0, 1, 3, 2, 4, 5]> (a) y = Reshape(b, r) }""",
    zero=integers(0),
    one=integers(1),
    two=integers(2),
    end=integers(99),
    s=integers(2, 2, 3, 4, 5, 7),
    r=integers(16, 15, 7),
)
UNFOLD = parse(
    """(float[1,3,10,14] x) => (float[4,35,3] y) { a = Reshape(x, s)
    b = Transpose <perm = [2, 4, 1, 3, 0]> (a) y = Reshape(b, r) }""",
    s=integers(3, 5, 2, 7, 2),
    r=integers(4, 35, 3),
)
FOLD = parse(
    """(float[4,35,3] x) => (float[1,3,10,14] y) { a = Reshape(x, s)
    b = Transpose <perm = [4, 2, 0, 3, 1]> (a) y = Reshape(b, r) }""",
    s=integers(2, 2, 5, 7, 3),
    r=integers(1, 3, 10, 14),
)
PATCHES = parse(
    "(float[n,3,37,80] x) => (float[n,5,2,4] y) { y = Conv <strides = [16, 20]> (x, k, c) }",
    k=signed(5, 3, 16, 20),
    c=(5,),
)
CASES = [
    ("rolls-as-gather", ROLLED_WINDOWS, {"Gather": 1}),
    ("patches-as-conv", UNFOLD, {"Conv": 1, "Transpose": 1}),
    ("patches-as-conv", FOLD, {"ConvTranspose": 1, "Transpose": 1}),
    ("split-patch-conv", PATCHES, {"Conv": 2}),
]


@pytest.mark.parametrize(("kind", "model", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_form_is_used_only_for_a_target_that_lists_it(tmp_path, kind, model, expected):
    result = optimized(model, target=target_file(tmp_path, f"rewrites = ['{kind}']"))
    assert {op: n for op, n in ops(result.model).items() if op != "Reshape"} == expected
    assert [each.kind for each in result.report.rewritten] == [kind]
    assert kind not in {each.kind for each in optimized(model, rewrite_ops=True).report.rewritten}


def test_a_reshape_that_cannot_run_is_no_roll(tmp_path):
    model = parse("(float[0,3] x) => (float[2,3] y) { y = Reshape(x, s) }", s=integers(2, 3))
    target = target_file(tmp_path, "rewrites = ['rolls-as-gather']")
    assert layoutopt.optimize(model, target=target).model == model

"""A result does what the original did on empty inputs too, odd as that may be."""

import pytest

from models import integers, optimized, parse


@pytest.mark.parametrize("opset", [13, 17])
def test_two_sizes_of_zero_at_once(opset):
    """A computed 0 in a Reshape's target copies the input's dim, here a 3."""
    model = parse(
        """(float[n,t,4] x) => (float[?,?,?] y) { flat = Reshape(x, rows) h = MatMul(flat, w)
        sizes = Shape(x) lead = Slice(sizes, zero, two) back = Concat <axis = 0> (lead, three)
        r = Reshape(h, back) a = Transpose <perm = [2, 0, 1]> (r) s = Sigmoid(a)
        y = Transpose <perm = [1, 2, 0]> (s) }""",
        opset=opset,
        rows=integers(-1, 4),
        zero=integers(0),
        two=integers(2),
        three=integers(3),
        w=(4, 3),
    )
    assert optimized(model, [{"n": 2, "t": 5}, {"n": 0, "t": 0}]).report.after.transposes == 0


def test_an_empty_operand_of_a_concat_says_nothing_of_the_others():
    model = parse(
        """(float[m,p,4] past, float[n,4,t] x) => (float[?,?,4] y, int64[3] sizes) {
        a = Transpose <perm = [0, 2, 1]> (x) y = Concat <axis = 1> (past, a)
        b = Transpose <perm = [1, 2, 0]> (a) c = Transpose <perm = [2, 0, 1]> (b)
        sizes = Shape(c) }"""
    )
    sizes = [{"m": 2, "n": 2, "p": 3, "t": 5}, {"m": 1, "n": 2, "p": 0, "t": 5}]
    assert optimized(model, sizes).report.after.transposes == 1


@pytest.mark.parametrize("back", [False, True])
def test_a_transpose_passes_a_reshape_that_may_copy_a_dim(back):
    ending = (
        "d = Reshape(c, sizes) y = TO_FIRST (d)" if back else "y = Transpose <perm = [0, 2, 1]> (c)"
    )
    model = parse(
        f"""(float[n,3,h,w] x) => (float[{"?,?,?,?" if back else "?,?,?"}] y) {{ a = TO_LAST (x)
        sizes = Shape(a) n = Shape <end = 1> (a) h = Shape <start = 1, end = 2> (a)
        w = Shape <start = 2, end = 3> (a) area = Mul(h, w)
        rows = Concat <axis = 0> (n, area, three) b = Reshape(a, rows)
        c = Softmax(b) {ending} }}""",
        three=integers(3),
    )
    sizes = [dict(zip("nhw", each)) for each in ((2, 4, 5), (0, 4, 0), (0, 0, 5), (0, 4, 5))]
    assert optimized(model, sizes).report.after.transposes == 0

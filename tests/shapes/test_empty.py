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

"""Layers that look alike share their candidates, but each makes its own choice."""

from models import left, parse


def test_alike_layers_take_different_layouts():
    model = parse(
        """(float[2,3,4,5] x, float[2,3,4,5] u, float[2,3,4,5] v)
        => (float[2,3,4,5] y, float[2,4,5,3] z, float[2,4,5,3] w) {
            a = TO_LAST (x) b = Add(a, bias) y = TO_FIRST (b)
            c = TO_LAST (u) d = Add(c, bias) e = Transpose <perm = [0,3,1,2]> (d)
            f = Add(e, u) z = TO_LAST (f)
            g = TO_LAST (v) w = Add(g, bias) }""",
        bias=(3,),
    )
    assert left(model) == 2

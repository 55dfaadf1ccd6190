"""Nothing that inference holds may double with each node. Were it to, these would not end."""

import pytest

import layoutopt
from models import integers, parse

STEPS = {
    "a squared shape": ("v0 = Shape(x)", "v{1} = Mul(v{0}, v{0})"),
    "a squared sum": ("v0 = Shape(x)", "s{1} = Add(v{0}, one) v{1} = Mul(s{1}, v{0})"),
    "a squared length": (
        "v0 = Reshape(k, flat)",
        "u{1} = Unsqueeze(v{0}, one) m{1} = Mul(u{1}, v{0}) v{1} = Reshape(m{1}, flat)",
    ),
    "a doubled rank": ("v0 = Cast <to = 7> (x)", "v{1} = Gather(v{0}, v{0})"),
    "nested quotients": (
        "v0 = Shape(x)",
        "d{1} = Div(v{0}, two) m{1} = Min(d{1}, v{0}) p{1} = Mul(m{1}, d{1})"
        " v{1} = Add(p{1}, v{0}) r{1} = Reshape(x, v{1})",
    ),
    "nested sums": (
        "v0 = Identity(x)",
        "s{1} = Shape(v{0}) t{1} = Tile(v{0}, s{1}) v{1} = Concat <axis = 0> (t{1}, v{0}, x)",
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_small_model_stays_small(name):
    first, step = STEPS[name]
    steps = " ".join(step.format(index, index + 1) for index in range(60))
    model = parse(
        f"""(float[n,3] x, int64[3] k) => (float[n,3] y, v60) {{
        t = Transpose(x) r = Relu(t) y = Transpose(r) {first} {steps} }}""",
        one=integers(1),
        two=integers(2),
        flat=integers(-1),
    )
    assert layoutopt.optimize(model).report.after.transposes == 0

"""A Reshape of a sum to the sizes of one of its terms, which fit unless the sum is empty."""

from itertools import product

import numpy as np
import pytest

import layoutopt
from models import feeds_for, integers, parse, run


@pytest.mark.parametrize("allowzero", [0, 1])
def test_it_changes_layout_and_is_right_wherever_the_original_runs(allowzero):
    model = parse(
        f"""(float[m,3,4,s] a, float[n,3,4,t] b) => (float[?,12,?] y) {{
        both = Add(a, b)
        late = Transpose <perm = [0, 3, 1, 2]> (both)
        batch = Shape <end = 1> (b) length = Shape <start = 3> (b)
        sizes = Concat <axis = 0> (batch, length, twelve)
        flat = Reshape <allowzero = {allowzero}> (late, sizes)
        y = Transpose <perm = [0, 2, 1]> (flat) }}""",
        twelve=integers(12),
    )
    result, compared = layoutopt.optimize(model), 0
    assert result.report.after.transposes == 0
    for sizes in product((0, 1, 2), (0, 1, 2), (0, 1, 5), (0, 1, 5)):
        feeds = feeds_for(model, dict(zip("mnst", sizes)))
        try:
            (expected,) = run(model, feeds)
        except Exception:  # onnxruntime has no base class for its errors
            continue
        np.testing.assert_array_equal(run(result.model, feeds)[0], expected, strict=True)
        compared += 1
    assert compared > 20

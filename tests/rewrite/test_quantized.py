"""A round trip through floats goes with the Transpose that it was made for."""

import numpy as np
import pytest

from models import ops, optimized, parse


@pytest.mark.parametrize(("second", "quantizers"), [(0.05, 1), (0.08, 2)])
def test_only_a_round_trip_on_one_grid_is_skipped(second, quantizers):
    model = parse(
        """(float[2,4,5,3] x) => (float[2,4,5,3] y) {
            a = TO_FIRST (x) q = QuantizeLinear (a, s, z) d = DequantizeLinear (q, s, z)
            b = TO_LAST (d) r = QuantizeLinear (b, t, z) y = DequantizeLinear (r, t, z)
        }""",
        s=np.float32(0.05),
        t=np.float32(second),
        z=np.int8(3),
    )
    assert ops(optimized(model).model) == dict.fromkeys(
        ["QuantizeLinear", "DequantizeLinear"], quantizers
    )

"""``x[mask]`` needs no Transpose of its indices, even where the mask selects nothing."""

import numpy as np
import pytest

from models import SIZES, feeds_for, ops, optimized, parse, run

READERS = {
    "read": ("?,3", "y = GatherND(x, indices)"),
    "write": ("n,t,3", "a = GatherND(x, indices) b = Neg(a) y = ScatterND(x, indices, b)"),
}


@pytest.mark.parametrize("rewrite_ops", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_boolean_indexing(name, rewrite_ops):
    shape, body = READERS[name]
    model = parse(
        f"""(float[n,t,3] x) => (float[{shape}] y) {{
        top = ReduceMax <keepdims = 0> (x, last) mask = Greater(top, least)
        found = NonZero(mask) indices = Transpose(found) {body} }}""",
        last=np.int64([2]),
        least=np.float32(1.2),
    )
    after = optimized(model, rewrite_ops=rewrite_ops).model
    assert (ops(after)["Transpose"], ops(after)["Compress"]) == (0, rewrite_ops)
    nothing = {"x": feeds_for(model, SIZES[0])["x"] / 2}
    np.testing.assert_array_equal(run(after, nothing)[0], run(model, nothing)[0], strict=True)


def test_a_type_that_compress_lacks_is_gathered():
    model = parse(
        """(float[n,t,3] x) => (float[?,3] y) { top = ReduceMax <keepdims = 0> (x, last)
        mask = Greater(top, least) found = NonZero(mask) indices = Transpose(found)
        short = Cast <to = 16> (x) rows = GatherND(short, indices) y = Cast <to = 1> (rows) }""",
        last=np.int64([2]),
        least=np.float32(1.2),
    )
    found = ops(optimized(model, rewrite_ops=True).model)
    assert (found["Transpose"], found["Compress"]) == (0, 0)


def test_a_mask_from_another_input_rests_on_a_shared_name():
    model = parse(
        """(float[2,t] x, float[2,t,3] z) => (float[?,3] y) { mask = Greater(x, least)
        found = NonZero(mask) indices = Transpose(found) y = GatherND(z, indices) }""",
        least=np.float32(1.2),
    )
    assert optimized(model).report.after.transposes == 1
    assert optimized(model, distinct_dims=False).report.after.transposes == 0

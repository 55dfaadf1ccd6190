"""No result holds what a default onnxruntime session, with its optimizer on, gets wrong."""

import numpy as np
import onnxruntime
import pytest

import layoutopt
from models import RUNTIME_VERSION, feeds_for, integers, ops, parse, run

GRID = {"s": np.float32(0.125), "z": np.int8(3)}
MODELS = {
    "an open int8 group": parse(
        """(float[1,4,4,4] x) => (float[1,4,4,4] y) { a = Sigmoid(x) q = QuantizeLinear(a, s, z)
        d = DequantizeLinear(q, s, z) t = TO_FIRST (d) b = Add(t, a) u = TO_FIRST (b)
        y = TO_LAST (u) }""",
        opset=21,
        ir_version=10,
        **GRID,
    ),
    "a quantizer that names its type": parse(
        """(float[2,3,4,5] x) => (float[2,3,4,5] y) { a = TO_LAST (x)
        q = QuantizeLinear <output_dtype = 3> (a, s, z) r = Reshape(q, rows) u = Reshape(r, back)
        t = TO_FIRST (u) y = DequantizeLinear(t, s, z) }""",
        opset=21,
        ir_version=10,
        rows=integers(2, 20, 3),
        back=integers(2, 4, 5, 3),
        **GRID,
    ),
    "a product by a vector": parse(
        """(float[2,3,4,5] x) => (float[2,3,5] y) { a = Transpose <perm = [1, 2, 0, 3]> (x)
        b = TO_LAST (a) c = MatMul(b, k) y = Transpose <perm = [1, 0, 2]> (c) }""",
        k=(4,),
    ),
    "a lone computed size": parse(
        """(int64[n,4,t,3,5] x) => (float[n,5,4,t,3] y) {
        a = Transpose <perm = [0, 4, 1, 2, 3]> (x) y = Cast <to = 1> (a) }""",
        opset=12,
    ),
}


@pytest.mark.skipif(RUNTIME_VERSION < (1, 32), reason="other releases have other faults")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("sizes", [{"n": 2, "t": 7}, {"n": 0, "t": 7}])
def test_a_default_session_runs_the_result(name, sizes):
    model = MODELS[name]
    feeds, after = feeds_for(model, sizes), layoutopt.optimize(model).model
    session = onnxruntime.InferenceSession(after.SerializeToString())
    np.testing.assert_allclose(session.run(None, feeds)[0], run(model, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(
    "reader", ['y = Pad(b, pads, "", axes)', "c = Cast <to = 1> (b) y = MatMul(c, k)"]
)
def test_two_transposes_do_not_merge_into_one_that_is_miscompiled(reader):
    second = [2, 1, 0] if "Cast" in reader else [1, 0, 2]
    model = parse(
        f"""(int32[4,2,3] x) => ({"float" if "Cast" in reader else "int32"}[?,?,?] y) {{
        a = Transpose <perm = [0, 2, 1]> (x) b = Transpose <perm = {second}> (a) {reader} }}""",
        pads=integers(1, 2),
        axes=integers(1),
        k=(4, 6),
    )
    assert ops(layoutopt.optimize(model).model)["Transpose"] == 2

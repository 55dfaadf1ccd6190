"""Rounding passes and faults do not, whichever ops do the rounding."""

import numpy as np
import onnx
import pytest

from layoutopt import RunError, check
from layoutopt.files.load import load
from layoutopt.tools.runtime.subject import Subject
from models import integers, parse

_RNG = np.random.default_rng(0)
_WEIGHTS = {
    "table": _RNG.normal(size=(50, 32)).astype(np.float32),
    "w": (_RNG.normal(size=(32, 32)) / 5).astype(np.float32),
    "codes": _RNG.integers(0, 128, (32, 32), np.uint8),
    "nibbles": _RNG.integers(0, 256, (32, 1, 16), np.uint8),
    "scales": _RNG.uniform(0.02, 0.06, (32, 1)).astype(np.float32),
    "step": np.float32(0.03),
    "zero": np.uint8(128),
    "middle": np.uint8(64),
}
_LAYERS = {
    "float32": "o = MatMul(n, w)",
    "float16": "h = Cast <to = 10> (n) f = Cast <to = 1> (h) o = MatMul(f, w)",
    "float8": "h = Cast <to = 17> (n) f = Cast <to = 1> (h) o = MatMul(f, w)",
    "qdq": """p = MatMul(n, w) q = QuantizeLinear(p, step, zero)
        o = DequantizeLinear(q, step, zero)""",
    "dynamic": """q, s, z = DynamicQuantizeLinear(n) i = MatMulInteger(q, codes, z, middle)
        f = Cast <to = 1> (i) o = Mul(f, s)""",
    "nbits": """o = com.microsoft.MatMulNBits <K = 32, N = 32, bits = 4, block_size = 32,
        accuracy_level = 4> (n, nibbles, scales)""",
}


def model_of(signature, body, **weights):
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def on_tokens(layer, error=0.0, gain=1.0, in_branch=False):
    """Its inputs cannot be nudged. `error` stands for a sum that was taken in another order."""
    body = f"""e = Gather(table, ids) place = Mul(places, e) t = Add(e, place) n = Mul(t, error)
        {_LAYERS[layer]} out = Mul(o, gain)"""
    if in_branch:
        body = f"""y = If <then_branch = a () => (float[?,?] out) {{ {body} }},
            else_branch = b () => (float[?,?] same) {{ same = Identity(w) }}> (yes)"""
    else:
        body += " y = Identity(out)"
    places = np.random.default_rng(1).uniform(-0.3, 0.3, (600, 32)).astype(np.float32)
    own = {"error": np.float32(1 + error), "gain": np.float32(gain), "places": places, "yes": True}
    return model_of("(int64[600] ids) => (float[?,?] y)", body, **_WEIGHTS, **own)


@pytest.mark.parametrize("layer", _LAYERS)
def test_rounding_passes_and_a_wrong_gain_does_not(layer):
    assert check(on_tokens(layer), on_tokens(layer, error=2e-6)).status == "equal"
    assert check(on_tokens(layer), on_tokens(layer, gain=1.02)).status == "differs"


def test_rounding_is_measured_inside_a_branch():
    result = check(on_tokens("qdq", in_branch=True), on_tokens("qdq", 2e-6, in_branch=True))
    assert result
    assert result.outputs[0].max_abs_error == pytest.approx(0.03, rel=1e-3)


def test_rounding_is_measured_with_external_weights(tmp_path):
    onnx.save(on_tokens("qdq"), tmp_path / "a.onnx", save_as_external_data=True)
    result = check(tmp_path / "a.onnx", on_tokens("qdq", 2e-6))
    assert result
    assert result.outputs[0].max_abs_error > 0


def test_ties_behind_a_quantizer_may_go_either_way():
    def halved(factor):
        body = "d = DequantizeLinear(x, s) h = Mul(d, k) y = QuantizeLinear(h, s)"
        signature = "(uint8[6,7] x) => (uint8[6,7] y)"
        return model_of(signature, body, s=np.float32(0.013), k=np.float32(factor))

    result = check(halved(0.5), halved(0.5000002))
    assert (result.status, result.outputs[0].max_abs_error) == ("equal", 1)
    assert check(halved(0.5), halved(0.52)).status == "differs"


def test_a_fine_channel_is_not_judged_by_the_steps_of_coarse_ones():
    def quantized(fine):
        body = "a = Mul(x, k) q = QuantizeLinear(a, s, z) y = DequantizeLinear(q, s, z)"
        k, s = np.float32([200] * 39 + [fine]), np.float32([2] * 39 + [0.01])
        signature = "(float[900,40] x) => (float[900,40] y)"
        return model_of(signature, body, k=k, s=s, z=np.zeros(40, np.int8))

    assert check(quantized(1), quantized(-1)).status == "differs"
    assert check(quantized(1), quantized(1.1)).status == "differs"


def test_masks_stay_exact_while_rounding_is_measured():
    def masked(gain):
        body = """open = Cast <to = 1> (keep) shut = Sub(one, open) low = Mul(shut, far)
            hidden = Where(keep, x, never) a = Mul(hidden, gain) b = Add(a, low) y = Softmax(b)"""
        numbers = {"one": 1, "far": -1e9, "never": -np.inf, "gain": gain}
        signature = "(float[5,40] x, bool[5,40] keep) => (float[5,40] y)"
        return model_of(signature, body, **{n: np.float32(v) for n, v in numbers.items()})

    assert check(masked(1), masked(1.01)).status == "differs"


def test_a_chaotic_output_is_inconclusive_beside_a_tame_one():
    def chaotic(factor):
        return parse(
            """(float[4,50] x) => (float[4,50] y, float[4,50] z)
            { a = Mul(x, k) y = Sin(a) z = Neg(x) }""",
            k=np.float32(factor),
        )

    result = check(chaotic(1e6), chaotic(1e6 + 1))
    assert result.status == "inconclusive"
    assert "rounding alone" in str(result)
    assert check(chaotic(1e6), chaotic(1e6))


@pytest.fixture
def faulty_optimizer(monkeypatch):
    """Stands in for a fault of onnxruntime's optimizer, which any release may mend."""

    def install(labels, instead, modes=("default", "precise")):
        run = Subject.run

        def faulty(self, feeds, expose=(), mode="as written", like=None):
            if mode not in modes or self.label.split()[1] not in labels:
                return run(self, feeds, expose, mode, like)
            if instead is None:
                raise RunError("refused")
            return run(Subject(load(instead), self.label), feeds, expose, mode, like)

        monkeypatch.setattr(Subject, "run", faulty)

    return install


def summed(axis):
    return parse("(float[4,5] x) => (float[4,5] y) { y = CumSum(x, axis) }", axis=integers(axis))


@pytest.mark.parametrize("instead", [None, summed(1)], ids=["refused", "wrong"])
@pytest.mark.parametrize(
    ("labels", "status"),
    [(["second"], "differs"), (["first"], "equal"), (["first", "second"], "equal")],
)
def test_a_default_session_counts_where_it_runs_the_first_model(
    faulty_optimizer, labels, status, instead
):
    faulty_optimizer(labels, instead)
    result = check(summed(0), summed(0))
    assert result.status == status
    assert status == "equal" or "optimizer on" in result.outputs[0].reason


def test_a_kernel_that_is_merely_imprecise_is_a_warning(faulty_optimizer):
    faulty_optimizer(["second"], summed(1), modes=["default"])
    result = check(summed(0), summed(0))
    assert result
    assert "less precise" in result.warnings[0]


def test_onnxruntime_does_not_share_buffers_between_dims_of_one_name():
    """It would do so only in the second model, where it can infer the shape of the Pad."""

    def padded(pads):
        return parse(
            f"""(float[n,4] x, float[2,n,4] state) => (float[n,4] y) {{ {pads} a = Pad(x, pads)
            b = Tanh(a) c = Sigmoid(b) d = Tanh(c) h = Gather(state, zero) i = Tanh(h)
            j = Gather(state, zero) k = Mul(i, j) e = Add(k, d) y = Sigmoid(e) }}""",
            none=integers(0, 0, 0, 0),
            zero=np.int64(0),
        )

    assert check(padded("pads = Neg(none)"), padded("pads = Constant <value_ints = [0,0,0,0]> ()"))

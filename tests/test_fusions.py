"""What the plan gives up, or prefers, so that runtimes keep their fusions and fast kernels."""

from itertools import pairwise

import numpy as np
import pytest

from models import integers, left, optimized, parse


def op_types(model, **keywords):
    return [node.op_type for node in optimized(model, **keywords).model.graph.node]


QUANTIZATION = {"scale": np.float32(0.05), "zero": np.int8(3)}


def test_a_transpose_does_not_part_signed_quantize_from_dequantize_to_save_bytes():
    model = parse(
        """(float[2,4,5,3] x) => (float[2,6,4,5] y) {
            a = TO_FIRST (x)
            q = QuantizeLinear (a, scale, zero)
            d = DequantizeLinear (q, scale, zero)
            y = Conv (d, w)
        }""",
        w=(6, 3, 1, 1),
        **QUANTIZATION,
    )
    assert op_types(model) == ["Transpose", "QuantizeLinear", "DequantizeLinear", "Conv"]


@pytest.mark.parametrize(("dtype", "kept"), [(np.uint8, 1), (np.int8, 2)])
def test_only_unsigned_codes_at_a_product_are_transposed_to_save_a_transpose(dtype, kept):
    """onnxruntime has no integer kernel for signed codes with a Transpose on them."""
    model = parse(
        """(float[2,4,5,3] x) => (float[2,6,4,5] y, float[2,6,4,5] z) {
            a = MatMul (x, m)
            q = QuantizeLinear (a, scale, zero)
            d = DequantizeLinear (q, scale, zero)
            e = DequantizeLinear (q, scale, zero)
            f = TO_FIRST (d)
            g = TO_FIRST (e)
            y = Conv (f, w)
            z = Conv (g, w)
        }""",
        m=(3, 7),
        w=(6, 7, 1, 1),
        **QUANTIZATION | {"zero": dtype(3)},
    )
    assert left(model) == kept


def test_a_bias_stays_next_to_its_matmul():
    model = parse(
        """(float[2,3,4,10] x) => (float[3,2,2,4,7] y) {
            a = Transpose <perm = [1, 0, 2, 3]> (x)
            windows = Reshape (a, merged)
            b = MatMul (windows, w)
            c = Add (b, bias)
            heads = Reshape (c, split)
            y = Transpose <perm = [0, 1, 3, 2, 4]> (heads)
        }""",
        merged=integers(6, 4, 10),
        split=integers(3, 2, 4, 2, 7),
        w=(10, 14),
        bias=(14,),
    )
    types = op_types(model, target="fewest")
    assert types.count("Transpose") == 1
    assert types[types.index("MatMul") + 1] == "Add"


def test_attention_with_one_head_keeps_its_matmul():
    model = parse(
        """(float[1,1,5,3] q, float[1,1,4,3] k) => (float[1,1,5,4] y) {
            keys = Transpose <perm = [0, 1, 3, 2]> (k)
            scores = MatMul (q, keys)
            y = Softmax (scores)
        }"""
    )
    assert op_types(model) == ["Transpose", "MatMul", "Softmax"]
    assert left(model, rewrite_ops=True) == 0


@pytest.mark.parametrize(("tokens", "op"), [(5, "Gemm"), (4096, "MatMul")])
def test_only_a_small_batched_projection_becomes_a_gemm(tokens, op):
    model = parse(
        f"""(float[1,16,{tokens}] x) => (float[1,{tokens},3] y) {{
            a = Transpose <perm = [0, 2, 1]> (x)
            y = MatMul (a, w)
        }}""",
        w=(16, 3),
    )
    assert op in op_types(model, target="fewest")


def windowed_keys(side):
    """A projection between a Transpose that makes windows and one that makes heads."""
    return parse(
        f"""(float[{side},4,{side},2,16] x) => (float[{side},{side},24,8] y) {{
            a = Transpose <perm = [0, 2, 1, 3, 4]> (x)
            windows = Reshape (a, merged)
            b = MatMul (windows, w)
            c = Sigmoid (b)
            y = Transpose <perm = [0, 1, 3, 2]> (c)
        }}""",
        merged=integers(side, side, 8, 16),
        w=(16, 24),
    )


def test_two_fast_transposes_of_a_large_tensor_do_not_merge_into_a_slow_one():
    assert left(windowed_keys(3), target="fewest") == 1
    assert left(windowed_keys(32), target="fewest") == 2
    assert left(windowed_keys(32), rewrite_ops=True) == 1


def test_transposes_do_not_merge_behind_enlarging_resizes():
    model = parse(
        """(float[1,4,5,3] a, float[1,4,5,3] b) => (float[1,2,6,13] y) {
            a1 = TO_FIRST (a)
            b1 = TO_FIRST (b)
            a2 = Resize <mode = "linear"> (a1, "", scales)
            b2 = Resize <mode = "linear"> (b1, "", scales)
            joined = Concat <axis = 1> (a2, b2)
            c = TO_LAST (joined)
            d = Mul (c, c)
            e = TO_FIRST (d)
            y = Conv (e, w)
        }""",
        scales=np.array([1, 1, 2, 3], "f"),
        w=(2, 6, 3, 3),
    )
    # The pair round the Mul frees enough bytes to pay for one Transpose of the enlarged data.
    assert left(model, target="fewest") == 2
    assert left(model, rewrite_ops=True, skip_rewrite="first-conv") == 1


@pytest.mark.parametrize(
    "layer",
    [
        'Resize <mode = "linear"> (a, "", scales)',
        "ReduceMean (a, last)",
        "Slice (a, one, last, one)",
        "Softmax (a)",
    ],
)
def test_a_pair_cancels_even_round_a_slower_order(layer):
    model = parse(
        f"""(float[2,4,5,6] x) => (float[?,?,?,?] y) {{
            a = TO_FIRST (x)
            b = {layer}
            y = TO_LAST (b)
        }}""",
        scales=np.array([1, 1, 2, 3], "f"),
        one=integers(1),
        last=integers(3),
    )
    assert left(model, target="fewest") == 0


@pytest.mark.parametrize("layer", ["ReduceMean (a, last)", "Slice (a, one, last, one)"])
def test_a_slower_order_is_not_taken_to_save_bytes(layer):
    model = parse(
        f"""(float[2,4,5,6] x) => (float[?,?,?,?] y) {{
            a = TO_FIRST (x)
            y = {layer}
        }}""",
        one=integers(1),
        last=integers(3),
    )
    assert op_types(model) == ["Transpose", layer.split()[0]]


@pytest.mark.parametrize(
    ("data", "result", "there", "back"),
    [("2,3,4,5", "2,6,4,5", "0,2,3,1", "0,3,1,2"), ("2,3,4", "2,6,4", "0,2,1", "0,2,1")],
)
def test_a_channels_first_projection_is_a_conv_rather_than_a_swapped_matmul(
    data, result, there, back
):
    """A Conv keeps the weight as its second operand, where quantizers look for it."""
    model = parse(
        f"""(float[{data}] x) => (float[{result}] y) {{
            a = Transpose <perm = [{there}]> (x)
            b = MatMul (a, w)
            y = Transpose <perm = [{back}]> (b)
        }}""",
        w=(3, 6),
    )
    assert op_types(model, rewrite_ops=True) == ["Conv"]


def test_a_plan_by_time_does_not_part_signed_codes_to_move_fewer_bytes():
    model = parse(
        """(float[2,3,90,110] x) => (float[2,90,110,3] y) {
            a = Softmax <axis = 1> (x)
            q = QuantizeLinear (a, scale, zero)
            d = DequantizeLinear (q, scale, zero)
            y = TO_LAST (d)
        }""",
        **QUANTIZATION,
    )
    assert ("QuantizeLinear", "DequantizeLinear") in pairwise(op_types(model, target="onnxruntime"))


@pytest.mark.parametrize(("dtype", "kept"), [(np.uint8, 0), (np.int8, 1)])
def test_sums_that_may_saturate_keep_their_order(dtype, kept):
    model = parse(
        """(uint8[2,3,4,5] x) => (int32[2,6] y) {
            a = TO_LAST (x)
            b = Flatten (a)
            y = MatMulInteger (b, w)
        }""",
        w=np.random.default_rng(0).integers(0, 127, (60, 6)).astype(dtype),
    )
    assert left(model) == kept

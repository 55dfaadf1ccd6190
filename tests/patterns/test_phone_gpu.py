"""What the target litert-gpu does so that the delegate takes a whole model."""

import numpy as np

from models import attribute, integers, ops, optimized, parse, signed


def planned(model, **keywords):
    return optimized(model, target="litert-gpu", **keywords)


def reshaped_like_another(batch):
    text = f"""(float[{batch},3,20] x, float[{batch},3,4,5] like) => (float[{batch},3,4,5] y) {{
        sizes = Shape (like)
        y = Reshape (x, sizes)
    }}"""
    return parse(text)


def test_fixed_sizes_are_not_computed_at_run_time():
    assert ops(planned(reshaped_like_another(2)).model) == {"Reshape": 1}
    assert ops(planned(reshaped_like_another("n")).model) == {"Reshape": 1, "Shape": 1}
    assert "Shape" in ops(optimized(reshaped_like_another(2)).model)


def encoding(rows):
    text = f"""(float[{rows},300] x) => (float[{rows},300] y) {{
        angles = MatMul (places, rates)
        waves = Sin (angles)
        sum = Add (x, waves)
        first, second = Split <axis = 1> (sum, parts)
        y = Concat <axis = 1> (second, first)
    }}"""
    return parse(text, places=(rows, 1), rates=(1, 300), parts=integers(100, 200))


def test_what_follows_from_weights_is_stored():
    result = planned(encoding(7))
    assert ops(result.model) == {"Add": 1, "Slice": 2, "Concat": 1}
    assert not result.report.target.off_accelerator


def test_a_large_result_is_not_stored_and_the_other_patterns_still_apply():
    result = planned(encoding(200))
    assert ops(result.model) == {"MatMul": 1, "Sin": 1, "Add": 1, "Slice": 2, "Concat": 1}
    assert [each.op for each in result.report.target.off_accelerator] == ["MatMul"]


def test_a_quantized_weight_stays_quantized():
    text = """(float[2,3] x) => (float[2,3] y) {
        real = DequantizeLinear (codes, scale)
        waves = Sin (real)
        y = Add (x, waves)
    }"""
    model = parse(text, codes=np.arange(3, dtype=np.int8), scale=np.float32(0.5))
    assert planned(model).model == model


def test_a_weight_for_each_head_gets_a_product_of_its_own():
    text = "(float[2,3,5,4] x) => (float[2,3,5,6] y) { y = MatMul (x, w) }"
    result = planned(parse(text, w=signed(1, 3, 4, 6)))
    assert ops(result.model) == {"Slice": 3, "MatMul": 3, "Concat": 1}
    assert not result.report.target.off_accelerator


def test_a_conv_writes_the_order_of_the_other_pixel_shuffle():
    text = """(float[n,3,4,5] x) => (float[n,2,12,15] y) {
        deep = Conv (x, w, b)
        y = DepthToSpace <blocksize = 3, mode = "CRD"> (deep)
    }"""
    result = planned(parse(text, w=signed(18, 3, 1, 1), b=signed(18)))
    assert ops(result.model) == {"Conv": 1, "DepthToSpace": 1}
    assert attribute(result.model, "DepthToSpace", "mode") == b"DCR"

"""What the target litert-gpu does so that the delegate takes a whole model."""

from onnx import numpy_helper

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


def test_a_split_becomes_slices():
    text = """(float[2,7] x) => (float[2,3] a, float[2,4] b) {
        a, b = Split <axis = -1> (x, parts)
    }"""
    assert ops(planned(parse(text, parts=integers(3, 4))).model) == {"Slice": 2}


def test_a_weight_for_each_head_gets_a_product_of_its_own():
    """The converter works out the first product, so the delegate sees a constant in the second."""
    text = """(float[2,3,5,4] x) => (float[2,3,5,6] y) {
        positions = MatMul (encoding, w)
        y = MatMul (x, positions)
    }"""
    result = planned(parse(text, encoding=signed(1, 3, 4, 7), w=signed(7, 6)))
    assert [each.op for each in result.report.rewritten] == ["MatMul"]
    assert ops(result.model)["MatMul"] == 1 + 3
    assert not result.report.target.off_accelerator


def test_a_product_of_two_activations_keeps_its_heads_together():
    text = "(float[2,3,5,4] q, float[2,3,4,6] k) => (float[2,3,5,6] y) { y = MatMul (q, k) }"
    assert not planned(parse(text)).report.changed


def test_a_conv_writes_the_order_of_the_other_pixel_shuffle():
    text = """(float[n,3,4,5] x) => (float[n,2,12,15] y) {
        deep = Conv (x, w, b)
        y = DepthToSpace <blocksize = 3, mode = "CRD"> (deep)
    }"""
    result = planned(parse(text, w=signed(18, 3, 1, 1), b=signed(18)))
    assert ops(result.model) == {"Conv": 1, "DepthToSpace": 1}
    assert attribute(result.model, "DepthToSpace", "mode") == b"DCR"


def test_a_folded_target_spells_out_every_size():
    text = """(float[2,5,12] x) => (float[2,5,3,4] y) {
        front = Shape <end = 2> (x)
        sizes = Concat <axis = 0> (front, heads)
        y = Reshape (x, sizes)
    }"""
    (target,) = optimized(
        parse(text, heads=integers(-1, 4)), target="opencv"
    ).model.graph.initializer
    assert numpy_helper.to_array(target).tolist() == [2, 5, 3, 4]

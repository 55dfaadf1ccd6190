"""A Transpose is not traded for a pile of shape arithmetic."""

import numpy as np
import onnx
import pytest

from models import ops, optimized, parse


def between_transposes(body, inputs="float[n,3,h,w] x", **weights):
    text = f"({inputs}) => (float[?,?,?,?] y) {{ a = TO_LAST(x) {body} y = TO_FIRST(b) }}"
    return parse(text, **weights)


TIDY = {
    "Size Cast Div": between_transposes("s = Size(a) f = Cast <to = 1> (s) b = Div(a, f)"),
    "Shape Expand Concat": between_transposes(
        "s = Shape(a) e = Expand(k, s) b = Concat <axis = 3> (a, e)", k=(3,)
    ),
    "Shape Flatten Softmax Reshape": between_transposes(
        "s = Shape(a) f = Flatten(a) m = Softmax(f) b = Reshape(m, s)"
    ),
    "Shape Resize Add": between_transposes(
        "u = TO_LAST(z) s = Shape(u) r = Resize(a, , , s) b = Add(r, u)",
        "float[7,3,2,2] x, float[7,3,h,w] z",
    ),
    "Shape Gather": parse("(float[n,3,h,w] x) => (int64[4] y) { a = TO_LAST(x) y = Shape(a) }"),
}


@pytest.mark.parametrize("expected", TIDY)
def test_only_the_needed_nodes_are_left(expected):
    result = optimized(TIDY[expected]).model
    assert [node.op_type for node in result.graph.node] == expected.split()
    assert result.graph.output == TIDY[expected].graph.output
    onnx.checker.check_model(result, full_check=True)


def test_a_pointwise_conv_on_a_dynamic_image_needs_no_reshape():
    text = """(float[n,h,w,4] x) => (float[n,h,w,5] y) {
        a = TO_FIRST(x) b = Conv(a, k, c) y = TO_LAST(b)
    }"""
    model = parse(text, k=(5, 4, 1, 1), c=(5,))
    assert ops(optimized(model, rewrite_ops=True).model) == {"MatMul": 1, "Add": 1}


def test_heads_are_split_where_the_dynamic_dims_need_no_arithmetic():
    text = """(float[n,t,8] x) => (float[n,2,4,t] y) {
        r = Reshape(x, dims)
        heads = Transpose <perm = [0, 2, 1, 3]> (r)
        y = Transpose <perm = [0, 1, 3, 2]> (heads)
    }"""
    model = parse(text, dims=np.array([0, 0, 2, 4]))
    assert ops(optimized(model).model) == {"Reshape": 1, "Transpose": 1}


def test_a_value_info_entry_that_mixes_up_named_dims_is_dropped():
    text = """(float[n,3,h,w] x) => (float[n,3,h,w] y) <float[n,3,w,h] r, float[n,3,h,other] s> {
        r = Softmax(x) s = Softmax(r) u = Softmax(s) a = TO_LAST(u) y = TO_FIRST(a)
    }"""
    assert [info.name for info in optimized(parse(text)).model.graph.value_info] == ["s"]


@pytest.mark.parametrize("shape", ["2,1,4,5", "n,1,h,w", "n,3,1,1"])
def test_a_pair_that_moves_only_axes_of_size_one_leaves_no_reshapes(shape):
    model = between_transposes("b = Softmax <axis = 1> (a)", f"float[{shape}] x")
    assert ops(optimized(model).model) == {"Softmax": 1}

"""Runtimes that hold images in blocks of channels, and pay a reorder to leave them."""

from dataclasses import replace

import pytest

from layoutopt.target.loader import load_target
from models import integers, ops, optimized, parse, signed

RATES = {"transpose_byte": 1, "reorder_byte": 1, "reorder_last_byte": 0.5, "reshape": 1}
BLOCKED = replace(
    load_target("fewest"),
    objective="cost",
    kernel_layout="blocked",
    kernel_ops=("Conv",),
    kernel_ranks=(4,),
    pushes_through=("elementwise",),
    rates=RATES,
)
AS_TOKENS = replace(
    BLOCKED, pushes_through=("elementwise", "pixel-merge"), rates=RATES | {"image_exit_byte": 2}
)


def perms(model):
    return [
        list(node.attribute[0].ints) for node in model.graph.node if node.op_type == "Transpose"
    ]


def block(sizes):
    text = f"""(float[{sizes}] x) => (float[?,8,?,?] y) {{
        a = Conv <group = 8, pads = [1, 1, 1, 1]> (x, d)
        b = TO_LAST (a)
        c = MatMul (b, w1)
        e = Sigmoid (c)
        f = MatMul (e, w2)
        g = TO_FIRST (f)
        y = Conv <group = 8, pads = [1, 1, 1, 1]> (g, d)
    }}"""
    return parse(text, d=signed(8, 1, 3, 3), w1=signed(8, 12), w2=signed(12, 8))


@pytest.mark.parametrize("sizes", ["2,8,5,7", "n,8,h,w"])
def test_products_become_convs_to_stay_in_blocks(sizes):
    target = replace(BLOCKED, rewrites=("matmul-to-conv",))
    assert ops(optimized(block(sizes), target=target).model) == {"Conv": 4, "Sigmoid": 1}


def test_a_gain_within_the_margin_changes_nothing():
    rates = RATES | {"conv_product": 1, "dense_product": 1}
    target, model = replace(BLOCKED, rewrites=("matmul-to-conv",), rates=rates), block("2,8,5,7")
    assert optimized(model, target=replace(target, margin=0.02)).model != model
    assert optimized(model, target=replace(target, margin=0.3)).model == model


@pytest.mark.parametrize("sizes", ["2,8,5,7", "n,8,h,w"])
def test_an_image_leaves_its_blocks_as_tokens_where_that_is_cheaper(sizes):
    assert perms(optimized(block(sizes), target=AS_TOKENS).model) == [[0, 2, 1], [0, 3, 1, 2]]
    assert optimized(block(sizes), target=BLOCKED).model == block(sizes)


def test_a_transpose_is_written_so_that_it_moves_one_axis_where_others_are_slow():
    text = """(float[1,7,30] x) => (float[2,1,3,5,7] y) {
        heads = Reshape (x, shape)
        moved = Transpose <perm = [2, 0, 3, 4, 1]> (heads)
        y = Softmax (moved)
    }"""
    model = parse(text, shape=integers(1, 7, 2, 3, 5))
    target = replace(BLOCKED, rates=RATES | {"scatter_byte": 20})
    assert perms(optimized(model, target=target).model) in ([[1, 0]], [[0, 2, 1]])
    assert optimized(model, target=BLOCKED).model == model

"""Forms that move no axis, and for which a runtime has a faster kernel."""

from dataclasses import replace

import numpy as np
import pytest

from layoutopt.target.loader import load_target
from models import integers, ops, optimized, parse, signed


def with_rewrite(model, kind):
    return optimized(model, target=replace(load_target("fewest"), rewrites=(kind,))).model


def depthwise(window, pads, attributes="", bias=", b"):
    text = f"""(float[n,3,9,11] x) => (float[n,3,?,?] y) {{
        y = Conv <group = 3, pads = {pads} {attributes}> (x, w{bias}) }}"""
    return parse(text, w=signed(3, 1, *window), **({"b": signed(3)} if bias else {}))


@pytest.mark.parametrize("bias", [", b", ""])
@pytest.mark.parametrize(
    ("window", "pads", "parts"), [((7, 7), [3, 3, 3, 3], 3), ((9, 5), [4, 0, 4, 3], 4)]
)
def test_a_wide_window_becomes_a_sum_of_narrow_ones(window, pads, parts, bias):
    result = with_rewrite(depthwise(window, pads, bias=bias), "split-wide-window")
    assert ops(result) == {"Conv": parts, "Add": parts - 1}
    assert all(np.prod(weight.dims[2:]) <= 25 for weight in result.graph.initializer)


@pytest.mark.parametrize(
    "model",
    [
        depthwise((5, 5), [2, 2, 2, 2]),
        depthwise((7, 7), [2, 3, 4, 3]),
        depthwise((6, 7), [3, 3, 3, 3]),
        depthwise((7, 7), [3, 3, 3, 3], ", strides = [2, 1]"),
        depthwise((7, 7), [3, 3, 3, 3], ", dilations = [1, 2]"),
    ],
    ids=["narrow", "lopsided", "even", "strided", "dilated"],
)
def test_other_windows_stay(model):
    assert with_rewrite(model, "split-wide-window") == model


def queries(scaling, outputs="", factor=0.3):
    text = f"""(float[n,5,6] x) => (float[n,2,5,4] y {outputs}) {{
        product = MatMul (x, w)
        sum = Add (b, product)
        split = Reshape (sum, heads)
        q = Transpose <perm = [0, 2, 1, 3]> (split)
        y = {scaling}
    }}"""
    weights = {"w": signed(6, 8), "b": signed(8), "heads": integers(0, 5, 2, 4)}
    return parse(text, s=np.float32(factor), **weights)


@pytest.mark.parametrize("scaling", ["Mul (q, s)", "Mul (s, q)", "Div (q, s)"])
def test_a_scale_goes_into_the_weight_and_the_bias(scaling):
    assert not ops(with_rewrite(queries(scaling), "scale-into-weights")).keys() & {"Mul", "Div"}


@pytest.mark.parametrize(
    "model",
    [
        queries("Div (s, q)"),
        queries("Mul (q, s)", ", float[n,5,8] sum"),
        queries("Mul (q, s)", factor=1e-9),
    ],
    ids=["divides-by-it", "needed-unscaled", "would-vanish"],
)
def test_other_scales_stay(model):
    assert with_rewrite(model, "scale-into-weights") == model

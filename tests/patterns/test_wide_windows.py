"""A depthwise Conv with a wide window, as a sum of narrow ones."""

from dataclasses import replace

import numpy as np
import pytest

from layoutopt.target.loader import load_target
from models import ops, optimized, parse, signed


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
        depthwise((9, 3), [4, 1, 4, 1]),
        depthwise((15, 5), [7, 2, 7, 2]),
    ],
    ids=["narrow", "lopsided", "even", "strided", "dilated", "thin", "tall"],
)
def test_other_windows_stay(model):
    assert with_rewrite(model, "split-wide-window") == model

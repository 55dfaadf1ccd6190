"""The checker that runs between stages names the stage and the node."""

import pytest

import layoutopt
from layoutopt import driver
from layoutopt.rewrite import scope
from models import parse

TEXT = """(float[2,3,4,5] x) => (float[2,3,4,5] y) {
    n = Neg(x)  a = TO_LAST (n)  b = Add(a, a)  c = TO_FIRST (b)  y = Abs(c) }"""


def test_a_value_that_two_models_share_is_found(monkeypatch):
    monkeypatch.setattr(scope, "copy_of", lambda model: model)
    with pytest.raises(layoutopt.InternalError, match=r"after the stage 'rewrite'.*another"):
        layoutopt.optimize(parse(TEXT))


def test_a_node_out_of_order_is_named(monkeypatch):
    monkeypatch.setattr(driver, "reshare", lambda model, *_: model.graph.nodes.reverse())
    with pytest.raises(layoutopt.InternalError, match="Abs node 'y', after the stage 'rewrite'"):
        layoutopt.optimize(parse(TEXT))

"""Nodes that look alike get the same shape only if nothing that matters differs."""

import pytest

from layoutopt.files.load import load
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from models import integers, parse


def inferred(body, inputs="float[2,3,4,5] x", **weights):
    text = f"({inputs}) => (float[] a, float[] b) {{ {body} }}"
    model = import_model(load(parse(text, **weights)))
    infer_shapes(model)
    return model.graph.outputs


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ("a = Flatten <axis = 1> (x) b = Flatten <axis = 2> (x)", [(2, 60), (6, 20)]),
        ("a = Reshape(x, first) b = Reshape(x, second)", [(24, 5), (5, 24)]),
        ("a = Conv(x, wide) b = Conv(x, tall)", [(2, 7, 4, 3), (2, 7, 2, 5)]),
        ("a = Slice(x, one, two) b = Slice(x, one, two, one)", [(1, 3, 4, 5), (2, 1, 4, 5)]),
    ],
)
def test_nodes_that_differ_in_one_argument(body, shapes):
    targets = {"first": integers(24, 5), "second": integers(5, 24)}
    kernels = {"wide": (7, 3, 1, 3), "tall": (7, 3, 3, 1)}
    outputs = inferred(body, one=integers(1), two=integers(2), **targets, **kernels)
    assert [value.shape for value in outputs] == shapes


def test_each_node_has_unknowns_of_its_own():
    a, b = inferred("a = Flatten(x) b = Flatten(y)", "float[] x, float[] y")
    assert len({*a.shape, *b.shape}) == 4


def test_an_attribute_counts_even_at_an_opset_that_has_none():
    """Raising the opset number by hand leaves such nodes."""
    a, b = inferred("a = Unsqueeze <axes = [0]> (x) b = Unsqueeze <axes = [4]> (x)")
    assert (a.shape, b.shape) == ((1, 2, 3, 4, 5), (2, 3, 4, 5, 1))

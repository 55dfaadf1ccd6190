import networkx as nx
import pytest

import layoutopt
from models import parse

MODEL = parse(
    """(float[n,4,6,3] x) => (float[n,4,6,5] y) {
    a = TO_FIRST (x)  b = Conv(a, w)  c = TO_LAST (b)  d = Mul(c, c)
    e = TO_FIRST (d)  f = MaxPool <kernel_shape = [1, 1]> (e)  y = TO_LAST (f) }""",
    w=(5, 3, 1, 1),
)


def test_every_layer_is_a_node_with_its_shapes():
    graph = layoutopt.layer_graph(MODEL)
    ops = [graph.nodes[key]["op"] for key in nx.topological_sort(graph)]
    assert " ".join(ops) == "input Transpose Conv Transpose Mul Transpose MaxPool Transpose output"
    assert (graph.nodes["b"]["shapes"], graph.nodes["b"]["dtypes"]) == (
        [("n", 5, 4, 6)],
        ["float32"],
    )
    assert [edge["shape"] for edge in graph["c"]["d"].values()] == [("n", 4, 6, 5)] * 2


def test_the_stripped_graph_has_its_transposes_on_the_edges():
    graph = layoutopt.layer_graph(MODEL, stripped=True)
    assert "Transpose" not in dict(graph.nodes(data="op")).values()
    assert graph["b"]["d"][0]["perm"] == (0, 2, 3, 1)
    kept = [(a, b) for a, b, planned in graph.edges(data="planned_transposed") if planned]
    assert kept == [("x", "b"), ("f", "y")]
    assert graph.nodes["d"]["layouts"] == [("n", 4, 6, 5), ("n", 5, 4, 6)]
    assert (
        graph.nodes["d"]["region"] == graph["b"]["d"][0]["region"] != graph["x"]["b"][0]["region"]
    )


def test_the_keywords_of_optimize_shape_the_stripped_graph():
    graph = layoutopt.layer_graph(MODEL, stripped=True, exclude_op="Mul")
    assert graph.nodes["d"]["region"] is None
    assert graph["b"]["d"][0]["planned_transposed"]


def test_dims_can_be_pinned_and_other_keywords_are_refused():
    assert layoutopt.layer_graph(MODEL, dim={"n": 7}).nodes["b"]["shapes"] == [(7, 5, 4, 6)]
    with pytest.raises(layoutopt.OptionError, match="takes no 'opset'"):
        layoutopt.layer_graph(MODEL, opset=19)

"""What stays as it was, and what the caller can hold fixed."""

import copy
import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

import layoutopt
from models import SIZES, feeds_for, left, ops, optimized, parse, run

TWO_BLOCKS = """(float[n,3,4,5] x) => (float[n,3,4,5] y) {
    ["one/in"] a = TO_LAST (x)
    ["one/scale"] b = Mul(a, k)
    ["one/out"] c = TO_FIRST (b)
    ["pool"] d = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (c)
    ["two/in"] e = TO_LAST (d)
    ["two/softmax"] f = Softmax(e)
    ["two/relu"] g = Relu(f)
    ["two/out"] y = TO_FIRST (g)
}"""


@pytest.fixture
def model():
    model = parse(TWO_BLOCKS, k=(3,))
    model.doc_string, model.graph.doc_string, model.producer_name = "model", "graph", "test"
    helper.set_model_props(model, {"licence": "none"})
    for node in model.graph.node:
        node.doc_string = f"about {node.name}"
    return model


def names(model):
    return [node.name for node in model.graph.node]


def test_a_model_with_nothing_to_gain_comes_back_equal():
    text = "(float[n,3,4,5] x) => (float[n,4,5,3] y) { y = Relu(a) a = TO_LAST (x) idle = Neg(x) }"
    model = parse(text, unused=(2,))
    assert layoutopt.optimize(model).model.SerializeToString() == model.SerializeToString()


def test_all_else_stays_as_it_was(model):
    before = copy.deepcopy(model)
    after = optimized(model).model
    assert model == before
    assert names(after) == ["one/scale", "pool", "two/softmax", "two/relu"]
    assert after.graph.node[1] == model.graph.node[3]
    assert all(node.doc_string == f"about {node.name}" for node in after.graph.node)
    for each in (before, after):
        each.graph.ClearField("node")
        each.graph.ClearField("initializer")
    assert after == before


def test_the_result_does_not_follow_later_edits_to_the_argument(model, tmp_path):
    result, expected = layoutopt.optimize(model), layoutopt.optimize(model).model
    model.graph.node[3].name = "edited"
    result.save(tmp_path / "out.onnx")
    assert result.model == expected == onnx.load(tmp_path / "out.onnx")


def test_unsorted_and_unnamed_nodes_give_the_same_count(model):
    nodes = [copy.deepcopy(node) for node in reversed(model.graph.node)]
    model.graph.ClearField("node")
    for node in nodes:
        node.ClearField("name")
    model.graph.node.extend(nodes)
    assert left(model) == 0


def test_the_report_says_where_each_tensor_went(model):
    result = optimized(model)
    moved = result.report.renamed["f"]
    for each, name in ((model, "f"), (result.model, moved.name)):
        each.graph.output.append(helper.make_empty_tensor_value_info(name))
    feeds = feeds_for(model, SIZES[0])
    old, new = run(model, feeds)[1], run(result.model, feeds)[1]
    np.testing.assert_allclose(old.transpose(moved.perm), new, rtol=1e-5)


def test_stale_value_info_is_neither_believed_nor_kept(model):
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 1, 1, 9]) for name in "bdf"
    )
    after = layoutopt.optimize(model).model
    assert "Transpose" not in ops(after)
    onnx.checker.check_model(after, full_check=True)
    (info,) = after.graph.value_info
    assert [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim] == [
        *("n", 3, 4, 5)
    ]


def test_an_initializer_that_is_an_input_is_no_constant():
    text = "(float[4,3] x, float[3,4] k) => (float[4,3] y) { t = Transpose(k) y = Add(x, t) }"
    assert left(parse(text, k=(3, 4))) == 1
    assert left(parse(text, k=(3, 4), ir_version=3, opset=8)) == 0


@pytest.mark.parametrize(
    ("keywords", "changed"),
    [
        ({"exclude": "two/"}, "one"),
        ({"include": ["one/"]}, "one"),
        ({"include": ["t*/*"]}, "two"),
        ({"exclude_op": ["Softmax"]}, "one"),
        ({"keep": ["b"]}, "two"),
    ],
)
def test_only_what_is_selected_changes(model, keywords, changed):
    result = optimized(model, **keywords)
    assert not result.report.warnings
    assert not {f"{changed}/in", f"{changed}/out"} & set(names(result.model))
    if "keep" in keywords:
        assert "b" in [name for node in result.model.graph.node for name in node.output]
    else:
        assert result.report.after.transposes == 2


def test_whatever_matches_nothing_is_reported(model):
    keywords = {"exclude": "three/", "exclude_op": "Conv", "keep": "z", "elementwise": "my.Op"}
    warnings = " ".join(layoutopt.optimize(model, **keywords).report.warnings)
    assert all(repr(name) in warnings for name in keywords.values())


def as_standard(model):
    """Lets the runtime run the ops of the domain "my", which stand for standard ones."""
    model = copy.deepcopy(model)
    for node in model.graph.node:
        node.ClearField("domain")
    return model


@pytest.mark.parametrize(
    ("body", "keywords"),
    [
        ("b = my.Sub(a, k)", {"elementwise": ["my.Sub"]}),
        (
            "b = my.ReduceMax <axes = [1, -1]> (a)",
            {"rules": {"my.ReduceMax": layoutopt.AxisRule(axis_attributes=("axes",))}},
        ),
        (
            "b = my.Upsample <scales = [1.0, 2.0, 3.0, 1.0]> (a)",
            {"rules": {"my.Upsample": layoutopt.AxisRule(per_axis_attributes=("scales",))}},
        ),
    ],
)
def test_a_custom_op_is_fixed_until_it_is_described(body, keywords):
    text = f"(float[n,3,4,5] x) => (float[?,?,?,?] y) {{ a = TO_LAST (x) {body} y = TO_FIRST (b) }}"
    model = parse(text, opset=8, imports=', "my" : 1', k=(3,))
    assert layoutopt.optimize(model).model == model
    after, feeds = layoutopt.optimize(model, **keywords).model, feeds_for(model, SIZES[0])
    assert "Transpose" not in ops(after)
    np.testing.assert_array_equal(run(as_standard(after), feeds), run(as_standard(model), feeds))


def test_a_standard_op_cannot_be_redefined(model):
    with pytest.raises(layoutopt.OptionError, match=r"DOMAIN\.OP"):
        layoutopt.optimize(model, elementwise=["Softmax"])


def test_a_newer_opset_comes_back_unchanged_with_a_warning(model):
    model.opset_import[0].version = onnx.defs.onnx_opset_version() + 1
    result = layoutopt.optimize(model)
    assert result.model == model
    assert "newer" in result.report.warnings[0]


def test_an_internal_error_names_the_node_and_yields_no_model(model, monkeypatch):
    monkeypatch.setattr("layoutopt.ops.softmax.axis_of", lambda *arguments: 1 / 0)
    with pytest.raises(layoutopt.InternalError, match=r"two/softmax.*report"):
        layoutopt.optimize(model)


def test_a_long_graph_needs_no_deep_recursion():
    steps = " ".join(f"t{i + 1} = Add(t{i}, t{i})" for i in range(3000))
    text = f"""(float[2,3,4,5] x) => (float[2,3,4,5] y)
        {{ t0 = TO_LAST (x) {steps} y = TO_FIRST (t3000) }}"""
    assert layoutopt.optimize(parse(text)).report.after.transposes == 0


def test_a_mesh_that_defeats_the_solver_still_improves_and_says_so():
    """One Transpose stays, since a count of 0 would be proven by itself."""
    side = 24
    lines = [f"t0_{column} = TO_LAST (x{column})" for column in range(side)]
    lines += [f"x{column} = MaxPool <kernel_shape = [1, 1]> (x)" for column in range(side)]
    for row, column in itertools.product(range(1, side + 1), range(side)):
        before = f"t{row}_{column - 1}" if column else f"t{row - 1}_{side - 1}"
        lines.append(f"t{row}_{column} = Mean(t{row - 1}_{column}, {before})")
    lines.append(f"y = Relu(t{side}_{side - 1})")
    text = f"(float[n,3,4,5] x) => (float[n,4,5,3] y) {{ {' '.join(lines)} }}"
    report = optimized(parse(text)).report
    assert (report.after.transposes, report.proven) == (1, False)

"""Attention from opset 23: its rank-3 form, and the spelled-out form that becomes the op."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import layoutopt
from models import (
    attribute,
    feeds_for,
    integers,
    needs_attention,
    ops,
    optimized,
    parse,
    run,
    signed,
)

pytestmark = needs_attention

HEADS = "Transpose <perm = [0, 2, 1, 3]>"
SIZES = ({"n": 2, "t": 5, "s": 7, "p": 9}, {"n": 1, "t": 3, "s": 11, "p": 5})


def layer(core, kv_heads=6, memory="x", inputs="", outputs="", opset=23, **weights):
    """`core` leads from the heads q, k and v, each of depth 4, to o."""
    sources = {"q": ("x", 6), "k": (memory, kv_heads), "v": (memory, kv_heads)}
    lines = []
    for index, (name, (source, heads)) in enumerate(sources.items()):
        weights |= {
            f"{name}_w": np.roll(signed(10, 4 * heads), index),
            f"{name}_s": integers(0, 0, heads, 4),
        }
        lines.append(
            f"""{name}_p = MatMul({source}, {name}_w) {name}_r = Reshape({name}_p, {name}_s)
            {name} = {HEADS} ({name}_r)"""
        )
    return parse(
        f"""(float[n,t,10] x {inputs}) => (float[n,t,24] y {outputs})
        {{ {" ".join(lines)} {core} back = {HEADS} (o) y = Reshape(back, merged) }}""",
        opset=opset,
        ir_version=11 if opset > 22 else 8,
        merged=integers(0, 0, 24),
        **weights,
    )


def repeated(name):
    return f"""{name}_u = Unsqueeze({name}, two) {name}_e = Expand({name}_u, group)
        {name}_m = Shape(q) {name}_all = Reshape({name}_e, {name}_m)"""


CACHE = {
    "inputs": ", float[n,2,p,4] past_k, float[n,2,p,4] past_v",
    "outputs": ", float[n,2,?,4] all_k, float[n,2,?,4] all_v",
    "kv_heads": 2,
}
APPEND = "all_k = Concat <axis = 2> (past_k, k) all_v = Concat <axis = 2> (past_v, v)"
LAYERS = {
    "plain": layer("o = Attention(q, k, v)"),
    "grouped": layer("o = Attention(q, k, v)", kv_heads=2),
    "causal": layer("o = Attention <is_causal = 1, scale = 0.3> (q, k, v)"),
    "masked": layer("o = Attention(q, k, v, mask)", inputs=", float[n,1,t,t] mask"),
    "cross": layer("o = Attention(q, k, v)", memory="m", inputs=", float[n,s,10] m"),
    "own cache": layer('o, all_k, all_v = Attention(q, k, v, "", past_k, past_v)', **CACHE),
    "appended cache": layer(f"{APPEND} o = Attention(q, all_k, all_v)", **CACHE),
    "repeated heads": layer(
        f"{repeated('k')} {repeated('v')} o = Attention(q, k_all, v_all)",
        kv_heads=2,
        two=integers(2),
        group=integers(3, 1, 1),
    ),
    "rotary": layer(
        """a = RotaryEmbedding(q, cos, sin, places) b = RotaryEmbedding(k, cos, sin, places)
        o = Attention(a, b, v)""",
        inputs=", int64[n,t] places",
        cos=(9, 2),
        sin=(9, 2),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_op_parts_the_heads_itself_by_default(name):
    model = LAYERS[name]
    after = optimized(model, SIZES).model
    shaping = {"Concat", "Gather", "Reshape", "Shape"} if name == "appended cache" else set()
    assert ops(after).keys() <= {"Attention", "MatMul", "RotaryEmbedding", *shaping}
    assert attribute(after, "Attention", "q_num_heads") == 6
    weights = [each for each in model.graph.initializer if each.name.endswith("_w")]
    assert all(each in after.graph.initializer for each in weights)


def test_values_whose_width_onnx_cannot_infer_are_declared():
    """onnx would take it for 0, and onnxruntime then refuse the MatMul."""
    model = parse(
        f"""(float[n,t,6,4] a, float[n,t,30] x) => (float[n,t,7] y) {{
        q = {HEADS} (a) width = Shape <start = 2> (x) end = Sub(width, six)
        cut = Slice(x, zero, end, two) parts = Reshape(cut, heads) v = {HEADS} (parts)
        o = Attention(q, q, v) back = {HEADS} (o) m = Reshape(back, merged) y = MatMul(m, w) }}""",
        opset=23,
        ir_version=11,
        six=integers(6),
        zero=integers(0),
        two=integers(2),
        heads=integers(0, 0, 6, 4),
        merged=integers(0, 0, 24),
        w=(24, 7),
    )
    assert optimized(model, SIZES).report.after.transposes == 0


def test_an_empty_cache_may_have_another_batch_as_it_could_before():
    model = LAYERS["appended cache"]
    feeds = feeds_for(model, SIZES[0])
    feeds["past_k"] = feeds["past_v"] = np.zeros((1, 2, 0, 4), "f")
    after = layoutopt.optimize(model).model
    assert ops(after)["Transpose"] == 0
    for old, new in zip(run(model, feeds), run(after, feeds), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-5)


def test_a_causal_layer_does_not_take_over_its_cache():
    """The op would align its mask with the end of the cache, and not with the start."""
    model = layer(f"{APPEND} o = Attention <is_causal = 1> (q, all_k, all_v)", **CACHE)
    assert ops(optimized(model, SIZES).model)["Concat"] == 2


def test_a_step_that_may_bring_no_new_keys_keeps_its_concats():
    inputs = CACHE["inputs"] + ", float[n,s,10] m"
    core = f"{APPEND} o = Attention(q, all_k, all_v)"
    model = layer(core, **CACHE | {"inputs": inputs}, memory="m")
    assert ops(optimized(model, (*SIZES, SIZES[0] | {"s": 0})).model)["Concat"] == 2


def spelled_out(mask=None, guard=False, opset=23, softmax="Softmax"):
    return layer(
        f"""kt = Transpose <perm = [0, 1, 3, 2]> (k) raw = MatMul(q, kt) scores = Div(raw, root)
        masked = {"Add(scores, mask)" if mask else "Identity(scores)"} p = {softmax} (masked)
        {"nan = IsNaN(p) safe = Where(nan, zero, p)" if guard else "safe = Identity(p)"}
        o = MatMul(safe, v)""",
        inputs=f", float[{mask}] mask" if mask else "",
        opset=opset,
        root=np.float32(3),
        zero=np.float32(0),
    )


@pytest.mark.parametrize("mask", [None, "n,1,1,t", "t,t", "n,6,t,t"])
def test_spelled_out_attention_becomes_the_op_only_when_asked(mask):
    model = spelled_out(mask)
    found = ops(optimized(model, SIZES, rewrite_ops=True, distinct_dims=False).model)
    assert (found["Attention"], found["Softmax"], found["Transpose"]) == (1, 0, 0)
    assert "Attention" not in ops(layoutopt.optimize(model).model)


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, np.finfo("f").min, -1e4])
def test_a_wholly_masked_row_gives_what_it_gave(fill, guard):
    model = spelled_out("n,1,t,t", guard)
    after = layoutopt.optimize(model, rewrite_ops=True, distinct_dims=False).model
    feeds = feeds_for(model, SIZES[0])
    feeds["mask"][1, 0, 3] = feeds["mask"][0, 0, :, 4] = fill
    assert ops(after)["Attention"] == 1
    np.testing.assert_allclose(run(after, feeds), run(model, feeds), atol=5e-3)


def test_attention_over_what_a_search_found_stays_spelled_out():
    model = spelled_out()
    model.graph.input[0].name = "all"
    model.graph.input.append(helper.make_tensor_value_info("wanted", TensorProto.BOOL, ["t"]))
    model.graph.node.insert(0, helper.make_node("Compress", ["all", "wanted"], ["x"], axis=1))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "found"
    assert "Attention" not in ops(layoutopt.optimize(model, rewrite_ops=True).model)


def test_a_softmax_over_the_queries_is_no_attention():
    model = spelled_out(softmax="Softmax <axis = 2>")
    assert "Attention" not in ops(optimized(model, SIZES, rewrite_ops=True).model)


def test_an_older_export_gets_the_op_once_its_opset_is_raised():
    model = spelled_out("n,1,1,t", opset=14)
    assert "Attention" not in ops(layoutopt.optimize(model, rewrite_ops=True).model)
    after = optimized(model, SIZES, rewrite_ops=True, opset=23, distinct_dims=False).model
    assert (ops(after)["Attention"], after.opset_import[0].version) == (1, 23)


def test_the_op_is_left_out_where_the_matmuls_leave_fewer_transposes():
    """The operands come with their tokens last, and the result is wanted so."""
    turn = "Transpose <perm = [0, 1, 3, 2]>"
    model = parse(
        f"""(float[2,3,4,5] a, float[2,3,4,7] kt, float[2,3,6,7] c) => (float[2,3,6,5] y)
        {{ q = {turn} (a) v = {turn} (c) s = MatMul(q, kt) p = Softmax(s) o = MatMul(p, v)
        y = {turn} (o) }}""",
        opset=23,
        ir_version=11,
    )
    found = ops(optimized(model, rewrite_ops=True).model)
    assert (found["Attention"], found["Transpose"]) == (0, 1)


def test_a_removal_that_rests_on_a_shared_name_needs_the_users_word():
    """The MatMuls broadcast one memory over a batch of queries, and the op does not."""
    core = """kt = Transpose <perm = [0, 1, 3, 2]> (k) scores = MatMul(q, kt)
        p = Softmax(scores) o = MatMul(p, v)"""
    model = layer(core, memory="m", inputs=", float[n,s,10] m")
    keywords = {"rewrite_ops": True, "skip_rewrite": "fold-heads"}
    trusting = optimized(model, SIZES, **keywords, distinct_dims=False)
    distinct = optimized(model, SIZES, **keywords)
    assert trusting.report.after.transposes == 0 < distinct.report.after.transposes
    assert layoutopt.check(model, distinct.model)
    advice = "--no-distinct-dims, if the dims named 'n' are always equal"
    assert advice in str(layoutopt.explain(model, **keywords))


def test_scores_of_an_unknown_length_keep_their_transpose():
    """onnx takes that length for 0, and would refuse a Reshape that copies it."""
    model = parse(
        f"""(float[2,1,t,4] q, float[2,1,s,4] k, float[n,3,5] x) =>
        (float[?,?,?,?] y, float[n,3,5] z) {{
        o, "", "", scores = Attention(q, k, k) y = {HEADS} (scores)
        a = Transpose <perm = [1, 2, 0]> (x) b = Relu(a) z = Transpose <perm = [2, 0, 1]> (b) }}""",
        opset=23,
        ir_version=11,
    )
    assert optimized(model, SIZES).report.after.transposes == 1


def test_the_rank_of_queries_stays_known_where_scores_are_read():
    """Only the Reshape tells it to onnx, which would otherwise take the scores for a scalar."""
    model = parse(
        f"""(float[] x, float[2,1,7,5] k) => (float[?,?,?,?] y) {{
        a = Transpose <perm = [2, 0, 1]> (x) b = Reshape(a, one_head) q = {HEADS} (b)
        o, "", "", scores = Attention(q, k, k) y = {HEADS} (scores) }}""",
        opset=23,
        ir_version=11,
        one_head=integers(0, 0, 1, -1),
    )
    result, feeds = layoutopt.optimize(model), {"x": signed(4, 5, 2), "k": signed(2, 1, 7, 5)}
    np.testing.assert_allclose(run(result.model, feeds)[0], run(model, feeds)[0], atol=1e-6)
    assert result.report.changed


def test_a_model_is_left_if_a_change_would_show_onnx_a_width_of_zero():
    """onnx knows no rank behind a computed axis, and so has no width to get wrong."""
    model = parse(
        """(float[n,t,24] q, float[1,n,t,c] x) => (float[n,t,7] y) {
        axis = Sub(one, one) s = Squeeze(x, axis)
        a = Transpose <perm = [1, 2, 0]> (s) b = Relu(a) v = Transpose <perm = [2, 0, 1]> (b)
        o = Attention <q_num_heads = 6, kv_num_heads = 6> (q, q, v) y = MatMul(o, w) }""",
        opset=23,
        ir_version=11,
        one=integers(1),
        w=(24, 7),
    )
    result = layoutopt.optimize(model)
    assert result.model == model
    assert "wrong shape for a result of Attention" in result.report.warnings[0]

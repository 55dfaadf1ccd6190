"""A place that looks like a pattern keeps the reason why it is no match."""

import numpy as np
import pytest

from fuzz.generate import generate
from layoutopt.files.load import load
from layoutopt.options import resolve_options
from layoutopt.patterns import cuts
from layoutopt.patterns.matching import SAME_OPS, find_matches, near_misses
from layoutopt.plan.strip import LayerGraph
from layoutopt.rules.traits import ALL_REWRITES
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from models import integers, needs_attention, parse
from patterns.test_attention import APPEND, CACHE, layer, spelled_out
from patterns.test_norms import CENTRED

KINDS = {SAME_OPS, *ALL_REWRITES} - {"split-as-slices"}  # that matches any Split
SUBJECTS = [
    *("boolean-index", "dense-layer", "fused-projection", "joined-features", "patch-embedding"),
    *("rolled-windows", "spelled-norm", "unfolded-patches"),
    pytest.param("spelled-attention", marks=needs_attention),
]


def stripped(proto, **keywords):
    model, options = import_model(load(proto)), resolve_options(**keywords)
    infer_shapes(model, options)
    return LayerGraph(model, options)


def reasons(proto, **keywords):
    return [each.reason for each in near_misses(stripped(proto, **keywords), KINDS)]


def attention(middle, outputs="", inputs="", opset=23):
    """`middle` leads from the scores s to their weights p."""
    return parse(
        f"""(float[2,3,5,4] q, float[2,3,4,7] kt, float[2,3,7,6] v {inputs}) =>
        (float[2,3,5,6] y {outputs}) {{ s = MatMul(q, kt) {middle} y = MatMul(p, v) }}""",
        opset=opset,
        low=np.float32(-1e4),
    )


def norm(body=CENTRED, x="float[2,5,7]", opset=18, dtype=np.float32):
    numbers = {"two": 2, "eps": 0.01, "gain": [2] * 7, "bias": [3] * 7}
    weights = {name: np.array(number, dtype) for name, number in numbers.items()}
    if opset < 18:
        body = body.replace("ReduceMean", "ReduceMean <axes = [-1]>").replace(", axes)", ")")
    return parse(f"({x} x) => ({x} y) {{ {body} }}", opset=opset, axes=integers(-1), **weights)


def projection(more="", outputs=""):
    return parse(
        f"""(float[2,5,3] x) => (float[2,5,4] a, float[2,5,4] b {outputs}) {{
        p = MatMul(x, w) a, b = Split <axis = 2, num_outputs = 2> (p) {more} }}""",
        w=(3, 8),
    )


PLAIN = "p = Softmax(s)"
MISSES = {
    "the opset is 17, and attention needs 23": attention(PLAIN, opset=17),
    "its mask may have another batch than its queries": spelled_out("n,1,1,t", opset=17),
    "its Softmax does not run along the last axis": attention("p = Softmax <axis = 2> (s)"),
    "the result of its Softmax is needed elsewhere": attention(PLAIN, ", float[2,3,5,7] p"),
    "the result of its MatMul is needed elsewhere": attention(PLAIN, ", float[2,3,5,7] s"),
    "its scores get more than a scale and a mask": attention(
        "m = Where(hide, low, s) p = Softmax(m)", inputs=", bool[2,1,5,7] hide"
    ),
    "it changes type on the way to or from its Softmax": attention(
        "a = Cast <to = 11> (s) b = Softmax(a) p = Cast <to = 1> (b)"
    ),
    "taking over its cache would shift its causal mask": layer(
        f"{APPEND} o = Attention <is_causal = 1> (q, all_k, all_v)", **CACHE
    ),
    "its input has dynamic dims": norm(x="float[n,5,7]"),
    "its type is not float32": norm(x="double[2,5,7]", dtype=np.float64),
    "the opset is 13, and LayerNormalization needs 17": norm(opset=13),
    "it is an RMS norm, or otherwise unlike a layer or group norm": norm(
        CENTRED.replace("m = ReduceMean(x, axes) d = Sub(x, m)", "d = Identity(x)")
    ),
    "its weight is needed elsewhere": projection("c = MatMul(x, w)", ", float[2,5,8] c"),
}


@needs_attention
@pytest.mark.parametrize("reason", MISSES)
def test_a_near_miss_says_why(reason):
    assert reasons(MISSES[reason]) == [reason]


def test_a_node_that_the_user_excludes_is_the_reason():
    assert reasons(norm(), exclude_op="Pow") == ["its Pow must stay as it is"]


@pytest.mark.parametrize(
    "body",
    [
        "p = Softmax(x) y = MatMul(p, w)",
        "a = Mul(x, x) b = Add(a, w) y = Sqrt(b)",
        "p = MatMul(x, w) a, b = Split <axis = 0, num_outputs = 2> (p) y = Add(a, b)",
    ],
)
def test_the_same_ops_in_another_role_are_no_near_miss(body):
    assert not reasons(parse(f"(float[4,4] x) => (float[?,?] y) {{ {body} }}", w=(4, 4)))


@pytest.mark.parametrize("subject", SUBJECTS)
def test_in_random_graphs_a_near_miss_has_a_reason_and_is_no_match(subject):
    for seed in range(12):
        graph = stripped(generate(seed, subject).model)
        matches, misses = find_matches(graph, KINDS), near_misses(graph, KINDS)
        matched = {(each.kind, each.node) for each in matches}
        assert all(each.reason and (each.kind, each.node) not in matched for each in misses)
        assert all(each.recipes().keys() <= each.nodes for each in matches)


def test_a_weight_is_read_only_for_the_recipes_and_only_once(monkeypatch):
    read, contents = [], cuts.contents
    monkeypatch.setattr(cuts, "contents", lambda value: read.append(value.name) or contents(value))
    (match,) = find_matches(stripped(projection()), KINDS)
    assert not read
    assert match.recipes() is match.recipes()
    assert read == ["w"]

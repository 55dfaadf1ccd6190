"""The default target avoids what some consumer mishandles, and `fewest` does not."""

import numpy as np
import pytest

import layoutopt
from layoutopt.rules.traits import WORKAROUNDS
from layoutopt.target.loader import load_target
from models import (
    attribute,
    codes,
    integers,
    left,
    ops,
    optimized,
    parse,
    signed,
    target_file,
    tensors,
)


def around(layer, first="TO_FIRST", last="TO_LAST", shape="2,4,6,3", **keywords):
    rank = ",".join("?" * len(shape.split(",")))
    body = f"a = {first} (x) b = {layer} y = {last} (b)"
    return parse(f"(float[{shape}] x) => (float[{rank}] y) {{ {body} }}", **keywords)


def resized(mode, *scales):
    return around(f'Resize <mode = "{mode}"> (a, "", s)', s=np.float32([1, 1, *scales]))


def transpose(*perm):
    return f"Transpose <perm = {list(perm)}>"


HAZARDS = {
    "nearest-resize-channels-last": resized("nearest", 2, 3),
    "linear-enlarge-channels-last": resized("linear", 2, 3),
    "linear-shrink-channels-last": resized("linear", 0.5, 0.5),
    "points-as-batch": around("BatchNormalization(a, k, k, k, k)", k=(3,)),
    "prelu-channels-last": around("PRelu(a, k)", k=(3, 1, 1)),
    "mirror-pad-off-last-axes": around(
        'Pad <mode = "reflect"> (a, p)', p=integers(0, 0, 1, 2, 0, 0, 2, 1)
    ),
    "einsum-reordered": around('Einsum <equation = "nchw,cd->ndhw"> (a, k)', k=(3, 7)),
    "gemm-transposes-first": parse(
        "(float[5,3] x) => (float[3,7] y) { a = Transpose(x) y = Gemm(a, k) }", k=(5, 7)
    ),
    "batch-axis-moved": parse(
        f"""(float[2,3,5] x) => (float[2,3,5] y) {{
        a = {transpose(1, 0, 2)} (x) c = Trilu(a) d = {transpose(1, 0, 2)} (c)
        e = Softmax(d) f = {transpose(1, 0, 2)} (e) g = Trilu(f) y = {transpose(1, 0, 2)} (g) }}"""
    ),
    "high-rank-transpose": parse(
        f"""(float[2,5,7,12] x) => (float[2,35,12] y) {{ a = {transpose(0, 2, 1, 3)} (x)
        b = Reshape(a, s) c = {transpose(0, 1, 3, 2)} (b) y = Reshape(c, r) }}""",
        s=integers(0, 35, 4, 3),
        r=integers(0, 35, 12),
    ),
    "high-rank-layer": parse(
        f"""(float[2,3,4,5,6,7] x) => (float[2,3,4,5,6,7] y) {{
        a = {transpose(0, 2, 4, 1, 5, 3)} (x) b = Mul(a, k)
        y = {transpose(0, 3, 1, 5, 2, 4)} (b) }}""",
        k=(4, 6, 1, 1, 1),
    ),
    "keep-recurrent-transpose": parse(
        f"""(float[t,3,4] x) => (float[3,t,10] y) {{
        a = GRU <hidden_size = 5, direction = "bidirectional"> (x, k, r)
        b = {transpose(0, 2, 1, 3)} (a) c = Reshape(b, s) y = {transpose(1, 0, 2)} (c) }}""",
        k=(2, 15, 4),
        r=(2, 15, 5),
        s=integers(0, 0, 10),
    ),
}


@pytest.mark.parametrize("trait", HAZARDS)
def test_a_forbidden_trait_costs_a_transpose_that_fewest_removes(trait, tmp_path):
    model, alone = HAZARDS[trait], f"base = 'fewest'\ntraits.{trait} = 'forbidden'"
    if trait in WORKAROUNDS:
        alone = f"base = 'fewest'\nworkarounds = ['{trait}']"
    fewest = left(model, target="fewest")
    assert left(model) > fewest
    assert left(model, target=target_file(tmp_path, alone)) > fewest


def test_each_trait_that_the_default_forbids_is_tested():
    portable = load_target("portable")
    below = {"group-integer-reshapes", "shield-quantized-gemm", "mean-over-image-channels"}
    below.add("norm-gains-axes")
    avoided = {*filter(portable.forbids, portable.traits), *portable.workarounds}
    assert avoided == {*HAZARDS, *below, "keep-high-rank-idioms"}


@pytest.mark.parametrize(("target", "rank"), [("portable", 3), ("fewest", 4)])
def test_a_mean_over_the_channels_runs_on_an_image_only_for_fewest(target, rank):
    model = around("ReduceMean(a, k)", "TO_LAST", "TO_FIRST", k=integers(3))
    after = optimized(model, target=target).model
    (mean,) = (node for node in after.graph.node if node.op_type == "ReduceMean")
    assert (tensors(after)[mean.output[0]].ndim, ops(after)["Transpose"]) == (rank, 0)


@pytest.mark.parametrize(("target", "shields"), [("portable", 1), ("fewest", 0)])
def test_a_gemm_with_a_quantized_bias_does_not_come_to_read_its_weight_bare(target, shields):
    model = parse(
        """(float[3,5] x) => (float[3,7] y) { d = DequantizeLinear(k, s) t = Transpose(d)
        e = DequantizeLinear(c, s) y = Gemm(x, t, e) }""",
        k=codes(7, 5),
        c=codes(7, dtype=np.int32),
        s=np.float32(0.02),
    )
    found = ops(optimized(model, target=target).model)
    assert (found["Transpose"], found["Identity"]) == (0, shields)


@pytest.mark.parametrize(
    ("target", "writer", "reader"),
    [
        ("portable", "DequantizeLinear", "QuantizeLinear"),
        ("fewest", "QuantizeLinear", "DequantizeLinear"),
    ],
)
def test_a_new_reshape_of_quantized_data_gets_a_group_of_its_own(target, writer, reader):
    model = parse(
        """(float[2,4,5,1] x) => (float[2,7,4,5] y) { q = QuantizeLinear(x, s, z)
        a = TO_FIRST (q) d = DequantizeLinear(a, s, z) y = Conv(d, k) }""",
        s=np.float32(0.05),
        z=np.uint8(120),
        k=(7, 1, 1, 1),
    )
    types = [node.op_type for node in optimized(model, target=target).model.graph.node]
    at = types.index("Reshape")
    assert types[at - 1 : at + 2] == [writer, "Reshape", reader]


@pytest.mark.parametrize(
    "model",
    [
        around("PRelu(a, k)", k=(1,)),
        around("Pad(a, p)", p=integers(0, 0, 1, 2, 0, 0, 2, 1)),
        around("ReduceMax(a, k)", "TO_LAST", "TO_FIRST", k=integers(3)),
        around('Resize (a, "", s)', "TO_LAST", "TO_FIRST", s=np.float32([1, 2, 3, 1])),
    ],
    ids=["one slope", "zero padding", "another reduction", "a resize to channels first"],
)
def test_what_only_resembles_a_hazard_is_not_avoided(model):
    assert left(model) == 0


def test_the_report_names_who_mishandles_the_result():
    model = HAZARDS["prelu-channels-last"]
    report = layoutopt.optimize(model, rewrite_ops=True).report
    (risk,) = report.risks
    assert all(word in risk for word in ("ncnn", "OpenCV", "prelu-channels-last"))
    assert f"risk: {risk}" in str(report)
    assert report.to_dict()["risks"] == [risk]
    assert not layoutopt.optimize(model).report.risks
    assert not layoutopt.optimize(around("Relu(a)"), rewrite_ops=True).report.risks


def test_rewrite_ops_keeps_the_prohibitions_of_a_named_target():
    assert left(HAZARDS["prelu-channels-last"], rewrite_ops=True, target="portable") == 2


def test_the_report_warns_of_weights_that_a_quantizer_would_miss_and_sums_up_rewrites():
    heads = " ".join(
        f"p{i} = MatMul(x, k{i}) r{i} = Reshape(p{i}, s) y{i} = {transpose(0, 2, 1, 3)} (r{i})"
        for i in range(3)
    )
    outputs = ", ".join(f"float[n,3,t,4] y{i}" for i in range(3))
    weights = {f"k{i}": (6, 12) for i in range(3)}
    model = parse(
        f"(float[n,t,6] x) => ({outputs}) {{ {heads} }}", s=integers(0, 0, 3, 4), **weights
    )
    notes = optimized(model, rewrite_ops=True).report.notes()
    assert [line for line in notes if line.startswith("rewrote")] == [
        "rewrote 3 MatMul nodes (fold-heads)"
    ]
    assert any("miss 3 of the weights, so quantize first" in line for line in notes)


@pytest.mark.parametrize(
    ("perm", "merged"), [((0, 2, 4, 1, 3, 5), True), ((0, 1, 3, 2, 4, 5), False)]
)
def test_a_high_rank_transpose_takes_in_a_neighbour_only_if_it_needs_that_rank(perm, merged):
    """The first unfolds patches. The second moves windows, which NPUs do at rank 4."""
    model = parse(
        f"""(float[1,7,6,20] x) => (float[?,?,7] y) {{ a = TO_LAST (x) b = Reshape(a, parts)
        c = {transpose(*perm)} (b) y = Reshape(c, rows) }}""",
        parts=integers(1, 3, 2, 4, 5, 7),
        rows=integers(10, 12, 7),
    )
    assert optimized(model).report.after.transposes == 2 - merged


def test_an_unfold_keeps_the_transpose_by_which_its_rank_is_lowered():
    model = parse(
        f"""(float[1,2,3,5,7] x) => (float[1,15,12] y) {{ a = Gather <axis = 4> (x, k)
        b = {transpose(0, 1, 2, 4, 3, 5)} (a) c = Reshape(b, s) y = {transpose(0, 2, 1)} (c) }}""",
        k=integers(0, 1, 2, 4, 5, 6).reshape(2, 3),
        s=integers(1, 12, 15),
    )
    assert (left(model), left(model, target="fewest")) == (2, 1)


def test_new_pads_are_not_raw_bytes():
    """Rockchip's toolkit crashes on those before a Conv."""
    after = optimized(around("Pad(a, p)", p=integers(0, 0, 1, 2, 0, 0, 3, 4))).model
    assert [list(each.int64_data) for each in after.graph.initializer] == [[0, 1, 2, 0, 0, 3, 4, 0]]


def test_a_norm_of_pooled_channels_keeps_to_the_last_axis():
    text = """(float[2,3,5,7] x) => (float[2,3,1,1] y) {
        p = GlobalAveragePool(x) a = TO_LAST (p)
        b = LayerNormalization(a, k, k) y = TO_FIRST (b) }"""
    model = parse(text, k=signed(3))
    result = optimized(model).model
    assert attribute(result, "LayerNormalization", "axis") in (None, -1)
    assert "Transpose" not in ops(result)
    assert attribute(optimized(model, target="fewest").model, "LayerNormalization", "axis") == -3

"""The one price: what the solver minimizes is what the written model costs."""

import logging
from dataclasses import replace

import numpy as np
import pytest

import layoutopt
from fuzz.generate import generate
from layoutopt.files.load import load
from layoutopt.files.stubs import filled
from layoutopt.ir.names import Namer
from layoutopt.options import resolve_options
from layoutopt.plan.planner import make_plan
from layoutopt.plan.price import CostModel, total
from layoutopt.plan.strip import LayerGraph
from layoutopt.rewrite.scope import rewrite
from layoutopt.serde.exporter import export_model
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.loader import load_target
from models import integers, needs_attention, ops, optimized, parse, signed, target_file


def imported(proto, options):
    model = import_model(load(proto))
    infer_shapes(model, options)
    return model


def is_plain(model):
    """With every size known and one scope, a fresh import knows no more than the planner did."""
    values = [value for graph in model.scopes() for value in graph.values()]
    known = all(v.shape is not None and all(type(d) is int for d in v.shape) for v in values)
    return known and len([*model.scopes()]) == 1


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"rewrite_ops": True},
        {"target": replace(load_target("fewest"), objective="cost")},
        {"target": replace(load_target("webgpu"), pushes_through=(), absorbs=("size-one-axes",))},
    ],
    ids=["default", "rewrite-ops", "by-rates", "channels-last"],
)
def test_the_total_of_the_solver_is_the_price_of_the_written_model(keywords):
    options, compared = resolve_options(**keywords), 0
    costs = CostModel(options)
    for seed in range(150):
        model = imported(generate(seed).model, options)
        if not is_plain(model):
            continue
        before, stripped = costs.price_of(model), LayerGraph(model, options)
        plan = make_plan(stripped, costs)
        names = [value.name for value in model.graph.values()]
        step = rewrite(stripped, plan, Namer([*names, *(node.name for node in model.nodes())]))
        if plan.changes and not step.stuck:
            infer_shapes(step.model, options)
            written = costs.price_of(imported(filled(export_model(step.model)), options))
            foreseen = total([before, plan.change])
            assert (written.cost, written.transposes) == (foreseen.cost, foreseen.transposes), seed
            compared += 1
    assert compared >= 25


@pytest.mark.parametrize(("kernel_ops", "blocks"), [(("Conv",), 1), (("DepthToSpace",), 0)])
def test_no_transpose_becomes_a_block_move_that_the_consumer_would_turn(kernel_ops, blocks):
    model = parse(
        """(float[3,3,5,7] x) => (float[5,3,7,3] y) { y = Transpose <perm = [2, 0, 3, 1]> (x) }"""
    )
    target = replace(load_target("webgpu"), kernel_ops=kernel_ops)
    assert ops(optimized(model, target=target).model)["DepthToSpace"] == blocks


def softmax_between_transposes(rows):
    return parse(
        f"""(float[2,{rows},5] x) => (float[2,{rows},5] y) {{
            t = Transpose <perm = [2, 0, 1]> (x) s = Softmax (t)
            y = Transpose <perm = [1, 2, 0]> (s) }}"""
    )


@pytest.mark.parametrize("objective", ["count", "cost"])
@pytest.mark.parametrize("rows", [3, 700, 90_000])
@pytest.mark.parametrize(("price", "transposes"), [(1.9, 0), (2.1, 2), (40, 2)])
def test_a_price_is_so_many_transposes_at_any_size(tmp_path, objective, rows, price, transposes):
    text = f'objective = "{objective}"\nbase = ""\n[traits]\nsoftmax-off-last-axis = {price}'
    report = layoutopt.optimize(
        softmax_between_transposes(rows), target=target_file(tmp_path, text)
    )
    assert report.report.after.transposes == transposes


def test_no_price_buys_a_broken_limit(tmp_path):
    text = 'base = ""\n[axes]\nSoftmax = [-1]\n[traits]\nlayer-moved = 1000000'
    model = parse("(float[2,3,5] x) => (float[2,3,5] y) { y = Softmax <axis = 1> (x) }")
    report = optimized(model, target=target_file(tmp_path, text)).report
    assert (report.after.transposes, report.target.off_accelerator) == (2, ())


def two_attentions():
    """The first is between projections, where the op saves Transposes. The second has none."""
    heads = "Transpose <perm = [0, 2, 1, 3]>"
    return parse(
        f"""(float[2,5,12] x, float[2,3,7,4] q2, float[2,3,4,9] k2, float[2,3,9,4] v2)
            => (float[2,5,12] y, float[2,3,7,4] z) {{
            qp = MatMul (x, a) kp = MatMul (x, b) vp = MatMul (x, c)
            qr = Reshape (qp, parted) kr = Reshape (kp, parted) vr = Reshape (vp, parted)
            q = {heads} (qr) k = Transpose <perm = [0, 2, 3, 1]> (kr) v = {heads} (vr)
            scores = MatMul (q, k) p = Softmax (scores) o = MatMul (p, v)
            back = {heads} (o) y = Reshape (back, merged)
            scores2 = MatMul (q2, k2) p2 = Softmax (scores2) z = MatMul (p2, v2) }}""",
        opset=23,
        ir_version=11,
        parted=integers(2, 5, 3, 4),
        merged=integers(2, 5, 12),
        **{name: np.roll(signed(12, 12), i) for i, name in enumerate("abc")},
    )


@needs_attention
@pytest.mark.parametrize(("price", "fused"), [(0, 1), (3, 1), (5, 0)])
def test_a_pattern_is_replaced_match_by_match_where_it_earns_its_price(tmp_path, price, fused):
    text = f'base = ""\nrewrites = ["attention"]\n[traits]\nattention = {price}'
    found = ops(optimized(two_attentions(), target=target_file(tmp_path, text)).model)
    assert (found["Attention"], found["Softmax"]) == (fused, 2 - fused)


def test_one_plan_is_the_rule_and_the_log_says_so(caplog):
    with caplog.at_level(logging.DEBUG, "layoutopt"):
        layoutopt.optimize(softmax_between_transposes(3), target="fewest")
    rounds = [message for message in caplog.messages if message.startswith("round")]
    assert len(rounds) == 1
    assert "transposes=2" in rounds[0]
    assert "transposes=0" in caplog.messages[-1]

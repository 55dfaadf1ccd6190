"""The quick form of the fuzzer, and the replay of what it has found."""

from collections import Counter
from functools import partial

import pytest

import layoutopt
from fuzz.campaign import Sandbox, verdict_on
from fuzz.case import REGRESSIONS, Case, all_nodes
from fuzz.generate import generate
from fuzz.generators import GENERATORS
from fuzz.runtime import newest_opset
from fuzz.sabotage import hunt, stale, targets, verdict_in_any_form, verdict_when_broken
from fuzz.shrink import shrink
from layoutopt.ops.registry import OPS
from layoutopt.rules.traits import ALL_REWRITES, REWRITES

REWRITTEN_OPS = {
    **dict.fromkeys(["matmul-to-conv", "swap-matmul", "fold-heads"], "MatMul"),
    **dict.fromkeys(["conv-to-matmul", "first-conv"], "Conv"),
    "layer-norm": "LayerNormalization",
    "batch-norm": "BatchNormalization",
    "instance-norm": "InstanceNormalization",
    "global-pool": "GlobalAveragePool",
    "softmax": "Softmax",
    "depth-to-space": "DepthToSpace",
    "blocks-into-conv": "blocks-then-conv",
    "batch-into-dilation": "space-to-batch",
    "conv-transpose": "conv-then-shuffle",
    "attention": "spelled-attention",
    "split-projection": "fused-projection",
    "compress": "boolean-index",
    "fuse-norm": "spelled-norm",
    "fuse-bias": "dense-layer",
    "rolls-as-gather": "rolled-windows",
    "patches-as-conv": "unfolded-patches",
    "split-patch-conv": "patch-embedding",
    "split-wide-window": "wide-window",
    "split-conv": "split-heads-of-convs",
    "slice-heads": "products-by-head",
    **dict.fromkeys(["fold-shapes", "split-as-slices"], "computed-sizes"),
}

# Python warns of a fork as soon as numpy has started its threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


def test_every_op_with_a_rule_has_a_generator():
    assert not {op for op, family in OPS.items() if family.rule} - GENERATORS.keys()


def test_a_seed_always_gives_the_same_case():
    assert [generate(seed) for seed in range(10)] == [generate(seed) for seed in range(10)]


def test_random_graphs(sandbox):
    verdicts = {seed: sandbox.judge_seed(seed) for seed in range(250)}
    assert not {seed: str(each.failure) for seed, each in verdicts.items() if each.failure}
    outcomes = Counter(verdict.outcome for verdict in verdicts.values())
    assert outcomes["improved"] > 0.6 * outcomes.total()


@pytest.mark.parametrize("kind", ALL_REWRITES)
def test_random_graphs_reach_each_rewrite(sandbox, kind):
    if kind == "attention" and newest_opset() < 23:
        pytest.skip("this onnxruntime does not run opset 23")
    judge = partial(verdict_in_any_form, rewrite_ops=True) if kind in REWRITES else verdict_on
    for seed in range(1000):
        verdict = sandbox.judge_seed(seed, REWRITTEN_OPS[kind], judge)
        assert verdict.failure is None, f"seed {seed}"
        if kind in verdict.rewrites:
            return
    pytest.fail("no graph was rewritten in this way")


@pytest.mark.parametrize("path", sorted(REGRESSIONS.glob("*.txt")), ids=lambda path: path.stem)
def test_regression(sandbox, path):
    verdict = sandbox.judge(Case.from_text(path.read_text()))
    assert verdict.failure is None
    if verdict.outcome == "unrunnable":
        pytest.skip("this onnxruntime cannot run the original")


def test_a_round_that_measures_worse_does_not_cost_the_other_gains():
    case = Case.from_text((REGRESSIONS / "pinned_dim_spoils_the_round.txt").read_text())
    assert layoutopt.optimize(case.model).report.after.transposes == 1


def test_each_rule_is_caught_when_it_goes_stale(sandbox):
    families = [ops for fault, ops in targets() if fault is stale]
    assert len(families) > 20
    assert not [ops for ops in families if not hunt(sandbox, stale, ops, limit=500)]


def broken_softmax(case):
    return verdict_when_broken(stale, ["Softmax"], case)


def test_a_failure_shrinks_to_a_fixture_that_still_fails(sandbox):
    cases = (generate(seed, "Softmax") for seed in range(100, 500))
    for case in (case for case in cases if 10 < len(case.model.graph.node) < 16):
        if failure := sandbox.judge(case, broken_softmax).failure:
            break
    small, failure = shrink(case, failure, sandbox, broken_softmax)
    replayed = Case.from_text(small.to_text(failure))
    assert len(list(all_nodes(replayed.model))) <= 6
    assert sandbox.judge(replayed, broken_softmax).failure.kind == failure.kind
    assert sandbox.judge(replayed, verdict_in_any_form).outcome == "improved"

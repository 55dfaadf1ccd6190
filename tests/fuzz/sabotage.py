"""Breaks one rule at a time, to show that the fuzzer notices."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from layoutopt.ops.lookup import rule_for
from layoutopt.ops.registry import OPS
from layoutopt.plan import candidates
from layoutopt.rules.rule import In, Step, itself

from .campaign import verdict_on
from .generate import opsets_of

_KEEP_THE_NODE = """Relu Dropout Add com.microsoft.BiasGelu Det MaxPool PRelu com.microsoft.QGemm
com.microsoft.MatMulNBits SimplifiedLayerNormalization com.microsoft.SkipLayerNormalization"""
"""An op for each rule whose recipe is always the node as it was, which cannot go stale."""


def flipped(node, rule, choice):
    """The rule's own recipe, but it reads an operand back to front along its longest axis."""
    shape, operand = choice.layouts[0].shape, In(rule.inputs[0])
    size, axis = max(((d, i) for i, d in enumerate(shape) if isinstance(d, int)), default=(0, 0))
    if size < 2:
        return choice.recipe()
    steps = [Step("Gather", [operand, np.arange(size)[::-1]], ["flipped"], {"axis": axis})]
    for step in choice.recipe() or [itself(node)]:
        inputs = ["flipped" if isinstance(i, In) and i == operand else i for i in step.inputs]
        steps.append(replace(step, inputs=inputs))
    return steps


def stale(node, rule, choice):
    """The node as it was, though its operands have moved."""
    return [itself(node)]


_SYMPTOMS = {flipped: ["wrong output"], stale: ["wrong output", "does not run", "checker"]}


def targets():
    """Each fault, with the ops whose rule it breaks: one op is flipped, a family goes stale."""
    families = {}
    for op, family in sorted(OPS.items()):
        if family.rule and opsets_of(op):
            families.setdefault(family.rule, []).append(op)
    for rule, ops in families.items():
        if all(rule is not OPS[op].rule for op in _KEEP_THE_NODE.split()):
            yield stale, ops
        yield from ((flipped, [op]) for op in ops if op != "ConstantOfShape")  # it has no operand


def verdict_in_any_form(case, **keywords):
    """The verdict for the target that forbids no form, so that every rule has its turn."""
    return verdict_on(replace(case, keywords=case.keywords | {"target": "fewest", **keywords}))


def verdict_when_broken(fault, ops, case):
    """The verdict on a case while the rule for `ops` gives the recipes of `fault`."""

    def broken_rule_for(node, *arguments):
        rule = rule_for(node, *arguments)

        def propose(proposer, *suggestion):
            for choice in proposer(*suggestion):
                yield choice._replace(recipe=partial(fault, node, rule, choice))

        proposers = tuple(partial(propose, proposer) for proposer in rule.proposers)
        return replace(rule, proposers=proposers) if node.op in ops else rule

    with mock.patch.object(candidates, "rule_for", broken_rule_for):
        return verdict_in_any_form(case)


def hunt(sandbox, fault, ops, limit):
    """How many graphs it takes to catch a fault, and the failure. None if `limit` are too few."""
    judge = partial(verdict_when_broken, fault, ops)
    for seed in range(limit):
        op = ops[seed % len(ops)]
        failure = sandbox.judge_seed(seed, op, judge, confirm=False).failure
        if (
            failure
            and failure.kind in _SYMPTOMS[fault]
            and not sandbox.judge_seed(seed, op, verdict_in_any_form).failure
        ):
            return seed + 1, failure
    return None

"""The records of the custom ops that the caller describes."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from layoutopt.ir.dims import Shape
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape, wrap_axis
from layoutopt.ops.elementwise import BROADCASTING
from layoutopt.ops.registry import AXES_REMAPPED, Family, type_of
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, whole
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import AxisRule, Context, Recipe, Rule, itself
from layoutopt.rules.shapes import unknown_dims


def _rule(node: Node, context: Context, rule: AxisRule) -> Rule:
    labels = whole(node.input(rule.inputs[0])).labels
    inputs = {i: whole(node.input(i), labels) for i in rule.inputs if node.input(i)}
    named: dict[str, Any] = {}
    for name in rule.axis_attributes:
        given = node.attribute(name)
        if isinstance(given, int):
            named[name] = wrap_axis(given, len(labels))
        elif isinstance(given, list) and all(isinstance(axis, int) for axis in given):
            named[name] = [wrap_axis(axis, len(labels)) for axis in given]
        else:
            raise Unknown(f"its attribute {name!r} does not name axes")
    listed = {name: node.attribute(name) for name in rule.per_axis_attributes}
    for name, entries in listed.items():
        if not isinstance(entries, list) or len(entries) != len(labels):
            raise Unknown(f"its attribute {name!r} does not have an entry for each axis")

    def recipe(arrangement: Arrangement) -> Recipe:
        perm = arrangement.perm
        moved = {name: np.argsort(perm)[axes].tolist() for name, axes in named.items()}
        moved |= {name: [entries[axis] for axis in perm] for name, entries in listed.items()}
        return [itself(node, attributes=moved)]

    outputs = [value if index in rule.outputs else None for index, value in enumerate(node.outputs)]
    part, kinds = node.rewired(node.inputs, outputs), dict.fromkeys(labels, Kind.WHOLE)
    return axiswise(
        part, context, Form(recipe), inputs=inputs, result=labels, kinds=kinds, same_rank=True
    )


def described(elementwise: Iterable[str], rules: Mapping[str, AxisRule]) -> dict[str, Family]:
    """A record for each op in the keywords `elementwise` and `rules`."""

    def family(rule: AxisRule) -> Family:
        def shapes(node: Node, facts: Facts) -> list[Shape | None]:
            rank = len(input_shape(node, rule.inputs[0]))
            return [
                unknown_dims(rank) if i in rule.outputs else None for i in range(len(node.outputs))
            ]

        def types(node: Node) -> list[int]:
            return [
                type_of(node, rule.inputs[0]) * (i in rule.outputs)
                for i in range(len(node.outputs))
            ]

        return Family(AXES_REMAPPED, partial(_rule, rule=rule), shape=shapes, types=types)

    families = dict.fromkeys(elementwise, BROADCASTING)
    return families | {op: family(rule) for op, rule in rules.items()}

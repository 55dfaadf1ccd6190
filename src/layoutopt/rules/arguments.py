"""Rewrites the inputs that name a node's axes, whether they are constant or not."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from layoutopt.files.payload import Array
from layoutopt.ir.dims import static
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, operand
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, outputs_like, whole
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, In, Recipe, Rule, Step, itself


def like_input(node: Node, index: int, entries: Sequence[int] | int) -> Array:
    """A constant of the integer type that input `index` has."""
    return np.array(entries, helper.tensor_dtype_to_np_dtype(operand(node, index).dtype))


def is_runtime(node: Node, index: int) -> bool:
    value = node.input(index)
    return value is not None and (value.data is None or static(value.data.flat) is None)


def runtime_axes(node: Node, context: Context, index: int) -> Rule:
    """For a node whose input `index` names axes only at run time: they go through a table."""
    data = whole(node.input(0))
    if node.opset < 11 or not operand(node, index).dtype:
        raise Unknown("its axes are not a constant")

    def recipe(arrangement: Arrangement) -> Recipe:
        table = like_input(node, index, list(map(arrangement.position, data.labels)))
        return [Step("Gather", [table, In(index)], ["axes"]), itself(node, {index: "axes"})]

    kinds = dict.fromkeys(data.labels, Kind.WHOLE)
    outputs = outputs_like(node, data.labels)
    return axiswise(context, {0: data}, outputs, Form(recipe), kinds=kinds, same_rank=True)


def picked(source: Any, indexes: Sequence[int], name: str) -> Step:
    """A step that reorders a vector which is known only at run time."""
    return Step("Gather", [source, np.array(indexes, np.int64)], [name])


def reordered(node: Node, index: int, arrangement: Arrangement, halves: int = 1) -> Recipe:
    """The node with a run-time vector reordered, where each label has kept one axis."""
    perm = arrangement.perm
    indexes = [half * len(perm) + label for half in range(halves) for label in perm]
    return [picked(In(index), indexes, "vector"), itself(node, {index: "vector"})]


def takes_axes_input(op: str, opset: int) -> bool:
    return opset >= (13 if op == "ReduceSum" else 18)

"""Rewrites the arguments that depend on a node's axes, where they are known only at run time."""

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from layoutopt.ir.dims import static
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, operand
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, whole
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import (
    Argument,
    Context,
    In,
    Recipe,
    Rule,
    Sizes,
    Step,
    input_places,
    itself,
)


def is_runtime(node: Node, index: int) -> bool:
    value = node.input(index)
    return value is not None and (value.data is None or static(value.data.flat) is None)


def runtime_axes(node: Node, context: Context, index: int) -> Rule:
    """For a node whose input `index` names axes only at run time: they go through a table."""
    labels, dtype = whole(node.input(0)).labels, operand(node, index).dtype
    if node.opset < 11 or not dtype:
        raise Unknown("its axes are not a constant")

    def recipe(arrangement: Arrangement) -> Recipe:
        table = np.array([*map(arrangement.position, labels)], tensor_dtype_to_np_dtype(dtype))
        return [Step("Gather", [table, In(index)], ["axes"]), itself(node, {index: "axes"})]

    kinds = dict.fromkeys(labels, Kind.WHOLE)
    return axiswise(node, context, Form(recipe), result=labels, kinds=kinds, same_rank=True)


def reordered(node: Node, arrangement: Arrangement, known: bool = False, **runs: int) -> Recipe:
    """The node with some arguments reordered, where each label has kept one axis.

    Each has so many `runs` of an entry for each axis. A Gather does it, unless the argument is
    `known` to have entries that can be written down.
    """
    perm, places, steps = arrangement.perm, input_places(node.op, node.opset), Recipe()
    inputs, attributes = dict[int, Argument](), {}
    for name, count in runs.items():
        indexes = [run * len(perm) + label for run in range(count) for label in perm]
        if name not in places:
            attributes[name] = [node.attribute(name)[index] for index in indexes]
        elif known and (data := operand(node, places[name]).data) is not None:
            data = np.take(data, indexes)
            inputs[places[name]] = Sizes(tuple(data)) if data.dtype == object else data
        else:
            steps.append(Step("Gather", [In(places[name]), np.array(indexes, np.int64)], [name]))
            inputs[places[name]] = name
    return [*steps, itself(node, inputs, attributes)]

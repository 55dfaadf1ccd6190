"""Builds the nodes that a recipe would write, with their shapes, so that they can be priced.

Trial nodes go into no result. They leave out how a size is computed, and have no names.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown
from layoutopt.ir.orders import real_dims
from layoutopt.ops.registry import OPS
from layoutopt.rules.rule import Argument, Candidate, In, Out, Recipe, Rule, Sizes, itself


def candidate_nodes(node: Node, rule: Rule, candidate: Candidate) -> list[Node]:
    """What a layer would be under one of its candidates."""
    inputs, outputs = [*node.inputs], [*node.outputs]
    ports = [*((inputs, i) for i in rule.inputs), *((outputs, i) for i in rule.outputs)]
    for (values, index), layout in zip(ports, candidate.layouts):
        if value := values[index]:
            values[index] = replace(value, shape=real_dims(layout.shape))
    return recipe_nodes(node.rewired(inputs, outputs), candidate.recipe() or [itself(node)])


def recipe_nodes(node: Node, recipe: Recipe) -> list[Node]:
    """The steps of a recipe as nodes, which read and write the operands of `node`."""
    nodes, written = [], dict[str, Value]()
    for step in recipe:
        inputs = [_read(argument, node, written) for argument in step.inputs]
        outputs = [
            node.outputs[each.position] if isinstance(each, Out) else _written(each, written)
            for each in step.outputs
        ]
        if step.op:
            new = Node(step.op, "", inputs, outputs, node.opset, edits={**step.attributes})
        else:
            new = node.rewired(inputs, outputs)
            new.edits = {**(node.edits or {}), **step.attributes}
        if isinstance(step.outputs[0], str) and (result := outputs[0]):
            family = OPS[new.op]
            result.producer, result.dtype, result.shape = new, family.types(new)[0], step.shape
            if step.shape is None and family.shape:
                with suppress(Unknown):
                    shape = family.shape(new, Facts())
                    result.shape = shape[0] if isinstance(shape, list) else shape
        nodes.append(new)
    return nodes


def _written(result: Value | str, written: dict[str, Value]) -> Value:
    return written.setdefault(result, Value(result)) if isinstance(result, str) else result


def _read(argument: Argument, node: Node, written: Mapping[str, Value]) -> Value | None:
    if isinstance(argument, In):
        return node.inputs[argument.position]
    if isinstance(argument, Sizes):
        dims = np.array(argument.dims, object)
        return Value("", dtype=TensorProto.INT64, shape=dims.shape, data=dims)
    if isinstance(argument, np.ndarray):
        dtype = helper.np_dtype_to_tensor_dtype(argument.dtype)
        return Value("", dtype=dtype, shape=argument.shape, data=argument)
    return written[argument] if isinstance(argument, str) else argument

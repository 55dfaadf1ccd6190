"""Recipes for ``--rewrite-ops`` that spell an op out in simpler ones, which run in any layout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from layoutopt.files.weights import Array
from layoutopt.ir.model import Node
from layoutopt.ir.operands import operand
from layoutopt.rules.axiswise import Arrangement, Form
from layoutopt.rules.choices import Argument, In, Out, Recipe, Sizes, Step


def decomposed(
    node: Node, kind: str, recipe: Callable[[Node, list[int], Arrangement], Recipe], over: list[int]
) -> Form:
    """The form that `recipe` writes, working `over` these letters.

    It suits only a node with one output, whose operands share one floating-point type.
    """
    dtypes = {value.dtype for value in (*node.inputs, *node.outputs) if value}
    floats = {TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
    usable = len(dtypes) == 1 and dtypes <= floats and not any(node.outputs[1:])
    return Form(partial(recipe, node, over), lambda _: usable, rewrite=kind)


def takes_axes_input(op: str, opset: int) -> bool:
    return opset >= (13 if op == "ReduceSum" else 18)


class _Writer:
    """Collects steps. Half-precision data is widened first, since squares and sums overflow."""

    def __init__(self, node: Node, axes: list[int]) -> None:
        self.node, self.axes, self.steps = node, axes, Recipe()
        self.dtype = operand(node, 0).dtype
        self.widens = self.dtype == TensorProto.FLOAT16

    def add(self, op: str, *inputs: Argument, **attributes: object) -> str:
        name = f"{op}{len(self.steps)}"
        self.steps.append(Step(op, inputs, [name], attributes))
        return name

    def wide(self, argument: Argument) -> Argument:
        return self.add("Cast", argument, to=TensorProto.FLOAT) if self.widens else argument

    def narrow(self, argument: str) -> str:
        return self.add("Cast", argument, to=self.dtype) if self.widens else argument

    def number(self, value: float | Array) -> Array:
        return np.array(value, np.float32 if self.widens else self.numpy_type)

    @property
    def numpy_type(self) -> np.dtype[np.generic]:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    def reduce(self, op: str, data: Argument) -> str:
        if takes_axes_input(op, self.node.opset):
            return self.add(op, data, np.array(self.axes, np.int64))
        return self.add(op, data, axes=self.axes)

    def normalized(self, centred: bool) -> str:
        data = self.wide(In(0))
        if centred:
            data = self.add("Sub", data, self.reduce("ReduceMean", data))
        variance = self.reduce("ReduceMean", self.add("Mul", data, data))
        padded = self.add("Add", variance, self.number(self.node.attribute("epsilon", 1e-5)))
        return self.add("Div", data, self.add("Sqrt", padded))

    def recipe(self) -> Recipe:
        """The steps so far, with the last one writing the node's output."""
        last = self.steps[-1]
        return [*self.steps[:-1], Step(last.op, last.inputs, [Out(0)], last.attributes)]


def layer_norm(node: Node, over: list[int], arrangement: Arrangement) -> Recipe:
    writer = _Writer(node, arrangement.positions(over))
    normalized = writer.normalized(centred=node.op == "LayerNormalization")
    result = writer.add("Mul", normalized, writer.wide(In(1)))
    if node.input(2):
        result = writer.add("Add", result, writer.wide(In(2)))
    writer.narrow(result)
    return writer.recipe()


def _channel_shape(arrangement: Arrangement) -> tuple[int, ...]:
    """The shape in which a vector broadcasts along letter 1."""
    return (-1, *[1] * (len(arrangement.axes) - 1 - arrangement.position(1)))


def instance_norm(node: Node, over: list[int], arrangement: Arrangement) -> Recipe:
    writer, shape = _Writer(node, arrangement.positions(over)), _channel_shape(arrangement)
    result = writer.normalized(centred=True)
    for op, index in (("Mul", 1), ("Add", 2)):
        data = operand(node, index).data
        if data is None:
            column = writer.wide(writer.add("Reshape", In(index), Sizes(shape)))
        else:
            column = writer.number(data.reshape(shape))
        result = writer.add(op, result, column)
    writer.narrow(result)
    return writer.recipe()


def batch_norm(node: Node, over: list[int], arrangement: Arrangement) -> Recipe:
    writer, shape = _Writer(node, []), _channel_shape(arrangement)
    if any(operand(node, index).data is None for index in range(1, 5)):
        return _batch_norm_at_run_time(writer, shape)
    scale, bias, mean, variance = (
        np.asarray(operand(node, index).data, np.float64).reshape(shape) for index in range(1, 5)
    )
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        scaled = writer.add("Mul", writer.wide(In(0)), writer.number(gain))
        writer.narrow(writer.add("Add", scaled, writer.number(bias - mean * gain)))
    return writer.recipe()


def _batch_norm_at_run_time(writer: _Writer, shape: tuple[int, ...]) -> Recipe:
    scale, bias, mean, variance = (writer.wide(In(index)) for index in range(1, 5))
    padded = writer.add("Add", variance, writer.number(writer.node.attribute("epsilon", 1e-5)))
    gain = writer.add("Div", scale, writer.add("Sqrt", padded))
    shift = writer.add("Sub", bias, writer.add("Mul", mean, gain))
    if len(shape) > 1:
        gain, shift = (writer.add("Reshape", each, Sizes(shape)) for each in (gain, shift))
    writer.narrow(writer.add("Add", writer.add("Mul", writer.wide(In(0)), gain), shift))
    return writer.recipe()


def global_pool(node: Node, over: list[int], arrangement: Arrangement) -> Recipe:
    writer = _Writer(node, arrangement.positions(over))
    ops = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
    op = ops.get(node.op) or f"ReduceL{node.attribute('p', 2)}"
    writer.narrow(writer.reduce(op, writer.wide(In(0))))
    return writer.recipe()


def softmax(node: Node, over: list[int], arrangement: Arrangement) -> Recipe:
    writer = _Writer(node, arrangement.positions(over))
    data = writer.wide(In(0))
    shifted = writer.add("Sub", data, writer.reduce("ReduceMax", data))
    powers = writer.add("Exp", shifted)
    total = writer.reduce("ReduceSum", powers)
    if node.op == "Softmax":
        writer.narrow(writer.add("Div", powers, total))
    else:
        writer.narrow(writer.add("Sub", shifted, writer.add("Log", total)))
    return writer.recipe()

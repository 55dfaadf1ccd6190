"""Forms that decompose an op into simpler ones, which run in any layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from layoutopt.files.weights import Array
from layoutopt.ir.dims import Shape
from layoutopt.ir.model import Node
from layoutopt.ir.operands import operand
from layoutopt.ir.orders import Move
from layoutopt.rules.axiswise import Arrangement, Form
from layoutopt.rules.rule import Argument, In, Out, Recipe, Step, input_places
from layoutopt.rules.traits import Traits


def channel_mean(arrangement: Arrangement, over: list[int]) -> Traits:
    is_there = len(arrangement.axes) == 4 and arrangement.positions(over) == [1]
    return ("mean-over-image-channels",) if is_there else ()


def decomposed(
    node: Node, kind: str, write: Callable[["StepWriter", Arrangement], str], over: list[int]
) -> Form:
    """The form whose steps `write` adds, working `over` these labels.

    It suits only a node with one output, whose operands share one floating-point type.
    """

    def recipe(arrangement: Arrangement) -> Recipe:
        writer = StepWriter(node, arrangement.positions(over))
        result = write(writer, arrangement)
        if writer.widens:
            writer.add("Cast", result, to=writer.dtype)
        return writer.recipe()

    dtypes = {value.dtype for value in (*node.inputs, *node.outputs) if value}
    floats = {TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
    usable = len(dtypes) == 1 and dtypes <= floats and not any(node.outputs[1:])
    return Form(recipe, lambda _: usable, partial(channel_mean, over=over), kind)


class StepWriter:
    """Collects steps. Half-precision data is widened first, since squares and sums overflow."""

    def __init__(self, node: Node, axes: Sequence[int] = ()) -> None:
        self.node, self.axes, self.steps = node, list(axes), Recipe()
        self.dtype = operand(node, 0).dtype
        self.widens = self.dtype == TensorProto.FLOAT16

    def add(
        self, op: str, *inputs: Argument, shape: Shape | None = None, **attributes: object
    ) -> str:
        name = f"{op}{len(self.steps)}"
        self.steps.append(Step(op, inputs, [name], attributes, shape))
        return name

    def reshaped(self, data: Argument, old: Shape | None, new: Shape) -> Argument:
        return data if old == new else self.add("Reshape", data, shape=new)

    def moved(self, data: Argument, shape: Shape | None, step: Move) -> Argument:
        """`data`, which has `shape`, after a Reshape and a Transpose where those do anything."""
        if step.perm == tuple(sorted(step.perm)):
            return data
        parted = self.reshaped(data, shape, step.shape)
        return self.add("Transpose", parted, perm=list(step.perm), shape=step.result)

    def sliced(self, data: Argument, axis: int, span: range) -> str:
        return self.add("Slice", data, *np.array([[span.start], [span.stop], [axis]], np.int64))

    def wide(self, argument: Argument) -> Argument:
        return self.add("Cast", argument, to=TensorProto.FLOAT) if self.widens else argument

    def number(self, value: float | Array) -> Array:
        return np.array(value, "f" if self.widens else helper.tensor_dtype_to_np_dtype(self.dtype))

    def reduce(self, op: str, data: Argument) -> str:
        if "axes" in input_places(op, self.node.opset):
            return self.add(op, data, np.array(self.axes, np.int64))
        return self.add(op, data, axes=self.axes)

    def normalized(self, centred: bool) -> str:
        data = self.wide(In(0))
        if centred:
            data = self.add("Sub", data, self.reduce("ReduceMean", data))
        variance = self.reduce("ReduceMean", self.add("Pow", data, self.number(2)))
        padded = self.add("Add", variance, self.number(self.node.attribute("epsilon", 1e-5)))
        return self.add("Div", data, self.add("Sqrt", padded))

    def recipe(self, output: int = 0) -> Recipe:
        """The steps so far, with the last one writing an output of the node."""
        self.steps[-1] = replace(self.steps[-1], outputs=[Out(output)], shape=None)
        return self.steps

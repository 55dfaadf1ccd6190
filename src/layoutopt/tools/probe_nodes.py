"""The nodes of one probe. Their ops have the same form in every opset from 7 on."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, helper

from layoutopt.files.weights import Array
from layoutopt.ir.names import Namer

NAME = re.compile(r"(?P<prefix>probe_.*)_[A-Za-z]+(_[0-9]+)?")
"""Matches the names of a probe's nodes and of their outputs."""

_SAFE_SIZE = 2.0**44  # float32 can sum 2**36 squares of differences between numbers up to this
CONSTANTS: dict[str, Array] = {
    "flat": np.array([-1], np.int64),
    "one": np.ones(1, np.float32),
    "one_double": np.ones(1, np.float64),
    "inverse_safe_size": np.array([1 / _SAFE_SIZE], np.float32),
    "safe_size": np.array([_SAFE_SIZE], np.float32),
    "minus_safe_size": np.array([-_SAFE_SIZE], np.float32),
    "largest_scale": np.array([2.0**128 / _SAFE_SIZE], np.float32),
}


class Probe(NamedTuple):
    tensor: str
    summary: str
    prefix: str
    dtype: int
    """The type in which the tensor is summed."""
    needs_cast: bool

    def serialized(self, constant: Callable[[str], str]) -> bytes:
        """Serializes the nodes as a graph. `constant` gives the tensor for a key of `CONSTANTS`."""
        data: bytes = _Builder(self, constant).summarize().SerializeToString()
        return data


class _Builder:
    """Writes the nodes of one probe. Each figure is a tensor of the shape [1] until the Concat."""

    def __init__(self, probe: Probe, constant: Callable[[str], str]) -> None:
        self.probe, self.constant = probe, constant
        self.graph, self.namer = GraphProto(), Namer(())

    def summarize(self) -> GraphProto:
        add, tensor, dtype = self._add, self.probe.tensor, self.probe.dtype
        real = add("Cast", tensor, to=dtype) if self.probe.needs_cast else tensor
        flat = add("Reshape", real, self.constant("flat"))
        low, high = add("ReduceMin", flat), add("ReduceMax", flat)
        if dtype == TensorProto.DOUBLE:
            mean, std = self._moments(flat, dtype)
        else:
            mean, std = self._careful_moments(flat, low, high)
        add("Concat", low, high, mean, std, axis=0)
        self.graph.node[-1].output[0] = self.probe.summary
        return self.graph

    def _moments(self, flat: str, dtype: int) -> tuple[str, str]:
        """Adds the nodes for the mean and std. The std of fewer than two numbers is NaN."""
        add = self._add
        mean = add("ReduceMean", flat)
        deviations = add("Sub", flat, mean)
        squares = add("ReduceSum", add("Mul", deviations, deviations))  # ReduceSumSquare drifts
        one = self.constant("one_double" if dtype == TensorProto.DOUBLE else "one")
        freedom = add("Sub", add("Cast", add("Size", flat), to=dtype), one)
        return mean, add("Div", add("Sqrt", squares), add("Sqrt", freedom))

    def _careful_moments(self, flat: str, low: str, high: str) -> tuple[str, str]:
        """Works like `_moments`, but stays accurate in float32, since many runtimes lack float64.

        Huge values, as in an attention mask, are scaled down so that no sum overflows; otherwise
        the scale is exactly 1. Then a first estimate of the mean is taken off, since a long sum
        far from 0 drifts, even out of the values' range. Scale and estimate stay finite, so that
        an infinity reaches the mean as one.
        """
        add, constant = self._add, self.constant
        excess = add("Mul", add("Max", add("Neg", low), high), constant("inverse_safe_size"))
        scale = self._clamped(excess, constant("one"), constant("largest_scale"))
        scaled = add("Div", flat, scale)
        bounds = add("Div", low, scale), add("Div", high, scale)
        estimate = self._clamped(add("ReduceMean", scaled), *bounds)
        origin = self._clamped(estimate, constant("minus_safe_size"), constant("safe_size"))
        offset, std = self._moments(add("Sub", scaled, origin), TensorProto.FLOAT)
        return add("Mul", add("Add", origin, offset), scale), add("Mul", std, scale)

    def _clamped(self, figure: str, low: str, high: str) -> str:
        return self._add("Min", self._add("Max", figure, low), high)

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self.namer.fresh(f"{self.probe.prefix}_{op}")
        node = self.graph.node.add(op_type=op, name=name, input=inputs, output=[name])
        for key, setting in attributes.items():
            node.attribute.append(helper.make_attribute(key, setting))
        return name

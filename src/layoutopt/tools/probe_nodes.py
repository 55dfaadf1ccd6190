"""The nodes of one probe. Their ops have the same form in every opset from 7 on."""

import re
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper

from layoutopt.files.weights import Array, ArrayWeight
from layoutopt.ir.model import Model, Value
from layoutopt.ir.names import Namer

_NAME = re.compile(r"(?P<prefix>probe_.*)_[A-Za-z]+(_[0-9]+)?")
"""Matches the names of a probe's nodes and of their outputs."""

# float32 would round these, so they are summed in float64.
_WIDER_THAN_FLOAT = frozenset(
    {TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64}
    | {TensorProto.UINT32, TensorProto.UINT64}
)
_SAFE_SIZE = 2.0**44  # float32 can sum 2**36 squares of differences between numbers up to this
_CONSTANTS: dict[str, Array] = {
    "flat": np.array([-1], np.int64),
    "one": np.ones(1, np.float32),
    "one_double": np.ones(1, np.float64),
    "inverse_safe_size": np.array([1 / _SAFE_SIZE], np.float32),
    "safe_size": np.array([_SAFE_SIZE], np.float32),
    "minus_safe_size": np.array([-_SAFE_SIZE], np.float32),
    "largest_scale": np.array([2.0**128 / _SAFE_SIZE], np.float32),
}


class ProbeWriter:
    """Writes the probes of a model, and gives it the constants that they read.

    Each figure is a tensor of the shape [1] until the Concat that ends its probe.
    """

    def __init__(self, model: Model) -> None:
        self.graph = model.graph
        taken = [value.name for scope in model.scopes() for value in scope.values()]
        taken += [info.name for info in self.graph.proto.value_info]
        taken += [node.name for node in model.nodes()]
        self.namer = Namer(taken)
        self.prefixes = Namer(found["prefix"] for name in taken if (found := _NAME.fullmatch(name)))
        self.constants: dict[str, str] = {}
        self.summaries: dict[str, str] = {}
        self.outputs = GraphProto().output

    def write(self, tensor: Value) -> bytes:
        """Returns the nodes of a probe as a serialized graph."""
        add, name = self._add, tensor.name
        dtype = TensorProto.DOUBLE if tensor.dtype in _WIDER_THAN_FLOAT else TensorProto.FLOAT
        self.prefix = self.prefixes.fresh("probe_" + re.sub(r"\W", "_", name, flags=re.ASCII))
        self.probe, self.steps = GraphProto(), Namer(())
        real = name if tensor.dtype == dtype else add("Cast", name, to=dtype)
        flat = add("Reshape", real, self._constant("flat"))
        low, high = add("ReduceMin", flat), add("ReduceMax", flat)
        if dtype == TensorProto.DOUBLE:
            mean, std = self._moments(flat, dtype)
        else:
            mean, std = self._careful_moments(flat, low, high)
        add("Concat", low, high, mean, std, axis=0)
        self.probe.node[-1].output[0] = summary = self.namer.fresh(f"{name}_summary")
        self.summaries[name] = summary
        self.outputs.append(helper.make_tensor_value_info(summary, dtype, [4]))
        return bytes(self.probe.SerializeToString())

    def _moments(self, flat: str, dtype: int) -> tuple[str, str]:
        """Adds the nodes for the mean and std. The std of fewer than two numbers is NaN."""
        add = self._add
        mean = add("ReduceMean", flat)
        deviations = add("Sub", flat, mean)
        squares = add("ReduceSum", add("Mul", deviations, deviations))  # ReduceSumSquare drifts
        one = self._constant("one_double" if dtype == TensorProto.DOUBLE else "one")
        freedom = add("Sub", add("Cast", add("Size", flat), to=dtype), one)
        return mean, add("Div", add("Sqrt", squares), add("Sqrt", freedom))

    def _careful_moments(self, flat: str, low: str, high: str) -> tuple[str, str]:
        """Works like `_moments`, but stays accurate in float32, since many runtimes lack float64.

        Huge values, as in an attention mask, are scaled down so that no sum overflows; otherwise
        the scale is exactly 1. Then a first estimate of the mean is taken off, since a long sum
        far from 0 drifts, even out of the values' range. Scale and estimate stay finite, so that
        an infinity reaches the mean as one.
        """
        add, constant = self._add, self._constant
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
        name = self.steps.fresh(f"{self.prefix}_{op}")
        settings = [helper.make_attribute(*each) for each in attributes.items()]
        self.probe.node.add(op_type=op, name=name, input=inputs, output=[name], attribute=settings)
        return name

    def _constant(self, key: str) -> str:
        if key not in self.constants:
            name, weight = self.namer.fresh(f"probe_{key}"), ArrayWeight(_CONSTANTS[key])
            self.graph.initializers[Value(name, weight)], self.constants[key] = weight, name
        return self.constants[key]

"""`probe`: adds nodes that summarize tensors while the model runs.

They use only ops whose form is the same in every opset from 7 on, so there is one recipe.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from layoutopt.errors import ModelError
from layoutopt.files.draft import Draft
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.files.weights import Array, ArrayWeight
from layoutopt.ir.model import Model, Node, Value
from layoutopt.ir.names import Namer
from layoutopt.options import Names, listed
from layoutopt.serde.exporter import export_model
from layoutopt.serde.importer import OLDEST_OPSET, import_model
from layoutopt.serde.output import ModelOutput
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.tensors import choose_tensors
from layoutopt.util.selection import Selection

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


class Probed(ModelOutput):
    """A model with probes. Made by `probe`."""

    def __init__(
        self, draft: Draft, summaries: dict[str, str], warnings: list[str], source: object
    ) -> None:
        super().__init__(draft, source)
        self.summaries = summaries
        """For each probed tensor, the name of the tensor that holds its four figures."""
        self.warnings = tuple(warnings)


def probe(
    model: ModelSource | Loaded,
    *,
    include: Names = (),
    exclude: Names = (),
    weights: bool = False,
    outputs: bool = True,
) -> Probed:
    """Adds ``<tensor>_summary`` = [min, max, mean, unbiased std] for the chosen activations.

    With `weights`, the weights are chosen from instead. The summaries follow the model's own
    outputs, unless `outputs` is false. The argument is not changed. Raises ModelError for a
    model that cannot be used, and OptionError if no tensor is chosen.
    """
    selection = Selection(listed(include), listed(exclude))
    imported = import_model(load(model, lazy=True))
    graph = imported.graph
    if graph.opset < OLDEST_OPSET:
        raise ModelError(f"probes need the standard ops at opset {OLDEST_OPSET} or later")
    infer_shapes(imported)
    chosen, warnings = choose_tensors(graph, selection, weights)
    builder = _Builder(imported)
    summaries = {value: builder.value(f"{value.name}_summary") for value in chosen}

    def probes(values: list[Value] | list[Value | None]) -> list[Node]:
        probed = (value for value in values if value in summaries)
        return [node for value in probed for node in builder.summarize(value, summaries[value])]

    # Each probe follows its tensor at once, so that a runtime need not keep the tensor longer.
    nodes = probes([value for value in chosen if value.producer is None])
    for node in graph.nodes:
        nodes += [node, *probes(node.outputs)]
    graph.nodes = nodes
    for value, result in summaries.items() if outputs else ():
        graph.outputs.append(result)
        graph.output_types.append(helper.make_tensor_value_info(result.name, _type(value), [4]))
    names = {value.name: result.name for value, result in summaries.items()}
    return Probed(export_model(imported), names, warnings, model)


def _type(value: Value) -> int:
    """The type in which `value` is summed: float32, unless that would round its elements."""
    return TensorProto.DOUBLE if value.dtype in _WIDER_THAN_FLOAT else TensorProto.FLOAT


class _Builder:
    """Makes the nodes of one probe after another. Every figure has the shape [1]."""

    def __init__(self, model: Model) -> None:
        self.graph = model.graph
        taken = [value.name for scope in model.scopes() for value in scope.values()]
        taken += [info.name for info in self.graph.proto.value_info]
        self.namer = Namer([*taken, *(node.name for node in model.nodes())])
        self.constants: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.prefix = ""

    def value(self, name: str) -> Value:
        return Value(self.namer.fresh(name))

    def summarize(self, tensor: Value, result: Value) -> list[Node]:
        self.nodes, self.prefix = [], "probe_" + re.sub(r"\W", "_", tensor.name, flags=re.ASCII)
        add, dtype = self._add, _type(tensor)
        real = tensor if tensor.dtype == dtype else add("Cast", tensor, to=dtype)
        flat = add("Reshape", real, self._constant("flat"))
        low, high = add("ReduceMin", flat), add("ReduceMax", flat)
        if dtype == TensorProto.DOUBLE:
            mean, std = self._moments(flat, dtype)
        else:
            mean, std = self._careful_moments(flat, low, high)
        add("Concat", low, high, mean, std, axis=0)
        self.nodes[-1].outputs = [result]
        return self.nodes

    def _moments(self, flat: Value, dtype: int) -> tuple[Value, Value]:
        """The std of fewer than two numbers comes out as NaN: 0 / 0, or the root of -1."""
        add = self._add
        mean = add("ReduceMean", flat)
        deviations = add("Sub", flat, mean)
        squares = add("ReduceSum", add("Mul", deviations, deviations))  # ReduceSumSquare drifts
        one = self._constant("one_double" if dtype == TensorProto.DOUBLE else "one")
        freedom = add("Sub", add("Cast", add("Size", flat), to=dtype), one)
        return mean, add("Div", add("Sqrt", squares), add("Sqrt", freedom))

    def _careful_moments(self, flat: Value, low: Value, high: Value) -> tuple[Value, Value]:
        """Many runtimes have no float64, so float32 is made to do.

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

    def _clamped(self, figure: Value, low: Value, high: Value) -> Value:
        return self._add("Min", self._add("Max", figure, low), high)

    def _add(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        output = self.value(f"{self.prefix}_{op}")
        output.producer = Node(
            op, output.name, [*inputs], [output], self.graph.opset, edits=attributes
        )
        self.nodes.append(output.producer)
        return output

    def _constant(self, name: str) -> Value:
        if name not in self.constants:
            array = _CONSTANTS[name]
            value = self.constants[name] = self.value(f"probe_{name}")
            value.weight = ArrayWeight(array, helper.np_dtype_to_tensor_dtype(array.dtype))
            self.graph.initializers[value] = value.weight
        return self.constants[name]

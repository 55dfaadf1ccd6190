"""`probe`: adds nodes that summarize tensors while the model runs."""

from __future__ import annotations

import re
from dataclasses import replace

from onnx import TensorProto, helper

from layoutopt.errors import ModelError
from layoutopt.files.draft import Draft
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.files.payload import Payload
from layoutopt.files.weights import ArrayWeight
from layoutopt.ir.model import Model, Value
from layoutopt.ir.names import Namer
from layoutopt.options import Names, listed
from layoutopt.serde.exporter import export_model
from layoutopt.serde.importer import OLDEST_OPSET, import_model
from layoutopt.serde.output import ModelOutput
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.probe_nodes import CONSTANTS, NAME, Probe
from layoutopt.tools.tensors import choose_tensors
from layoutopt.util.selection import Selection

_WIDER_THAN_FLOAT = frozenset(
    {TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64}
    | {TensorProto.UINT32, TensorProto.UINT64}
)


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
    prober = _Prober(imported)
    probes = {value: prober.probe(value) for value in chosen}
    # Each probe follows its tensor at once, so that a runtime need not keep the tensor longer.
    sources: list[Value | None] = [value for value in chosen if value.producer is None]
    insertions = {
        index: prober.nodes(found)
        for index, values in enumerate([sources, *(node.outputs for node in graph.nodes)])
        if (found := [probes[value] for value in values if value in probes])
    }
    draft = replace(export_model(imported), insertions=insertions)
    for each in probes.values() if outputs else ():
        info = helper.make_tensor_value_info(each.summary, each.dtype, [4])
        draft.shell.graph.output.append(info)
    return Probed(draft, {each.tensor: each.summary for each in probes.values()}, warnings, model)


class _Prober:
    """Names the probes of a model, and gives it the constants that they read."""

    def __init__(self, model: Model) -> None:
        self.graph = model.graph
        taken = [value.name for scope in model.scopes() for value in scope.values()]
        taken += [info.name for info in self.graph.proto.value_info]
        taken += [node.name for node in model.nodes()]
        self.namer = Namer(taken)
        self.prefixes = Namer(found["prefix"] for name in taken if (found := NAME.fullmatch(name)))
        self.constants: dict[str, str] = {}

    def probe(self, tensor: Value) -> Probe:
        """Names a probe, which sums in float32 unless that would round the tensor's elements."""
        dtype = TensorProto.DOUBLE if tensor.dtype in _WIDER_THAN_FLOAT else TensorProto.FLOAT
        prefix = self.prefixes.fresh("probe_" + re.sub(r"\W", "_", tensor.name, flags=re.ASCII))
        summary = self.namer.fresh(f"{tensor.name}_summary")
        return Probe(tensor.name, summary, prefix, dtype, tensor.dtype != dtype)

    def nodes(self, probes: list[Probe]) -> Payload:
        """Returns the probes' nodes. There are thirty for each, so they are made when written."""
        size = sum(len(each.serialized(self._constant)) for each in probes)
        known = self.constants.__getitem__  # not `self`, which would keep the graph in memory
        return Payload(size, lambda: (each.serialized(known) for each in probes), "node")

    def _constant(self, name: str) -> str:
        if name not in self.constants:
            array, value = CONSTANTS[name], Value(self.namer.fresh(f"probe_{name}"))
            value.weight = ArrayWeight(array)
            self.graph.initializers[value], self.constants[name] = value.weight, value.name
        return self.constants[name]

"""`probe`: adds nodes that summarize tensors while the model runs."""

from __future__ import annotations

import zlib
from dataclasses import replace

from layoutopt.errors import ModelError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.files.payload import Payload
from layoutopt.ir.model import Value
from layoutopt.options import Names, listed
from layoutopt.serde.exporter import export_model
from layoutopt.serde.importer import OLDEST_OPSET, import_model
from layoutopt.serde.output import ModelOutput
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.probe_nodes import ProbeWriter
from layoutopt.tools.tensors import choose_tensors
from layoutopt.util.selection import Selection


class Probed(ModelOutput):
    """A model with probes. Made by `probe`."""

    def __init__(
        self, draft: Loaded, summaries: dict[str, str], warnings: list[str], source: object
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
    writer, wanted, insertions = ProbeWriter(imported), set(chosen), {}
    # Each probe follows its tensor at once, so that a runtime need not keep the tensor longer.
    sources: list[Value | None] = [value for value in chosen if value.producer is None]
    for index, values in enumerate([sources, *(node.outputs for node in graph.nodes)]):
        if nodes := b"".join(writer.write(each) for each in values if each and each in wanted):
            insertions[index] = _packed(nodes)
    draft = replace(export_model(imported), insertions=insertions)
    draft.proto.graph.output.extend(writer.outputs if outputs else ())
    return Probed(draft, writer.summaries, warnings, model)


def _packed(nodes: bytes) -> Payload:
    """Each tensor gets thirty nodes, so they are kept compressed until they are written."""
    packed = zlib.compress(nodes)
    return Payload(len(nodes), lambda: [zlib.decompress(packed)], "node")

"""`count_transposes`."""

from __future__ import annotations

import os

from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.serde.importer import graph_attributes, import_model


def count_transposes(
    model: ModelSource | Loaded, target: str | os.PathLike[str] | None = None
) -> int:
    """The Transpose nodes in a model or model file, with those in subgraphs and functions.

    With a `target`, it is those that the target is expected to execute.
    Raises ModelError if the file cannot be read. The argument is not changed.
    """
    if target is not None:
        from layoutopt.options import resolve_options
        from layoutopt.plan.price import CostModel
        from layoutopt.shapes.infer import infer_shapes

        imported, options = import_model(load(model, lazy=True)), resolve_options(target=target)
        infer_shapes(imported, options)
        return CostModel(options).price_of(imported).transposes
    proto = load(model, lazy=True).proto
    pending = [proto.graph.node, *(function.node for function in proto.functions)]
    count = 0
    while pending:
        for node in pending.pop():
            count += node.op_type == "Transpose" and node.domain in ("", "ai.onnx")
            pending += [body.node for body in graph_attributes(node)]
    return count

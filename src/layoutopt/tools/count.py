"""`count_transposes`, which needs no shapes and no import."""

from layoutopt.files.load import ModelSource, load
from layoutopt.serde.importer import graph_attributes


def count_transposes(model: ModelSource) -> int:
    """The Transpose nodes in a model or model file, with those in subgraphs and functions.

    Raises ModelError if the file cannot be read. The argument is not changed.
    """
    proto = load(model, lazy=True).proto
    pending = [proto.graph.node, *(function.node for function in proto.functions)]
    count = 0
    while pending:
        for node in pending.pop():
            count += node.op_type == "Transpose" and node.domain in ("", "ai.onnx")
            pending += [body.node for body in graph_attributes(node)]
    return count

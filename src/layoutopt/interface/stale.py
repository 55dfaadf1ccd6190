"""Shapes that onnx has wrong: those that an output declares, and those that it infers itself.

``onnx.checker`` and onnxruntime accept such a model only for as long as the mistake stays hidden.
The interface may not change, so neither may the shape arithmetic that hides a wrong declaration.
"""

import onnx

from layoutopt.files.draft import SMALLEST_EXTERNAL, Draft
from layoutopt.files.load import Loaded
from layoutopt.files.wire import merge_into
from layoutopt.ir.dtypes import INDEX_TYPES
from layoutopt.ir.model import Model
from layoutopt.ops.registry import OPS
from layoutopt.plan.strip import is_known
from layoutopt.serde.exporter import contradicts, draft_unchanged


def seal_for_stale_outputs(model: Model) -> str | None:
    """Says which output is declared wrongly, if any. Then all shape arithmetic is left alone."""
    graph = model.graph
    stale = [
        info.name for info, v in zip(graph.output_types, graph.outputs) if contradicts(info, v)
    ]
    for node in model.nodes() if stale else ():
        computed = any(v and is_known(v) and v.dtype in INDEX_TYPES for v in node.outputs)
        target = node.input(1) if node.op == "Reshape" else None
        if not OPS[node.op].structural if computed else target and not target.weight:
            node.sealed = True
    return f"the output {stale[0]!r} is declared with a wrong shape" if stale else None


def misinferred(model: Model) -> str | None:
    """Says which op, if any, onnx may infer a wrong shape for."""
    doubted = (node.op for node in model.nodes() if OPS[node.op].is_misinferred(node))
    return next((f"onnx infers a wrong shape for a result of {op}" for op in doubted), None)


def fails_inference(draft: Draft, original: Loaded) -> bool:
    """Whether onnx's strict shape inference rejects `draft`, though it accepts `original`."""

    def fails(each: Draft) -> bool:
        model, detached = each.outline()
        for tensor, payload in detached:
            if payload.size < SMALLEST_EXTERNAL:  # of the others, only type and shape are needed
                merge_into(tensor, payload)
        try:
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        except onnx.shape_inference.InferenceError:
            return True
        return False

    return fails(draft) and not fails(draft_unchanged(original))

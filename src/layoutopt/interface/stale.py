"""Outputs whose declared shape is wrong.

``onnx.checker`` accepts them for as long as its inference cannot work the shape out. The interface
may not change, so neither may the shape arithmetic that hides the mistake.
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
    """The name of such an output, if there is one. Then all shape arithmetic is left alone."""
    graph = model.graph
    stale = [
        info.name for info, v in zip(graph.output_types, graph.outputs) if contradicts(info, v)
    ]
    for node in model.nodes() if stale else ():
        computed = any(v and is_known(v) and v.dtype in INDEX_TYPES for v in node.outputs)
        target = node.input(1) if node.op == "Reshape" else None
        if not OPS[node.op].structural if computed else target and not target.weight:
            node.sealed = True
    return stale[0] if stale else None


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

"""Guards models in which a declared shape, or one that onnx infers, is wrong.

``onnx.checker`` and onnxruntime accept such a model only while shape arithmetic hides the mistake
from them. The declarations may not change, so that arithmetic must not be folded.
"""

import onnx

from layoutopt.files.load import Loaded
from layoutopt.files.stubs import SMALLEST_EXTERNAL, filled, lean_copy
from layoutopt.ir.counting import runs_of_scopes
from layoutopt.ir.dtypes import INDEX_TYPES
from layoutopt.ir.model import Model
from layoutopt.ops.registry import OPS
from layoutopt.plan.strip import is_known
from layoutopt.serde.exporter import contradicts


def seal_for_stale_outputs(model: Model) -> str | None:
    """If an output is declared with a wrong shape, seals all shape arithmetic and says why."""
    graph = model.graph
    stale = [v.name for info, v in zip(graph.output_types, graph.outputs) if contradicts(info, v)]
    for node in model.nodes() if stale else ():
        computed = any(v and is_known(v) and v.dtype in INDEX_TYPES for v in node.outputs)
        target = node.input(1) if node.op == "Reshape" else None
        if not OPS[node.op].structural if computed else target and not target.weight:
            node.sealed = True
    return f"the output {stale[0]!r} is declared with a wrong shape" if stale else None


def inference_doubt(model: Model) -> str | None:
    """Says why onnx may reject a model whose declarations are right, if there is any reason."""
    if op := next((node.op for node in model.nodes() if OPS[node.op].is_misinferred(node)), None):
        return f"onnx infers a wrong shape for a result of {op}"
    is_quick = max(runs_of_scopes(model).values()) < 2**16  # onnx follows every call anew
    return "a branch or body does not fit its data" if model.has_bodies and is_quick else None


def new_complaint(draft: Loaded, original: Loaded) -> str | None:
    """Returns the error of onnx's strict shape inference on `draft`, if `original` has none."""

    def complaint(each: Loaded) -> str | None:
        model = filled(lean_copy(each), SMALLEST_EXTERNAL)  # of the others, the shape will do
        infos = *model.graph.input, *model.graph.output, *model.graph.value_info
        for dim in (dim for info in infos for dim in info.type.tensor_type.shape.dim):
            if dim.dim_value < 0:  # onnx takes it for a size, and runtimes for an unknown
                dim.Clear()
        try:
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        except onnx.shape_inference.InferenceError as error:
            return str(error).strip().splitlines()[0].rpartition("Error] ")[2]
        return None

    found = complaint(draft)
    return None if found and complaint(original) else found

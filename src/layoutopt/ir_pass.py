"""layoutopt as an ``onnx_ir`` pass, for onnxscript's pass lists and ``torch.onnx.export``."""

import inspect
from typing import Any

from layoutopt.files.load import Loaded
from layoutopt.optimizer import optimize
from layoutopt.report import Report

try:
    import onnx_ir as ir
except ImportError as error:
    raise ImportError(
        "layoutopt.ir_pass needs onnx-ir: pip install 'layoutopt[onnx-ir]'"
    ) from error

from layoutopt.files.tensor_store import TensorStore, swap_tensors

__all__ = ["LayoutPass"]


class LayoutPass(ir.passes.InPlacePass):
    """Runs `layoutopt.optimize`, with the same keywords, on an ``onnx_ir.Model`` in place.

    Large tensors are neither read nor copied: one that keeps its layout stays the same object,
    and one that is permuted becomes a lazy tensor. If the model changes, its nodes and values
    are new objects. If `optimize` raises, the model is as it was.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        inspect.signature(optimize).bind(None, **options)  # a misspelt keyword fails early
        self._options = options
        self.report: Report | None = None
        """The report of the latest call."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        store = TensorStore()
        before = store.serialized(model)
        result = optimize(Loaded(before, store.folder), **self._options)
        self.report = result.report
        after, store.folder = result._draft.proto, result._draft.folder
        if after == before:
            return ir.passes.PassResult(model, modified=False)
        rewritten = ir.serde.deserialize_model(after)
        swap_tensors(rewritten, store.take)
        model.graph = rewritten.graph
        model.functions.update(rewritten.functions)
        model.ir_version = rewritten.ir_version
        model.metadata_props.update(rewritten.metadata_props)
        return ir.passes.PassResult(model, modified=True)

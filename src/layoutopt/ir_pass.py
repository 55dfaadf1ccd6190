"""layoutopt as an ``onnx_ir`` pass, for onnxscript's pass lists and ``torch.onnx.export``."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx

from layoutopt.files import wire
from layoutopt.files.folder import Folder
from layoutopt.files.load import Loaded
from layoutopt.files.payload import Payload, decode
from layoutopt.optimizer import optimize
from layoutopt.report import Report

try:
    import onnx_ir as ir
except ImportError as error:
    raise ImportError(
        "layoutopt.ir_pass needs onnx-ir: pip install 'layoutopt[onnx-ir]'"
    ) from error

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
        shelf = _Shelf()
        try:
            _swap_tensors(model, shelf.put)
            before = ir.serde.serialize_model(model)
        finally:
            _swap_tensors(model, shelf.take)
        result = optimize(Loaded(before, shelf.folder), **self._options)
        self.report = result.report
        after = replace(result._draft, folder=None).build()  # with no folder, stubs stay stubs
        if after == before:
            return ir.passes.PassResult(model, modified=False)
        rewritten = ir.serde.deserialize_model(after)
        _swap_tensors(rewritten, shelf.take)
        model.graph = rewritten.graph
        model.functions.update(rewritten.functions)
        model.metadata_props.update(rewritten.metadata_props)
        return ir.passes.PassResult(model, modified=True)


class _Shelf:
    """Holds a model's large tensors while stubs stand in for them."""

    def __init__(self) -> None:
        self.folder = Folder()
        self._tensors: list[ir.TensorProtocol] = []

    def put(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """A stub for `tensor`, or `tensor` itself if it can be serialized at little cost."""
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        if tensor.nbytes < wire.LARGE and not isinstance(tensor, ir.ExternalTensor):
            return tensor
        stub = onnx.TensorProto(
            name=tensor.name,
            data_type=int(tensor.dtype),
            dims=tensor.shape.numpy(),
        )
        self.folder.held.append(Payload(tensor.nbytes, lambda: [tensor.tobytes()]))
        self._tensors.append(tensor)
        return ir.serde.TensorProtoTensor(wire.mark(stub, len(self._tensors) - 1))

    def take(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """What `tensor` stands for, if it is a stub. Those past the model's own are the pass's."""
        if not isinstance(tensor, ir.serde.TensorProtoTensor):
            return tensor
        index = wire.stub_index(tensor.raw)
        if index is None:
            return tensor
        if index < len(self._tensors):
            return self._tensors[index]
        payload, dtype, shape = self.folder.held[index], tensor.dtype, tensor.shape
        return ir.LazyTensor(
            lambda: ir.Tensor(decode(payload, int(dtype), shape.numpy()), dtype),
            dtype,
            shape,
            name=tensor.name,
        )


def _swap_tensors(model: ir.Model, swap: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replaces every initializer and tensor attribute, in bodies and functions too."""
    tops = (model.graph, *(function.graph for function in model.functions.values()))
    for graph in (graph for top in tops for graph in (top, *top.subgraphs())):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = swap(value.const_value)
        for node in graph:
            for name, old in list(node.attributes.items()):
                if old.type == ir.AttributeType.TENSOR and not old.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, swap(old.value), old.doc_string)

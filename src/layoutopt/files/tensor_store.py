"""Reads an ``onnx_ir.Model`` without copying its weights. It needs the ``onnx-ir`` extra."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from layoutopt.files import wire
from layoutopt.files.folder import Folder
from layoutopt.files.payload import Payload, decode


class TensorStore:
    """Holds a model's large tensors while stubs stand in for them."""

    def __init__(self) -> None:
        self.folder = Folder()
        self._tensors: list[ir.TensorProtocol] = []

    def serialized(self, model: ir.Model) -> onnx.ModelProto:
        """Serializes `model` with stubs for its large tensors, and leaves `model` as it was."""
        try:
            swap_tensors(model, self.put)
            return ir.serde.serialize_model(model)
        finally:
            swap_tensors(model, self.take)

    def put(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Stores `tensor` and returns a stub for it. A small tensor is returned as it is."""
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        if tensor.nbytes < wire.LARGE and not isinstance(tensor, ir.ExternalTensor):
            return tensor
        stub = onnx.TensorProto(name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        payload = Payload(tensor.nbytes, lambda: [tensor.tobytes()])
        self._tensors.append(tensor)
        return ir.serde.TensorProtoTensor(self.folder.hold(stub, payload))

    def take(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Swaps a stub for the stored tensor, or for a lazy one if the pass made the stub."""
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


def swap_tensors(model: ir.Model, swap: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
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

"""A model that is ready to be written, but whose weights have not been copied or permuted yet."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from layoutopt.files import wire
from layoutopt.files.folder import Folder, is_external, locate
from layoutopt.files.payload import Payload, raw_size
from layoutopt.files.walk import tensors
from layoutopt.files.weights import Weight, payload_of, stored_source

SMALLEST_EXTERNAL = 1024
"""A smaller tensor is not moved to a data file, since shape inference may need to read it."""

Detached = list[tuple[TensorProto, Payload]]
"""Tensors that have no data, each with the data that it is to get."""


@dataclass(frozen=True)
class PendingTensor:
    """A tensor that the pass made, computed when it is written."""

    name: str
    weight: Weight

    def build(self) -> TensorProto:
        """Makes the proto. If the source is external or a stub, the result is a stub too."""
        tensor, payload = self.detach()
        if payload is None:
            return tensor
        source = stored_source(self.weight)
        if source and isinstance(source.folder, Folder) and locate(source.tensor, source.folder):
            source.folder.held.append(payload)
            return wire.mark(tensor, len(source.folder.held) - 1)
        wire.merge_into(tensor, payload)
        return tensor

    def detach(self) -> tuple[TensorProto, Payload | None]:
        """Returns an empty proto and its data. Strings stay in the proto, and the data is None."""
        weight, payload = self.weight, payload_of(self.weight)
        if payload is None:
            return numpy_helper.from_array(weight.read(), self.name), None
        header = TensorProto(name=self.name or None, data_type=weight.dtype, dims=weight.shape)
        return header, payload


@dataclass(frozen=True)
class Draft:
    """A model in parts. `shell` holds all but the nodes and dense initializers of the main graph.

    The protos in `nodes` and `initializers` may belong to the input model, and are never edited.
    External tensors and stubs still point at the input's data, by way of `folder`.
    """

    shell: onnx.ModelProto
    nodes: list[onnx.NodeProto]
    initializers: list[TensorProto | PendingTensor]
    folder: Path | None
    insertions: wire.Insertions = field(default_factory=dict)
    """Serialized nodes, which are too many to keep as protos. `outline` leaves them out."""

    def build(self) -> onnx.ModelProto:
        """Makes a model that holds all its weights. Without a `folder`, external ones stay so."""
        model = self._without_initializers(self.insertions)
        for tensor in self.initializers:
            built = tensor.build() if isinstance(tensor, PendingTensor) else tensor
            model.graph.initializer.add().CopyFrom(built)
        if self.folder is not None:
            for tensor in tensors(model):
                if payload := self._unlink(tensor):
                    wire.merge_into(tensor, payload)
        return model

    def outline(self) -> tuple[onnx.ModelProto, Detached]:
        """Makes a model whose large and external tensors are empty, and lists their data."""
        model = self._without_initializers({})
        found = [(tensor, self._unlink(tensor) or _take_data(tensor)) for tensor in tensors(model)]
        for source in self.initializers:
            tensor = model.graph.initializer.add()
            if isinstance(source, PendingTensor):
                header, payload = source.detach()
                tensor.CopyFrom(header)
                if payload and payload.size >= SMALLEST_EXTERNAL and self.has_data_files():
                    payload = replace(payload, external=True)
            elif payload := _large_raw_data(source):
                _copy_header(source, tensor)
            else:
                tensor.CopyFrom(source)
                payload = self._unlink(tensor)
            found.append((tensor, payload))
        return model, [(tensor, payload) for tensor, payload in found if payload]

    def has_data_files(self) -> bool:
        return isinstance(self.folder, Folder) and bool(self.folder.data_files)

    def _without_initializers(self, insertions: wire.Insertions) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.shell)
        for index, node in enumerate([*self.nodes, None]):
            if index in insertions:
                model.graph.MergeFromString(b"".join(insertions[index].chunks()))
            if node is not None:
                model.graph.node.add().CopyFrom(node)
        return model

    def _unlink(self, tensor: TensorProto) -> Payload | None:
        """Returns the data that an external tensor or a stub refers to, and drops the reference."""
        payload = locate(tensor, self.folder)
        if is_external(tensor):
            tensor.data_location = TensorProto.DEFAULT
            tensor.ClearField("external_data")
            tensor.ClearField("raw_data")
        elif payload:
            del tensor.external_data[-1]
        return payload


def _large_raw_data(tensor: TensorProto) -> Payload | None:
    if not tensor.HasField("raw_data") or is_external(tensor) or tensor.HasField("segment"):
        return None
    size = raw_size(tensor.data_type, tensor.dims[:]) or 0
    return Payload(size, lambda: [tensor.raw_data]) if size >= wire.LARGE else None


def _take_data(tensor: TensorProto) -> Payload | None:
    if _large_raw_data(tensor) is None:
        return None
    payload = Payload.of(tensor.raw_data)
    tensor.ClearField("raw_data")
    return payload


def _copy_header(source: TensorProto, out: TensorProto) -> None:
    """Copies every field but the data, since ``CopyFrom`` cannot skip a field."""
    out.dims.extend(source.dims)
    out.metadata_props.extend(source.metadata_props)
    for name in ("data_type", "name", "doc_string", "data_location"):
        if source.HasField(name):
            setattr(out, name, getattr(source, name))

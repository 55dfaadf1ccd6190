"""Takes the data of large tensors out of a model, and puts it back.

A *stub* is a tensor without data, which names a payload that the model's folder holds. A model of
stubs is cheap to copy, and a weight behind a stub is read or permuted only when it is written.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import TypeVar

import onnx
from onnx import TensorProto, numpy_helper

from layoutopt.files import wire
from layoutopt.files.folder import Folder, is_external
from layoutopt.files.load import Loaded
from layoutopt.files.payload import Payload, raw_size
from layoutopt.files.walk import tensors
from layoutopt.files.weights import StoredWeight, Weight, payload_of

SMALLEST_EXTERNAL = 1024
"""A smaller tensor is not moved to a data file, since shape inference may need to read it."""

Detached = list[tuple[TensorProto, Payload]]
"""Tensors that have no data, each with the data that it is to get."""

_Message = TypeVar("_Message", onnx.ModelProto, onnx.GraphProto, onnx.FunctionProto)


def tensor_of(weight: Weight, name: str, folder: Folder, external: bool = False) -> TensorProto:
    """Returns `weight` as a tensor, or as a stub that `folder` holds if it is large.

    The result may belong to the input model, so do not edit it. With `external`, a large tensor
    that the pass made is bound for a data file.
    """
    if isinstance(weight, StoredWeight) and name and weight.tensor.name == name:
        return _stub_if_large(weight.tensor, folder)
    if (payload := payload_of(weight)) is None:
        return numpy_helper.from_array(weight.read(), name)
    tensor = TensorProto(name=name or None, data_type=weight.dtype, dims=weight.shape)
    if payload.external or payload.size >= SMALLEST_EXTERNAL:
        return folder.hold(tensor, replace(payload, external=True) if external else payload)
    wire.merge_into(tensor, payload)
    return tensor


def lean_copy(loaded: Loaded) -> Loaded:
    """Copies a model, with stubs for the large initializers of its main graph."""
    source, folder = loaded.proto, replace(loaded.folder, held=[*loaded.folder.held])
    copy = copy_without(source, ["graph"])
    copy.graph.CopyFrom(copy_without(source.graph, ["node", "initializer"]))
    for node in source.graph.node:
        copy.graph.node.add().CopyFrom(node)
    for tensor in source.graph.initializer:
        copy.graph.initializer.add().CopyFrom(_stub_if_large(tensor, folder))
    return Loaded(copy, folder, loaded.insertions)


def filled(loaded: Loaded, below: float = math.inf) -> onnx.ModelProto:
    """Copies a model, and puts into it all data within reach that has fewer bytes than `below`."""
    model, folder = onnx.ModelProto(), loaded.folder
    model.CopyFrom(loaded.proto)
    if loaded.insertions:
        model.graph.ClearField("node")
        for index, node in enumerate([*loaded.proto.graph.node, None]):
            if index in loaded.insertions:
                model.graph.MergeFromString(loaded.insertions[index].whole())
            if node is not None:
                model.graph.node.add().CopyFrom(node)
    for tensor in filter(folder.reaches, tensors(model)):
        if (payload := folder.locate(tensor)) and payload.size < below:
            _unlink(tensor)
            wire.merge_into(tensor, payload)
    return model


def outline(loaded: Loaded) -> tuple[onnx.ModelProto, Detached]:
    """Copies a model with its large and external tensors empty, and lists their data."""
    copy, detached = lean_copy(loaded), []
    for tensor in tensors(copy.proto):
        if payload := copy.folder.locate(tensor):
            _unlink(tensor)
            detached.append((tensor, payload))
        elif _large_size(tensor):
            detached.append((tensor, Payload.of(tensor.raw_data)))
            tensor.ClearField("raw_data")
    return copy.proto, detached


def copy_without(message: _Message, fields: Collection[str]) -> _Message:
    """Copies a protobuf message, except for the named fields."""
    kept = {each.name: content for each, content in message.ListFields() if each.name not in fields}
    return type(message)(**kept)


def _unlink(tensor: TensorProto) -> None:
    """Drops the reference of an external tensor or a stub to its data."""
    if is_external(tensor):
        tensor.data_location = TensorProto.DEFAULT
        tensor.ClearField("external_data")
        tensor.ClearField("raw_data")
    else:
        del tensor.external_data[-1]


def _large_size(tensor: TensorProto) -> int | None:
    """Returns the size of the raw data that `tensor` itself holds, if that is large."""
    if not tensor.HasField("raw_data") or is_external(tensor) or tensor.HasField("segment"):
        return None
    size = raw_size(tensor.data_type, tensor.dims[:]) or 0
    return size if size >= wire.LARGE else None


def _stub_if_large(tensor: TensorProto, folder: Folder) -> TensorProto:
    if (size := _large_size(tensor)) is None:
        return tensor
    # `copy_without` would read the data, and reading it copies it.
    stub = TensorProto(dims=tensor.dims, metadata_props=tensor.metadata_props)
    for name in ("data_type", "name", "doc_string", "data_location"):
        if tensor.HasField(name):
            setattr(stub, name, getattr(tensor, name))
    return folder.hold(stub, Payload(size, lambda: [tensor.raw_data]))

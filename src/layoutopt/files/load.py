"""Reads a model file, leaving external weights on disk."""

from __future__ import annotations

import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from layoutopt.errors import ModelError
from layoutopt.files import formats, wire
from layoutopt.files.folder import Folder, is_external
from layoutopt.files.validate import validate
from layoutopt.files.walk import tensors

if TYPE_CHECKING:
    import onnx_ir

ModelSource: TypeAlias = "onnx.ModelProto | bytes | str | os.PathLike[str] | onnx_ir.Model"

_IR_VERSION_TAG = b"\x08"  # the first byte of every model that protobuf wrote


@dataclass(frozen=True)
class Loaded:
    """A model, and the folder that leads to the data of its stubs and external tensors."""

    proto: onnx.ModelProto
    folder: Folder = field(default_factory=Folder)
    insertions: wire.Insertions = field(default_factory=dict)
    """Further nodes, which are too many to keep as protos."""


def load(source: ModelSource | Loaded, *, lazy: bool = False) -> Loaded:
    """Reads `source` if it is a path, or stdin for ``"-"``. Raises ModelError if it is unusable.

    With `lazy`, the large tensors of a binary file are stubs in the proto, so that copying it is
    cheap. Their data stays with the folder, where `StoredWeight` and `save` find it.
    """
    if isinstance(source, Loaded):
        return source
    if isinstance(source, onnx.ModelProto):
        validate(source, Folder())
        return Loaded(source)
    if not isinstance(source, bytes | bytearray | str | os.PathLike):
        return _from_ir(source)
    try:
        if isinstance(source, bytes | bytearray):
            name, folder, data = "the bytes", Folder(), memoryview(bytes(source))
        elif source == "-":
            name, folder = "standard input", Folder()
            data = _read_stdin()
        else:
            name, folder = os.fspath(source), Folder(path := Path(source).absolute())
            data = _read(path)
        proto = _parse(data, folder, lazy)
        if not folder.model_file and any(map(is_external, tensors(proto))):
            raise ModelError("the model has external data, which only its path can lead to")
        validate(proto, folder)
        return Loaded(proto, folder)
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror or error}") from error
    except ModelError as error:
        raise ModelError(f"cannot use {name}: {error}") from error


def files_of(path: Path) -> frozenset[str]:
    """Returns the real paths of a model file and its data files, without reading any weight."""
    names = {path.name}
    with suppress(OSError, ValueError, ModelError):  # `load` says what is wrong with the model
        if path.is_file():
            proto = _parse(np.memmap(path, mode="r").data, Folder(), lazy=True)
            entries = (entry for tensor in tensors(proto) for entry in tensor.external_data)
            names |= {str(entry.value) for entry in entries if entry.key == "location"}
    usable = (os.path.normpath(name) for name in names if "\0" not in name)
    return frozenset(os.path.realpath(path.parent / name) for name in usable)


def _from_ir(model: Any) -> Loaded:
    if not hasattr(model, "opset_imports"):
        kinds = "an onnx.ModelProto or a path, bytes or an onnx_ir.Model"
        raise TypeError(f"expected {kinds}, got {type(model).__name__}")
    from layoutopt.files.tensor_store import TensorStore

    store = TensorStore()
    return Loaded(store.serialized(model), store.folder)


def _read_stdin() -> memoryview:
    if sys.stdin is None or sys.stdin.isatty():
        raise ModelError("no model is piped in")
    return memoryview(sys.stdin.buffer.read())


def _read(path: Path) -> memoryview:
    if "\0" in str(path):
        raise ModelError("the path holds a null character")
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if stat.S_ISCHR(status.st_mode):
            raise ModelError("it is a device, not a file")
        head = file.peek(1)
        if not head.startswith(_IR_VERSION_TAG):
            formats.refuse_foreign(head)  # before reading what may be gigabytes
        if not stat.S_ISREG(status.st_mode):
            return memoryview(file.read())
        buffer = np.empty(status.st_size, np.uint8).data  # faster, as numpy asks for huge pages
        return buffer[: file.readinto(buffer)]


def _parse(data: memoryview, folder: Folder, lazy: bool) -> onnx.ModelProto:
    head = bytes(data[: formats.HEAD])
    if not head:
        raise ModelError("it is empty")
    if not head.startswith(_IR_VERSION_TAG):
        formats.refuse_foreign(head)
    if form := formats.text_form(head):
        return formats.parse_text(bytes(data), form)
    try:
        serialized, held = wire.cut_out(data) if lazy else (cast(bytes, data), [])
        proto: onnx.ModelProto = onnx.ModelProto.FromString(serialized)
    except (DecodeError, wire.WireError, UnicodeDecodeError) as error:
        formats.refuse_foreign(head)
        raise ModelError(_damage(data)) from error
    if not proto.HasField("graph"):
        formats.refuse_foreign(head)
        raise ModelError("it holds no ONNX graph: it is truncated, or not an ONNX model")
    if proto.ir_version >= 3 and not proto.opset_import:
        raise ModelError("it names no opset, so it is probably truncated")
    folder.held.extend(held)
    return proto


def _damage(data: memoryview) -> str:
    if data[:1] != _IR_VERSION_TAG:
        return "it is not an ONNX model"
    if wire.is_truncated(data):
        return f"it is truncated, after {len(data):,} bytes"
    return "it is damaged, is not an ONNX model, or has subgraphs that nest too deep for protobuf"

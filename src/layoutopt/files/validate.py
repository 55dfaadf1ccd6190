"""Refuses a model whose names or tensors are damaged, before anything relies on them."""

import math
from collections import Counter
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from layoutopt.errors import ModelError
from layoutopt.files.folder import Folder, describe
from layoutopt.files.payload import Payload, element_bits, raw_size
from layoutopt.files.walk import Scope, contents


def validate(model: onnx.ModelProto, folder: Folder) -> None:
    """Raises ModelError unless names are text and each tensor has the data that its dims need.

    External data is not read, and is looked for only if the model was read from a path.
    """
    if not model.HasField("graph"):
        raise ModelError("the model has no graph")
    for message in (model, *model.opset_import):
        _check_fields(message)
    definitions = Counter((f.domain, f.name, f.overload) for f in model.functions)
    for (_, name, _), count in definitions.items():
        if count > 1:
            raise ModelError(f"the function {name!r} is defined twice")
    unclaimed = set(folder.held)
    for item in contents(model):
        if isinstance(item, TensorProto):
            if payload := _check_tensor(item, folder):
                unclaimed.discard(payload)
        else:
            _check_names(item)
    if unclaimed:
        raise ModelError("an attribute holds a tensor or a graph, but its type says otherwise")


def _check_names(scope: Scope) -> None:
    _check_fields(scope)
    texts = [info.name for info in scope.value_info]
    if isinstance(scope, onnx.GraphProto):
        for info in (*scope.input, *scope.output):
            _check_fields(info)
            texts += [dim.dim_param for dim in info.type.tensor_type.shape.dim]
    else:
        texts += [*scope.input, *scope.output]
    for node in scope.node:
        texts += (node.name, node.op_type, node.domain, *node.input[:], *node.output[:])
    _check_text(texts)


def _check_fields(message: Any) -> None:
    _check_text([content for _, content in message.ListFields()])


def _check_text(texts: list[Any]) -> None:
    if bytes in map(type, texts):  # protobuf returns bytes for a string that it cannot decode
        bad = next(text for text in texts if isinstance(text, bytes))
        raise ModelError(f"the model holds text that is not valid UTF-8: {repr(bad[:60])[1:]}")


def _check_tensor(tensor: TensorProto, folder: Folder) -> Payload | None:
    """Checks one tensor. If it is external or a stub, its data is returned."""
    dims, dtype = tensor.dims[:], tensor.data_type
    _check_text([tensor.name])
    if dims and min(dims) < 0:
        raise ModelError(f"{describe(tensor)} has a negative dimension")
    if not dtype:
        raise ModelError(f"{describe(tensor)} has no element type")
    if not folder.reaches(tensor):
        return None
    payload = folder.locate(tensor)
    if dtype in helper.get_all_tensor_dtypes() and not tensor.HasField("segment"):
        _check_size(tensor, dims, payload)  # other tensors are copied, but never read
    return payload


def _check_size(tensor: TensorProto, dims: list[int], payload: Payload | None) -> None:
    dtype = tensor.data_type
    field = "raw_data" if tensor.HasField("raw_data") else helper.tensor_dtype_to_field(dtype)
    if payload is None:
        found = len(getattr(tensor, field))
    elif payload.field in ("raw_data", field):
        field, found = payload.field, _entries(payload)
    else:
        found = 0
    needed = raw_size(dtype, dims) if field == "raw_data" else _typed_entries(dtype, dims)
    if found != needed:
        unit = "bytes" if field == "raw_data" else "values"
        raise ModelError(
            f"{describe(tensor)} holds {found:,} {unit}, but {TensorProto.DataType.Name(dtype)} "
            f"with dims {dims} needs {needed or 0:,}"
        )


def _entries(payload: Payload) -> int:
    """Returns the length that the payload's field would have after parsing."""
    if payload.is_raw:
        return payload.size // {"raw_data": 1, "float_data": 4, "double_data": 8}[payload.field]
    ends = (np.frombuffer(piece, np.uint8) < 0x80 for piece in payload.pieces())
    return sum(map(int, map(np.count_nonzero, ends)))


def _typed_entries(dtype: int, dims: list[int]) -> int | None:
    if element_bits(dtype) in (2, 4):
        return raw_size(dtype, dims)  # an entry holds one packed byte
    return math.prod(dims) * (2 if dtype in (TensorProto.COMPLEX64, TensorProto.COMPLEX128) else 1)

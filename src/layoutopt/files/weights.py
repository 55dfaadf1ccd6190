"""Constants whose bytes are read only when somebody needs them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from layoutopt.errors import ModelError
from layoutopt.files.folder import Folder, describe
from layoutopt.files.payload import Array as Array
from layoutopt.files.payload import Bytes, Payload, decode, encode, plain_type, raw_size
from layoutopt.files.wire import merge_into

# A sparse tensor is made dense only if that is small, or not far larger than what the file holds.
_SMALL_DENSE = 1 << 18
_MAX_GROWTH = 16


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A tensor of the input model. Its external data, if any, lies under `folder`."""

    tensor: onnx.TensorProto
    folder: Folder

    @property
    def dtype(self) -> int:
        return self.tensor.data_type

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims[:])

    @property
    def readable(self) -> bool:
        """The tensor is unreadable if it is a segment, has an unknown type, or lacks its folder."""
        return (
            self.dtype in helper.get_all_tensor_dtypes()
            and not self.tensor.HasField("segment")
            and self.folder.reaches(self.tensor)
        )

    def read(self) -> Array:
        """Returns the contents, perhaps read-only. Raises ModelError if they cannot be read."""
        tensor, payload = self.tensor, self.folder.locate(self.tensor)
        try:
            if payload is None and (numpy_type := plain_type(self.dtype)) is not None:
                if raw := tensor.raw_data:
                    return np.frombuffer(raw, numpy_type).reshape(self.shape)
            elif payload is not None:
                if payload.is_raw:
                    return decode(payload, self.dtype, self.shape)
                tensor = onnx.TensorProto(data_type=self.dtype, dims=self.shape)
                merge_into(tensor, payload)
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"cannot read {describe(self.tensor)}: {error}") from error


@dataclass(frozen=True, eq=False)
class SparseWeight:
    """A sparse tensor of the input model, read as a dense one."""

    tensor: onnx.SparseTensorProto
    folder: Folder

    @property
    def dtype(self) -> int:
        return self.tensor.values.data_type

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims)

    @property
    def readable(self) -> bool:
        parts = (self.tensor.values, self.tensor.indices)
        limit = max(_SMALL_DENSE, _MAX_GROWTH * math.prod(self.tensor.values.dims))
        return (
            math.prod(dim or 1 for dim in self.shape) <= limit
            and self.dtype != onnx.TensorProto.STRING
            and all(StoredWeight(part, self.folder).readable for part in parts)
        )

    def read(self) -> Array:
        if not self.readable:
            raise ModelError(f"{describe(self.tensor.values)} cannot be made dense")
        values = StoredWeight(self.tensor.values, self.folder).read()
        indices = StoredWeight(self.tensor.indices, self.folder).read()
        try:
            dense = np.zeros(self.shape, values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError) as error:
            name = describe(self.tensor.values)
            raise ModelError(f"the sparse indices of {name} do not fit it: {error}") from error
        return dense


@dataclass(frozen=True, eq=False)
class ArrayWeight:
    """A small constant that the pass made."""

    array: Array
    readable = True

    @property
    def dtype(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self.array.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self) -> Array:
        return self.array


@dataclass(frozen=True, eq=False)
class PermutedWeight:
    """`source` with a pending view: ``source.reshape(split).transpose(perm).reshape(shape)``."""

    source: Weight
    split: tuple[int, ...]
    perm: tuple[int, ...]
    shape: tuple[int, ...]
    readable = True

    @property
    def dtype(self) -> int:
        return self.source.dtype

    def read(self) -> Array:
        return self.view().reshape(self.shape)

    def view(self) -> Array:
        """Returns a transposed view of the source, which is not yet copied or given `shape`."""
        return self.source.read().reshape(self.split).transpose(self.perm)


Weight = StoredWeight | SparseWeight | ArrayWeight | PermutedWeight


def payload_of(weight: Weight) -> Payload | None:
    """Returns the raw bytes of `weight`, computed as they are written. Strings give None."""
    size = raw_size(weight.dtype, weight.shape)
    if size is None:
        return None
    source = weight
    while isinstance(source, PermutedWeight):
        source = source.source
    stored = source.folder.locate(source.tensor) if isinstance(source, StoredWeight) else None
    if weight is source and stored and stored.field == "raw_data":
        return stored

    def chunks() -> Iterator[Bytes]:
        array = weight.view() if isinstance(weight, PermutedWeight) else weight.read()
        numpy_type = helper.tensor_dtype_to_np_dtype(weight.dtype)
        return encode(array.astype(numpy_type, copy=False), weight.dtype)

    return Payload(size, chunks, external=bool(stored and stored.external))

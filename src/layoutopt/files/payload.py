"""Computes a tensor's size in bytes, and converts between arrays and bytes piece by piece."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]
Bytes = bytes | memoryview

CHUNK = 3 << 19
"""Bytes moved at a time. A multiple of 3, so that a chunk holds whole 6-bit elements."""

_PACKED_BITS = {
    **dict.fromkeys(("INT2", "UINT2"), 2),
    **dict.fromkeys(("INT4", "UINT4", "FLOAT4E2M1"), 4),
    **dict.fromkeys(("FLOAT6E2M3", "FLOAT6E3M2"), 6),
}
_BLOCK = 1 << 22  # elements permuted at a time
_TILE = 128  # columns copied at a time, so that a transposed read stays in the cache


@dataclass(frozen=True, eq=False)
class Payload:
    """The data of a tensor, kept apart from its proto and produced on demand."""

    size: int
    chunks: Callable[[], Iterable[Bytes]]
    field: str = "raw_data"
    """The field of the TensorProto that these bytes belong in."""
    external: bool = False
    """Whether the bytes came from a data file, and so should be written to one."""

    @classmethod
    def of(cls, data: Bytes, field: str = "raw_data") -> Payload:
        return cls(len(data), lambda: [data], field)

    @property
    def is_raw(self) -> bool:
        """Whether the bytes are the elements as they are, not as varints."""
        return self.field in ("raw_data", "float_data", "double_data")

    def pieces(self) -> Iterator[Bytes]:
        """Yields the bytes, at most `CHUNK` at a time."""
        for chunk in self.chunks():
            for start in range(0, len(chunk), CHUNK):
                yield memoryview(chunk)[start : start + CHUNK]

    def whole(self) -> Bytes:
        """Returns the bytes in one piece. They are copied only if they come in several."""
        joined, filled = np.empty(self.size, np.uint8).data, 0
        for chunk in self.chunks():
            if len(chunk) == self.size:
                return chunk
            joined[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return joined


@cache
def element_bits(dtype: int) -> int | None:
    """Returns the bits of one element, or None for strings and types that onnx does not know."""
    if dtype == TensorProto.STRING or dtype not in helper.get_all_tensor_dtypes():
        return None
    whole = 8 * helper.tensor_dtype_to_np_dtype(dtype).itemsize
    return _PACKED_BITS.get(TensorProto.DataType.Name(dtype), whole)


@cache
def plain_type(dtype: int) -> np.dtype[Any] | None:
    """Returns the numpy type if the stored bytes can be used as an array without conversion."""
    if sys.byteorder != "little" or element_bits(dtype) in (None, 2, 4, 6):
        return None
    return helper.tensor_dtype_to_np_dtype(dtype)


def raw_size(dtype: int, shape: Sequence[int]) -> int | None:
    """How many bytes such a tensor takes, if that is known.

    >>> raw_size(TensorProto.BFLOAT16, [3, 5]), raw_size(TensorProto.INT4, [3, 5])
    (30, 8)
    """
    bits = element_bits(dtype)
    return None if bits is None else (math.prod(shape) * bits + 7) // 8


def decode(payload: Payload, dtype: int, shape: Sequence[int]) -> Array:
    """The array that a raw payload holds. It may share the payload's memory."""
    numpy_type = helper.tensor_dtype_to_np_dtype(dtype)
    if plain_type(dtype) is not None:
        return np.frombuffer(payload.whole(), numpy_type).reshape(shape)
    bits = element_bits(dtype)
    assert bits is not None
    array, filled = np.empty(math.prod(shape), numpy_type), 0
    for piece in payload.pieces():
        count = min(len(piece) * 8 // bits, array.size - filled)
        part = TensorProto(data_type=dtype, dims=[count], raw_data=bytes(piece))
        _plain(array)[filled : filled + count] = _plain(numpy_helper.to_array(part))
        filled += count
    return array.reshape(shape)


def encode(array: Array, dtype: int) -> Iterator[Bytes]:
    """Yields the raw bytes of `array`, which may be a transposed view, without a whole copy."""
    blocks = _blocks(_plain(array))
    if plain_type(dtype) is not None:
        yield from (block.view(np.uint8).data for block in blocks)
        return
    rest = np.empty(0, _plain(array).dtype)
    for block in blocks:  # any 8 elements fill whole bytes; the rest wait for the next block
        ready, rest = np.split(np.concatenate([rest, block]), [(rest.size + block.size) // 8 * 8])
        yield numpy_helper.from_array(ready.view(array.dtype)).raw_data
    yield numpy_helper.from_array(rest.view(array.dtype)).raw_data


def _plain(array: Array) -> Array:
    """Views the elements as unsigned integers, which numpy copies fastest."""
    return array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array


def _blocks(array: Array) -> Iterator[Array]:
    """Yields the elements in row-major order, in flat arrays of at most `_BLOCK` elements."""
    if array.size <= _BLOCK:
        yield _contiguous(array).reshape(-1)
    elif rows := _BLOCK // (array.size // len(array)):
        for start in range(0, len(array), rows):
            yield _contiguous(array[start : start + rows]).reshape(-1)
    else:
        for row in array:
            yield from _blocks(row)


def _contiguous(array: Array) -> Array:
    if array.flags.c_contiguous or array.strides[-1] < 1024 or array.size < 16 * array.shape[-1]:
        return np.ascontiguousarray(array)
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[-1], _TILE):
        copy[..., start : start + _TILE] = array[..., start : start + _TILE]
    return copy

"""Element types."""

from functools import lru_cache

from onnx import TensorProto as Types

from layoutopt.ir.dims import Shape, nominal
from layoutopt.ir.model import Value

INDEX_TYPES = frozenset({Types.INT32, Types.INT64})

NUMPY_TYPES = frozenset({
    *(Types.BOOL, Types.FLOAT16, Types.FLOAT, Types.DOUBLE),
    *(Types.INT8, Types.INT16, Types.INT32, Types.INT64),
    *(Types.UINT8, Types.UINT16, Types.UINT32, Types.UINT64),
})  # fmt: skip
"""The types on which numpy computes just as a runtime does."""

MOVABLE_TYPES = NUMPY_TYPES | {Types.UNDEFINED, Types.BFLOAT16, Types.STRING}
"""The types that runtimes can be relied on to transpose and reshape."""

IMPOSSIBLE_BYTES = 2**62
"""No tensor is this large, and its sizes would overflow an int64."""

_BITS_BY_NAME = {"BOOL": 8, "FLOAT": 32, "DOUBLE": 64, "STRING": 64, "UNDEFINED": 32}


def _bits(name: str) -> int:
    """Most names hold their width: INT16, FLOAT8E4M3FN."""
    digits = name.lstrip("BCEFILMNOAPTUX").partition("E")[0]
    return _BITS_BY_NAME.get(name) or (int(digits) if digits.isdigit() else 32)


_BITS = {number: _bits(name) for name, number in Types.DataType.items()}


def is_packed(dtype: int) -> bool:
    """Whether elements share bytes. onnxruntime transposes such types, but cannot reshape them."""
    return _BITS.get(dtype, 32) < 8


def element_bytes(dtype: int) -> float:
    return _BITS.get(dtype, 32) / 8


def nominal_bytes(value: Value) -> int:
    """The size of a tensor, with unknown dims at their nominal size. 0 if its rank is unknown."""
    return 0 if value.shape is None else _bytes(value.dtype, value.shape)


@lru_cache(maxsize=1 << 12)
def _bytes(dtype: int, shape: Shape) -> int:
    size = element_bytes(dtype)
    for dim in shape:
        size *= nominal(dim)
    return round(min(abs(size), IMPOSSIBLE_BYTES))

"""Element types."""

import math
from functools import lru_cache

from onnx import TensorProto as Types

from layoutopt.files.payload import element_bits
from layoutopt.ir.dims import Shape, atoms_of, nominal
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

_BITS = {dtype: element_bits(dtype) or 32 for dtype in Types.DataType.values()} | {Types.STRING: 64}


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
    """Guesses would multiply to an absurd size, so only the two largest count."""
    guesses = sorted(atom.nominal for dim in shape for atom in atoms_of(dim) if atom.is_guess)
    size = element_bytes(dtype) * math.prod(map(nominal, shape)) / (math.prod(guesses[:-2]) or 1)
    return round(min(abs(size), IMPOSSIBLE_BYTES))

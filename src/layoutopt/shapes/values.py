"""The contents of small tensors: shape vectors, and constants computed from them."""

import math
from functools import lru_cache

import numpy as np
from onnx import helper

from layoutopt.files.weights import Array
from layoutopt.ir.dims import Shape, bounded, nominal, numel, static, symbol
from layoutopt.ir.dtypes import INDEX_TYPES, NUMPY_TYPES
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown
from layoutopt.rules.shapes import Evaluator

MAX_STORED_BYTES = 16 * 1024
"""A stored constant up to this size is read, and may be copied into a second layout."""

MAX_COMPUTED_BYTES = 64 * 1024
"""A computed constant up to this size is evaluated, and may be stored in the output."""

_MAX_TOTAL_BYTES, _UNCHARGED_BYTES = 1 << 26, 256
_MAX_RANK = 32  # of a numpy array
_MAX_SYMBOLIC = 64
_MAX_VECTOR = 16


class FoldingBudget:
    """How much may still be read or computed. Past it, a value is simply unknown."""

    def __init__(self, largest: int = MAX_COMPUTED_BYTES) -> None:
        self.largest, self.left = largest, _MAX_TOTAL_BYTES

    def allows(self, value: Value, limit: int) -> bool:
        """Whether the contents of `value` may be held. If so, they are charged."""
        size = _size_to_hold(value.dtype, value.shape, limit)
        if size is None or size > self.largest or (size > self.left and size > _UNCHARGED_BYTES):
            return False
        self.left -= size
        return True


@lru_cache(maxsize=1 << 12)
def _size_to_hold(dtype: int, dims: Shape | None, limit: int) -> int | None:
    """Returns the bytes of such a tensor, or None unless numpy can hold it in `limit` bytes."""
    shape = static(dims)
    if shape is None or len(shape) > _MAX_RANK or dtype not in NUMPY_TYPES:
        return None
    size = math.prod(shape) * helper.tensor_dtype_to_np_dtype(dtype).itemsize
    return size if abs(size or math.prod(filter(None, shape))) <= limit else None


def set_stored(value: Value, budget: FoldingBudget) -> None:
    """Gives a stored constant its type and, if small, its data."""
    weight = value.weight
    assert weight is not None
    if value.shape is None:
        value.dtype, value.shape = weight.dtype, weight.shape
    if not budget.allows(value, MAX_STORED_BYTES):
        value.data = None
    elif value.data is None and weight.readable:
        value.data = weight.read()


def unknown_data(value: Value) -> Array | None:
    """New symbols for what may be a shape vector, so that its entries can be followed."""
    shape = value.shape
    if shape is None or len(shape) > 1 or value.dtype not in INDEX_TYPES:
        return None
    count = shape[0] if shape else 1
    if not isinstance(count, int) or not 0 <= count <= _MAX_VECTOR:
        return None
    symbols = [symbol(signed=True) for _ in range(count)]
    return _typed(np.array(symbols, object), value, (count,) * len(shape))


def evaluate(node: Node, function: Evaluator, budget: FoldingBudget) -> None:
    """Sets the data of `node`'s outputs, if its inputs' data and its outputs' shapes allow."""
    arrays, symbolic = [], False
    if node.op not in ("Shape", "Size"):
        for value in node.inputs:
            if value is not None:
                if value.data is None:
                    return
                arrays.append(value.data)
                symbolic |= value.data.dtype.hasobject
    outputs = []
    for value in node.outputs:
        if value is None or (shape := static(value.shape)) is None:
            return
        if not budget.allows(value, MAX_COMPUTED_BYTES):
            return
        if symbolic and nominal(numel(shape)) > _MAX_SYMBOLIC:
            return
        outputs.append((value, shape))
    try:
        with np.errstate(all="ignore"):
            result = function(node, outputs[0][1], *arrays)
        for (value, shape), array in zip(outputs, result if type(result) is list else [result]):
            value.data = _typed(np.asarray(array), value, shape)
    except Unknown:
        return


def _typed(array: Array, value: Value, shape: tuple[int, ...]) -> Array:
    """`array` in its own numpy type, or as objects if some entry is symbolic."""
    if array.size != numel(shape):
        raise Unknown("its operands do not fit")
    if array.dtype.hasobject:
        plain = static(array.flat)
        if plain is None:
            if value.dtype not in INDEX_TYPES:
                raise Unknown("a symbolic value is no longer an integer")
            return np.array(list(map(bounded, array.flat)), object).reshape(shape)
        if any(abs(number) >= 2**63 for number in plain):
            raise Unknown("a value overflows")
        array = np.array(plain)
    return array.astype(helper.tensor_dtype_to_np_dtype(value.dtype), copy=False).reshape(shape)

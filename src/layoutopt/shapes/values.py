"""The contents of small tensors: shape vectors, and constants computed from them.

Only ops whose result is exact are evaluated, so a folded constant is bit for bit what a runtime
would compute. Integer tensors may hold symbolic dims, as numpy arrays of objects.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from layoutopt.files.weights import Array
from layoutopt.ir import families
from layoutopt.ir.dims import (
    Dim,
    divide,
    floordiv,
    minimum,
    never_negative,
    nominal,
    numel,
    opaque,
    static,
    symbol,
)
from layoutopt.ir.dtypes import INDEX_TYPES, NUMPY_TYPES, nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import (
    Unknown,
    axis_of,
    input_shape,
    integers,
    operand,
    perm_of,
    reduced_axes,
    slice_ranges,
)
from layoutopt.shapes.ops import clamped_range

MAX_STORED_BYTES = 16 * 1024
"""A stored constant up to this size is read, and may be copied into a second layout."""

MAX_COMPUTED_BYTES = 64 * 1024
"""A computed constant up to this size is evaluated, and may be stored in the output."""

_MAX_SYMBOLIC = 64
_MAX_VECTOR = 16


def set_stored(value: Value) -> None:
    """Gives a stored constant its type and, if small, its data. Neither ever changes."""
    weight = value.weight
    if weight is not None and value.shape is None:
        value.dtype, value.shape = weight.dtype, weight.shape
        small = nominal_bytes(value) <= MAX_STORED_BYTES
        if small and value.dtype in NUMPY_TYPES and weight.readable:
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
    return _settled(np.array(symbols, object), value, (count,) * len(shape))


def evaluate(node: Node) -> None:
    """Sets the data of `node`'s outputs, if its inputs' data and its outputs' shapes allow."""
    function = _FUNCTIONS.get(node.op)
    if function is None:
        return
    arrays = []
    if node.op not in ("Shape", "Size"):
        for value in node.inputs:
            if value is not None:
                if value.data is None:
                    return
                arrays.append(value.data)
    symbolic = any(array.dtype == object for array in arrays)
    outputs = []
    for value in node.outputs:
        if value is None or (shape := static(value.shape)) is None:
            return
        if value.dtype not in NUMPY_TYPES or nominal_bytes(value) > MAX_COMPUTED_BYTES:
            return
        if symbolic and nominal(numel(shape)) > _MAX_SYMBOLIC:
            return
        outputs.append((value, shape))
    try:
        with np.errstate(all="ignore"):
            result = function(node, outputs[0][1], *arrays)
        for (value, shape), array in zip(outputs, result if type(result) is list else [result]):
            value.data = _settled(np.asarray(array), value, shape)
    except Unknown:
        return


def _settled(array: Array, value: Value, shape: tuple[int, ...]) -> Array:
    """`array` in its own numpy type, or as objects if some entry is symbolic."""
    if array.size != numel(shape):
        raise Unknown("its operands do not fit")
    if array.dtype == object:
        plain = static(array.flat)
        if plain is None:
            if value.dtype not in INDEX_TYPES:
                raise Unknown("a symbolic value is no longer an integer")
            return array.reshape(shape)
        if any(abs(number) >= 2**63 for number in plain):
            raise Unknown("a value overflows")
        array = np.array(plain)
    return array.astype(helper.tensor_dtype_to_np_dtype(value.dtype), copy=False).reshape(shape)


def _plain(array: Array) -> Array:
    if array.dtype == object:
        raise Unknown("a value is symbolic")
    return array


def _pointwise(numeric: Callable[..., Any], symbolic: Callable[..., Any] | None = None) -> Any:
    def run(node: Node, shape: tuple[int, ...], *arrays: Array) -> Any:
        function = numeric
        if any(array.dtype == object for array in arrays):
            if symbolic is None:
                raise Unknown("a value is symbolic")
            function = np.frompyfunc(symbolic, min(len(arrays), 2), 1)
            arrays = tuple(array.astype(object) for array in arrays)
        variadic = node.op in ("Max", "Min")
        return reduce(function, arrays) if variadic else function(*arrays)

    return run


def _divide(left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    if not right.all():
        raise Unknown("it divides by zero")
    return (left - np.fmod(left, right)) // right  # rounds toward zero


def _divide_dims(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return int(_divide(np.array(left), np.array(right)))
    if never_negative(left) and never_negative(right):
        if isinstance(right, int) and right > 0:
            return floordiv(left, right)
        if (exact := divide(left, right)) is not None:
            return exact
    signed = not (never_negative(left) and never_negative(right))
    return opaque("div", (left, right), nominal(left) / (nominal(right) or 1), signed)


def _mod(node: Node, shape: tuple[int, ...], left: Array, right: Array) -> Any:
    truncates = node.attribute("fmod", 0) and not all(map(never_negative, left.flat))
    if truncates or left.dtype.kind == "f" or (_plain(right) <= 0).any():
        raise Unknown("only remainders of positive integers are evaluated")
    return left % right.astype(left.dtype)


def _equal_dims(left: Dim, right: Dim) -> bool:
    if left == right:
        return True
    if never_negative(left - right - 1) or never_negative(right - left - 1):
        return False
    raise Unknown("two dims may or may not be equal")


def _cast(node: Node, shape: tuple[int, ...], array: Array) -> Array:
    output = node.outputs[0]
    assert output is not None
    if array.dtype == object:
        narrows = nominal_bytes(output) < nominal_bytes(operand(node, 0))
        if narrows and not all(abs(nominal(d)) < 2**31 and _is_size(d) for d in array.flat):
            raise Unknown("a value may overflow")
    elif array.dtype.kind == "f":
        target = helper.tensor_dtype_to_np_dtype(output.dtype)
        if target.kind in "iu":
            limits, wide = np.iinfo(target), array.astype(np.float64)
            if not ((wide >= limits.min) & (wide < limits.max)).all():
                raise Unknown("a value is out of range")
        elif array.itemsize == 8 and target.itemsize == 2:
            raise Unknown("runtimes may round twice")
    return array


def _is_size(dim: Dim) -> bool:
    """Whether `dim` is made of sizes, rather than of whatever an integer tensor held."""
    return isinstance(dim, int) or not any(a.signed and a.kind == "symbol" for a in dim.atoms)


def _gather(node: Node, shape: tuple[int, ...], array: Array, indices: Array) -> Any:
    axis = axis_of(node, 0, array.ndim)
    size = array.shape[axis]
    if not all(-size <= index < size for index in _plain(indices).ravel().tolist()):
        raise Unknown("an index is out of range")
    return np.take(array, indices.ravel(), axis)


def _slice(node: Node, shape: tuple[int, ...], array: Array, *bounds: Array) -> Array:
    for axis, *span in slice_ranges(node, array.ndim):
        if (plain := static(span)) is None:
            raise Unknown("a bound is symbolic")
        array = np.take(array, np.array(clamped_range(array.shape[axis], *plain), int), axis)
    return array


def _concat(node: Node, shape: tuple[int, ...], *arrays: Array) -> Array:
    axis = axis_of(node, 0, len(shape))
    if len({array.shape[:axis] + array.shape[axis + 1 :] for array in arrays}) != 1:
        raise Unknown("its operands do not fit")
    return np.concatenate(arrays, axis)


def _split(node: Node, shape: tuple[int, ...], array: Array, *sizes: Array) -> list[Array]:
    axis = axis_of(node, 0, array.ndim)
    lengths = [value.shape[axis] for value in node.outputs if value and value.shape]
    return np.split(array, np.cumsum(np.array(lengths[:-1], int)), axis)


def _constant_of_shape(node: Node, shape: tuple[int, ...], dims: Array) -> Array:
    fill = node.attribute("value")
    if fill is not None and (fill.external_data or numel(fill.dims) != 1):
        raise Unknown("its value is not one number")
    return np.full(shape, 0 if fill is None else numpy_helper.to_array(fill).ravel()[0])


def _range(node: Node, shape: tuple[int, ...], start: Array, limit: Array, step: Array) -> Any:
    return _plain(start) + np.arange(shape[0]) * _plain(step)


def _reduce_prod(node: Node, shape: tuple[int, ...], array: Array, *axes: Array) -> Any:
    if array.dtype.kind == "f":
        raise Unknown("the order of a product matters")
    return np.array(np.prod(array, tuple(reduced_axes(node, array.ndim)), keepdims=True))


def _scatter_nd(
    node: Node, shape: tuple[int, ...], array: Array, indices: Array, updates: Array
) -> Array:
    if node.attribute("reduction", "none") != "none" or not indices.size or not indices.ndim:
        raise Unknown("only plain assignments are evaluated")
    depth = indices.shape[-1]
    if depth > len(shape) or updates.shape != indices.shape[:-1] + shape[depth:]:
        raise Unknown("its operands do not fit")
    rows, limits = _plain(indices).reshape(-1, depth), np.array(shape[:depth])
    if ((rows < -limits) | (rows >= limits)).any():
        raise Unknown("an index is out of range")
    if len(np.unique(rows % limits, axis=0)) < len(rows):
        raise Unknown("which of two updates wins is up to the runtime")
    result = _plain(array).copy()
    result[tuple(rows.T)] = _plain(updates).reshape(len(rows), *shape[depth:])
    return result


def _trilu(node: Node, shape: tuple[int, ...], array: Array, *offset: Array) -> Any:
    diagonal = (integers(node, "k", 1) or [0])[0]
    if array.ndim < 2 or abs(diagonal) >= 2**31:
        raise Unknown("its operands do not fit")
    return (np.triu if node.attribute("upper", 1) else np.tril)(_plain(array), diagonal)


def _pad(node: Node, shape: tuple[int, ...], array: Array, *arguments: Array) -> Any:
    pads, fill = integers(node, "pads", 1), node.input(2)
    if node.attribute("mode", "constant") != "constant" or node.input(3):
        raise Unknown("only constant padding of all axes is evaluated")
    if not pads or min(pads) < 0 or (fill and arguments[1].size != 1):
        raise Unknown("it crops, or its value is not one number")
    number = _plain(arguments[1]).item() if fill else node.attribute("value", 0)
    return np.pad(_plain(array), list(zip(pads, pads[array.ndim :])), constant_values=number)


def _shape(node: Node, shape: tuple[int, ...]) -> Array:
    return np.array(input_shape(node)[node.attribute("start") : node.attribute("end")], object)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(families.RESHAPES, lambda node, shape, array, *rest: array),
    "Abs": _pointwise(np.abs),
    "Add": _pointwise(np.add, operator.add),
    "And": _pointwise(np.logical_and),
    "Cast": _cast,
    "Ceil": _pointwise(np.ceil),
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Div": _pointwise(_divide, _divide_dims),
    "Equal": _pointwise(np.equal, _equal_dims),
    "Expand": lambda node, shape, array, dims: np.broadcast_to(array, shape),
    "Floor": _pointwise(np.floor),
    "Gather": _gather,
    "Greater": _pointwise(np.greater),
    "GreaterOrEqual": _pointwise(np.greater_equal),
    "Less": _pointwise(np.less),
    "LessOrEqual": _pointwise(np.less_equal),
    "Max": _pointwise(np.maximum, lambda a, b: a + b - minimum(a, b)),
    "Min": _pointwise(np.minimum, minimum),
    "Mod": _mod,
    "Mul": _pointwise(np.multiply, operator.mul),
    "Neg": _pointwise(np.negative, operator.neg),
    "Not": _pointwise(np.logical_not),
    "Or": _pointwise(np.logical_or),
    "Pad": _pad,
    "Range": _range,
    "ReduceProd": _reduce_prod,
    "ScatterND": _scatter_nd,
    "Shape": _shape,
    "Size": lambda node, shape: np.array([numel(input_shape(node))], object),
    "Slice": _slice,
    "Split": _split,
    "Sub": _pointwise(np.subtract, operator.sub),
    "Tile": lambda node, shape, array, _: np.tile(array, integers(node, "repeats", 1) or ()),
    "Transpose": lambda node, shape, array: array.transpose(perm_of(node, array.ndim)),
    "Trilu": _trilu,
    "Where": lambda node, shape, *arrays: np.where(*arrays),
}

"""Evaluates elementwise arithmetic exactly, on numbers and on symbolic dims."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Dim, divide, floordiv, never_negative, nominal, opaque
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, operand
from layoutopt.rules.shapes import Evaluator, concrete


def pointwise(numeric: Callable[..., Any], symbolic: Callable[..., Any] | None = None) -> Evaluator:
    def run(node: Node, shape: tuple[int, ...], *arrays: Array) -> Any:
        function = numeric
        if any(array.dtype == object for array in arrays):
            if symbolic is None:
                raise Unknown("a value is symbolic")
            function = np.frompyfunc(symbolic, getattr(numeric, "nin", 2), 1)
            arrays = tuple(array.astype(object) for array in arrays)
        return (
            function(*arrays)
            if len(arrays) == getattr(numeric, "nin", 2)
            else reduce(function, arrays)
        )

    return run


def divide_arrays(left: Array, right: Array) -> Any:
    if left.dtype.kind == "f":
        return left / right
    if not right.all():
        raise Unknown("it divides by zero")
    return (left - np.fmod(left, right)) // right  # rounds toward zero


def divide_dims(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return int(divide_arrays(np.array(left), np.array(right)))
    if never_negative(left) and never_negative(right):
        if isinstance(right, int) and right > 0:
            return floordiv(left, right)
        if (exact := divide(left, right)) is not None:
            return exact
    signed = not (never_negative(left) and never_negative(right))
    return opaque("div", (left, right), nominal(left) / (nominal(right) or 1), signed)


def modulo(node: Node, shape: tuple[int, ...], left: Array, right: Array) -> Any:
    truncates = node.attribute("fmod", 0) and not all(map(never_negative, left.flat))
    if truncates or left.dtype.kind == "f" or (concrete(right) <= 0).any():
        raise Unknown("only remainders of positive integers are evaluated")
    return left % right.astype(left.dtype)


def equal_dims(left: Dim, right: Dim) -> bool:
    if left == right:
        return True
    if never_negative(left - right - 1) or never_negative(right - left - 1):
        return False
    raise Unknown("two dims may or may not be equal")


def cast(node: Node, shape: tuple[int, ...], array: Array) -> Array:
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

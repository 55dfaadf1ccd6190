"""What a pattern may ask about the weights and constants that its nodes read."""

from layoutopt.files.payload import Array
from layoutopt.ir.dims import numel
from layoutopt.ir.dtypes import NUMPY_TYPES
from layoutopt.ir.model import Node, Value
from layoutopt.ops.registry import OPS


def has_contents(value: Value) -> bool:
    if value.data is not None:
        return not value.data.dtype.hasobject
    return bool(value.weight and value.weight.readable and value.dtype in NUMPY_TYPES)


def contents(value: Value) -> Array:
    """Reads the elements of a value that `has_contents`."""
    if value.data is not None:
        return value.data
    assert value.weight is not None
    return value.weight.read()


def scalar(value: Value) -> float | None:
    known = has_contents(value) and numel(value.shape or ()) == 1
    return float(contents(value).item()) if known else None


def is_quantized(node: Node) -> bool:
    return any(v.producer and OPS[v.producer.op].dequantizes for v in node.reads())

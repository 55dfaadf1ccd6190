"""What a form or a pattern may ask about the weights and constants that its nodes read."""

from layoutopt.files.payload import Array
from layoutopt.ir.dims import numel
from layoutopt.ir.dtypes import NUMPY_TYPES
from layoutopt.ir.model import Node, Value
from layoutopt.ops.registry import OPS, is_constant

_MOST_STEPS = 64


def has_contents(value: Value) -> bool:
    value = value.outer or value
    if value.data is not None:
        return not value.data.dtype.hasobject
    return bool(value.weight and value.weight.readable and value.dtype in NUMPY_TYPES)


def contents(value: Value) -> Array:
    """Reads the elements of a value that `has_contents`."""
    value = value.outer or value
    if value.data is not None:
        return value.data
    assert value.weight is not None
    return value.weight.read()


def is_fixed(value: Value | None) -> bool:
    """Whether a few steps make it of constants alone, so that a converter will work it out."""
    found = [value]
    for each in found:
        if not is_constant(each):
            writer = each.producer if each and len(found) < _MOST_STEPS else None
            if not writer or OPS[writer.op].random or not writer.inputs:
                return False
            found += [read for read in writer.reads() if read not in found]
    return True


def scalar(value: Value) -> float | None:
    known = has_contents(value) and numel(value.shape or ()) == 1
    return float(contents(value).item()) if known else None


def is_quantized(node: Node) -> bool:
    writers = ((value.outer or value).producer for value in node.reads())
    return any(writer and OPS[writer.op].dequantizes for writer in writers)

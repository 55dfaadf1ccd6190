"""Patterns that leave nothing known to be computed at run time, for converters that fold little."""

from typing import Any

import numpy as np
from onnx import TensorProto as Types
from onnx import ValueInfoProto, helper

from layoutopt.files.payload import Array
from layoutopt.ir.dims import static
from layoutopt.ir.dtypes import NUMPY_TYPES, nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, operand
from layoutopt.ops.constants import contents, has_contents
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.patterns.matching import Replacement, Site, pattern, require
from layoutopt.rules.rule import itself
from layoutopt.serde.exporter import export_node

_SMALL_BYTES, _LARGE_BYTES, _MOST_NODES = 256, 1 << 22, 128
_FLOAT_OPS = "Clip Conv Cos CumSum Exp Log MatMul Pow Reciprocal Relu Sigmoid Sin Sqrt Tanh"


@pattern(" ".join(OPS), "fold-shapes")
def _known_arguments(node: Node, site: Site) -> Replacement | None:
    """A node reads as constants the small inputs that were computed, such as a Reshape's sizes."""
    if node.bodies or all(map(has_contents, filter(None, node.outputs))):
        return None
    known = {i: contents(v) for i, v in enumerate(node.inputs) if v and _is_computed(v, site)}
    return {node: lambda: [itself(node, known)]} if known else None


def _is_computed(value: Value, site: Site) -> bool:
    is_small = has_contents(value) and nominal_bytes(value) <= _SMALL_BYTES
    writer = value.producer if is_small and not value.weight else None
    return bool(writer and writer.op != "Constant" and site.may_change(writer))


@pattern(" ".join(OPS), "fold-constants")
def _constant_operands(node: Node, site: Site) -> Replacement | None:
    """A node reads as weights what was computed from weights, such as a position encoding."""
    fixed, known = site.stripped.of_constants, {}
    for index, value in enumerate(node.inputs if node not in fixed and not node.bodies else ()):
        if value and value.producer in fixed and not is_constant(value):
            known[index] = _worked_out(value, site, {})
    return {node: lambda: [itself(node, known)]} if known else None


def _worked_out(value: Value, site: Site, done: dict[Value, Array | None]) -> Array:
    if has_contents(value):
        return contents(value)
    if (array := done.setdefault(value, None)) is not None:
        return array
    node, shape = value.producer, static(value.shape)
    if not node or shape is None or len(node.outputs) > 1 or not site.may_change(node):
        raise Unknown("it cannot be worked out")
    require(nominal_bytes(value) <= _LARGE_BYTES and len(done) <= _MOST_NODES, "it is too large")
    require(value.dtype in NUMPY_TYPES and not OPS[node.op].dequantizes, "it is quantized")
    arrays = [_worked_out(each, site, done) for each in node.reads()]
    with np.errstate(all="ignore"):
        evaluate = OPS[node.op].evaluate or _by_reference
        result = np.reshape(evaluate(node, shape, *arrays), shape)
    done[value] = array = result.astype(helper.tensor_dtype_to_np_dtype(value.dtype))
    return array


def _by_reference(node: Node, shape: tuple[int, ...], *arrays: Array) -> Any:
    """Runs float arithmetic in onnx's reference, which may round differently from a runtime."""
    from onnx.reference import ReferenceEvaluator  # it takes a second to import

    is_plain = node.op in _FLOAT_OPS.split() and node.attribute("auto_pad", "NOTSET") == "NOTSET"
    require(is_plain and operand(node, 0).dtype == Types.FLOAT, f"its {node.op} is not evaluated")
    proto = export_node(node)
    graph = helper.make_graph([proto], "", [], [ValueInfoProto(name=proto.output[0])])
    feeds = dict(zip(filter(None, proto.input), arrays))
    (result,) = ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feeds)
    return result

"""Skips the DequantizeLinear and QuantizeLinear that only a Transpose stood between.

With equal scales they give back the integers that they were given. Left in, they cost onnxruntime
its integer pools, and OpenVINO crashes on runs of them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from layoutopt.ir.model import Graph, Node, Value

_CODES = (TensorProto.INT8, TensorProto.UINT8)
_EXACT_SCALES = 1e-30, 1e30  # within these, code * scale / scale rounds back to the code


def skip_round_trips(graph: Graph, old: Graph, may_change: Callable[[Node], bool]) -> None:
    """Lets each DequantizeLinear read past a round trip that `old` did not have."""
    floats = {node.output(0) for node in old.nodes if node.op == "DequantizeLinear"}
    existing = {id(node.proto) for node in old.nodes if node.input(0) in floats}
    dequantized: dict[Value | None, Node] = {}
    codes: dict[Value | None, Value | None] = {}
    for index, node in enumerate(graph.nodes):
        if node.op not in ("DequantizeLinear", "QuantizeLinear") or not may_change(node):
            continue
        data, result = node.input(0), node.output(0)
        if node.op == "DequantizeLinear":
            if data in codes:
                graph.nodes[index] = replace(node, inputs=[codes[data], *node.inputs[1:]])
            dequantized[result] = graph.nodes[index]
        elif data in dequantized and id(node.proto) not in existing:
            grid = _grid(node)
            if grid is not None and grid == _grid(dequantized[data]):
                codes[result] = dequantized[data].input(0)


def _grid(node: Node) -> tuple[float, int, int] | None:
    """The one float32 scale, the zero point and the 8-bit type of a node, if it has those."""
    scale, zero = node.input(1), node.input(2)
    if not scale or not zero or scale.data is None or zero.data is None or node.opaque:
        return None
    if scale.data.dtype != np.float32 or zero.dtype not in _CODES or scale.data.size != 1:
        return None
    if node.attribute("precision", 0) or node.attribute("output_dtype", 0):
        return None
    step, (low, high) = scale.data.item(), _EXACT_SCALES
    return (step, zero.data.item(), zero.dtype) if low < step < high else None

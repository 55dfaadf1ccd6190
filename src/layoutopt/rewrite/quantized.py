"""Tidies the quantized groups from between which a Transpose has gone."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from layoutopt.ir.model import Graph, Node, Value, readers_of
from layoutopt.ir.names import moved
from layoutopt.ops.registry import OPS, is_view
from layoutopt.rewrite.builder import Builder
from layoutopt.target.miscompiled import PASSES_CODES

_CODES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_EXACT_SCALES = 1e-30, 1e30  # within these, code * scale / scale rounds back to the code


def skip_round_trips(graph: Graph, old: Graph, may_change: Callable[[Node], bool]) -> None:
    """Lets each DequantizeLinear read past a round trip that `old` did not have.

    With equal scales it gives back the integers that it was given. Left in, it costs onnxruntime
    its integer pools, and OpenVINO crashes on runs of them.
    """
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
    """The one float32 scale, the zero point and the narrow type of a node, if it has those."""
    scale, zero = node.input(1), node.input(2)
    if not scale or not zero or scale.data is None or zero.data is None or node.opaque:
        return None
    if scale.data.dtype != np.float32 or zero.dtype not in _CODES or scale.data.size != 1:
        return None
    if node.attribute("precision", 0) or node.attribute("output_dtype", 0):
        return None
    step, (low, high) = scale.data.item(), _EXACT_SCALES
    return (step, zero.data.item(), zero.dtype) if low < step < high else None


def close_signed_groups(graph: Graph, builder: Builder) -> None:
    """From opset 21 on, gives onnxruntime no cause to write `output_dtype` on an int8 quantizer.

    Release 1.32 turns such a quantizer to uint8, leaves the attribute, and then fails to load. It
    adds one itself where an op of `PASSES_CODES` follows a DequantizeLinear and no QuantizeLinear
    follows that. So that round trip, which changes no number, is written out here.
    """
    readers, nodes = readers_of(graph.nodes), list[Node]()
    grids: dict[Value | None, Node] = {}
    for node in graph.nodes:
        source, result = grids.get(node.input(0)), node.output(0)
        is_linear = node.op in ("DequantizeLinear", "QuantizeLinear") and not node.opaque
        zero = node.input(2) if is_linear else None
        if zero and zero.dtype == TensorProto.INT8:
            if node.op == "QuantizeLinear" and node.attribute("output_dtype") and not node.sealed:
                node = replace(node, edits={**(node.edits or {}), "output_dtype": None})
            elif node.op == "DequantizeLinear" and _grid(node):
                grids[result] = node
        elif source and result and node.op in PASSES_CODES and not node.sealed:
            grids[result] = source
            is_open = any(each.op != "QuantizeLinear" for each in readers[result])
            if node.op != "Identity" and (is_open or result in graph.outputs):
                moved_to, codes = (
                    builder.value(f"{result.name}/{hint}", dtype, result.shape)
                    for hint, dtype in (("real", result.dtype), ("codes", TensorProto.INT8))
                )
                nodes += [
                    node.rewired(node.inputs, [moved_to, *node.outputs[1:]]),
                    builder.node("QuantizeLinear", [moved_to, *source.inputs[1:]], codes),
                ]
                node = builder.node("DequantizeLinear", [codes, *source.inputs[1:]], result)
        nodes.append(node)
    graph.nodes = nodes


def shield_quantized_gemms(graph: Graph, old: Graph, builder: Builder) -> None:
    """Leaves an Identity where a Transpose stood between a Gemm and its weight's DequantizeLinear.

    OpenCV 5.1 fuses a Gemm that reads both a quantized weight and a quantized bias directly, and
    then fails on it. Other runtimes drop the Identity before they fuse.
    """

    def bare_gemms(nodes: list[Node]) -> list[Node]:
        reals = {node.output(0) for node in nodes if node.op == "DequantizeLinear"}
        return [n for n in nodes if n.op == "Gemm" and n.input(1) in reals and n.input(2) in reals]

    known = {id(node.proto) for node in bare_gemms(old.nodes)}
    shielded: dict[Node, list[Node]] = {}
    for gemm in bare_gemms(graph.nodes):
        if id(gemm.proto) not in known and (weight := gemm.input(1)):
            copy = builder.value(moved(weight.name, None), weight.dtype, weight.shape)
            inputs = [gemm.inputs[0], copy, gemm.inputs[2]]
            shield = Node("Identity", "", [weight], [copy], graph.opset)
            shielded[gemm] = [shield, gemm.rewired(inputs, gemm.outputs)]
    if shielded:
        graph.nodes = [each for node in graph.nodes for each in shielded.get(node, [node])]


def group_integer_reshapes(graph: Graph, builder: Builder) -> None:
    """Puts each new Reshape of a QuantizeLinear's result between a dequantizer and a quantizer.

    onnxruntime-qnn 2.7 leaves a bare one to the CPU, along with the Transpose beside it. Runtimes
    drop such a pair, as they do the pairs that quantizers write round every Reshape.
    """
    quantizers: dict[Value | None, Node] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        codes, result = node.input(0), node.output(0)
        # The scale of a single block fits only its own shape.
        if node.op == "QuantizeLinear" and _grid(node) and not node.attribute("block_size"):
            quantizers[result] = node
        elif is_view(node.op) and codes and result and (source := quantizers.get(codes)):
            quantizers[result] = source
            if node.proto is None and OPS[node.op].reshapes and node.op != "Identity":
                before, after = (
                    builder.value(moved(each.name, None), TensorProto.FLOAT, each.shape)
                    for each in (codes, result)
                )
                grid = source.inputs[1:]
                nodes += [
                    builder.node("DequantizeLinear", [codes, *grid], before),
                    node.rewired([before, *node.inputs[1:]], [after]),
                    builder.node("QuantizeLinear", [after, *grid], result),
                ]
                continue
        nodes.append(node)
    graph.nodes = nodes

"""Patterns that move no axis, and give a layer a form for which a runtime has a faster kernel."""

from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import static
from layoutopt.ir.model import Node
from layoutopt.ir.operands import operand
from layoutopt.ops.constants import contents, is_quantized, scalar
from layoutopt.ops.registry import is_constant
from layoutopt.patterns.matching import Replacement, Site, pattern, require, require_own
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Recipe, itself
from layoutopt.rules.windows import Window
from layoutopt.target.features import WIDE_WINDOW


@pattern("Conv", "split-wide-window")
def _wide_window(node: Node, site: Site) -> Replacement | None:
    """A depthwise Conv becomes a sum of Convs that each take two or three rows of its window.

    The rows of each lie evenly round the middle, so its padding is still the same on both sides.
    """
    weight = operand(node, 1)
    filters, channels, *sizes = static(weight.shape) or (0, 0)
    if channels != 1 or len(sizes) != 2 or node.attribute("group", 1) != filters:
        return None
    (height, width), window = sizes, Window(node, tuple(sizes))
    if height * width <= WIDE_WINDOW or 3 * width > WIDE_WINDOW:
        return None

    require(not is_quantized(node), "it is quantized")
    require_own(weight, site)
    require(weight.dtype == Types.FLOAT, "its type is not float32")
    require({*window.strides, *window.dilations} == {1}, "it has a stride or a dilation")
    middle = height // 2
    require(height % 2 and window.pads[::2] == [middle] * 2, "its padding does not keep the height")

    def recipe() -> Recipe:
        writer, kernel, parts = StepWriter(node), contents(weight), list[str]()
        for far in range(middle, 0, -1):
            rows = range(middle - far, middle + far + 1, far if far == middle else 2 * far)
            form = {
                "kernel_shape": [len(rows), width],
                "dilations": [rows.step, 1],
                "group": filters,
            }
            pads = [far, window.pads[1], far, window.pads[3]]
            data, bias = operand(node, 0), [] if parts else node.inputs[2:]
            parts.append(
                writer.add("Conv", data, kernel[:, :, rows], *bias, pads=pads, shape=None, **form)
            )
        for part in parts[1:]:
            parts[0] = writer.add("Add", parts[0], part)
        return writer.recipe()

    return {node: recipe}


@pattern("Div Mul", "scale-into-weights", after="Add Conv Gemm MatMul Reshape Transpose")
def _scaled_product(node: Node, site: Site) -> Replacement | None:
    """A product's weight and bias take over a later scaling by one number, as of queries."""
    data, number = sorted(node.reads(), key=is_constant) if node.op == "Mul" else node.reads()
    result, source = node.output(0), data
    if not (factor := scalar(number)) or not result or result.shape != data.shape:
        return None
    while view := site.writer(source, "Reshape", "Transpose"):
        source = operand(view, 0)
    scaled: list[tuple[Node, int]] = []
    if addition := site.writer(source, "Add"):
        place = int(is_constant(addition.input(1)))
        scaled, source = [(addition, place)], operand(addition, 1 - place)
    if not (product := site.writer(source, "Conv", "Gemm", "MatMul")):
        return None
    scaled += [(product, index) for index in (1, 2) if product.input(index)]
    if not all(is_constant(each.input(index)) for each, index in scaled):
        return None

    require(not is_quantized(product), "it is quantized")
    require(data.dtype == Types.FLOAT, "its type is not float32")
    require(1e-3 < abs(factor) < 1e3, "its weight could overflow or vanish")
    for each, index in scaled:
        require_own(operand(each, index), site)

    def rescaled(layer: Node) -> Recipe:
        times = np.float32(factor if node.op == "Mul" else 1 / factor)
        places = (index for each, index in scaled if each is layer)
        step = itself(layer, {i: np.asarray(contents(operand(layer, i)) * times) for i in places})
        return [replace(step, outputs=[result]) if layer is data.producer else step]

    changed = filter(None, (data.producer, product, addition))
    return {each: partial(rescaled, each) for each in changed} | {node: Recipe}

"""Splits a depthwise Conv whose window is too wide for a runtime's fast kernels."""

from onnx import TensorProto as Types

from layoutopt.ir.dims import static
from layoutopt.ir.model import Node
from layoutopt.ir.operands import operand
from layoutopt.ops.constants import contents, is_quantized
from layoutopt.patterns.matching import Replacement, Site, pattern, require, require_own
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Recipe
from layoutopt.rules.windows import Window
from layoutopt.target.features import WIDE_WINDOW

# Each part writes a whole image, which thinner or more parts do not make up for.
_LEAST_WIDTH, _MOST_HEIGHT = 5, 13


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

    require(width >= _LEAST_WIDTH and height <= _MOST_HEIGHT, "its window is too thin or too tall")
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

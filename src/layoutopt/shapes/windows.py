"""The output shapes of convolutions, pools and Resize.

Where runtimes and the standard round differently, the dim is left unknown.
"""

from __future__ import annotations

import math

import numpy as np

from layoutopt.ir.dims import Dim, Shape, as_size, floordiv, nominal, static, symbol
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import (
    Unknown,
    axes_or_all,
    input_shape,
    matrix_operands,
    numbers,
    operand,
    resize_argument,
)


class Window:
    """A sliding window's attributes, with their defaults filled in."""

    def __init__(self, node: Node, kernel: Shape) -> None:
        rank = len(kernel)
        self.auto_pad: str = node.attribute("auto_pad") or "NOTSET"
        self.strides: list[int] = node.attribute("strides") or [1] * rank
        self.dilations: list[int] = node.attribute("dilations") or [1] * rank
        self.pads: list[int] = (self.auto_pad == "NOTSET" and node.attribute("pads")) or (
            [0] * 2 * rank
        )
        lengths = (len(self.strides), len(self.dilations), len(self.pads) / 2)
        if lengths != (rank,) * 3 or min(self.strides, default=0) < 1:
            raise Unknown("its window does not fit its rank")
        self.reach = [(size - 1) * step + 1 for size, step in zip(kernel, self.dilations)]
        self.padding = [a + b for a, b in zip(self.pads, self.pads[rank:])]
        self.same = self.auto_pad.startswith("SAME")

    def slide(self, axis: int, size: Dim, ceil: bool = False) -> Dim:
        stride = self.strides[axis]
        if self.same:
            return as_size(floordiv(size + stride - 1, stride))
        room = size + self.padding[axis] - self.reach[axis]
        steps = floordiv(room, stride)
        if isinstance(room, int) and room < 0:
            return symbol(nominal=1)
        if ceil and steps * stride != room:
            steps = steps + 1
            inside = size + self.pads[axis] - steps * stride
            if not (isinstance(inside, int) and inside > 0 and self.auto_pad == "NOTSET"):
                return symbol(nominal=nominal(steps) + 1)
        return as_size(steps + 1)


def _image(node: Node, rank: int) -> Shape:
    shape = operand(node, 0).shape
    if shape is None:
        shape = (symbol(nominal=1), *(symbol() for _ in range(rank - 1)))
    if len(shape) != rank or rank < 3:
        raise Unknown("its window does not fit its rank")
    return (shape[0], shape[-1], *shape[1:-1]) if node.attribute("channels_last", 0) else shape


def _stored(node: Node, batch: Dim, channels: Dim, sizes: list[Dim]) -> Shape:
    last = node.attribute("channels_last", 0)
    return (batch, *sizes, channels) if last else (batch, channels, *sizes)


def conv(node: Node, facts: Facts) -> Shape:
    weights = input_shape(node, matrix_operands(node)[1])
    batch, channels, *sizes = _image(node, len(weights))
    facts.equate(channels, weights[1] * node.attribute("group", 1))
    window = Window(node, weights[2:])
    return _stored(node, batch, weights[0], [window.slide(*pair) for pair in enumerate(sizes)])


def conv_transpose(node: Node, facts: Facts) -> Shape:
    weights = input_shape(node, 1)
    batch, _, *sizes = _image(node, len(weights))
    window = Window(node, weights[2:])
    extras = node.attribute("output_padding") or [0] * len(sizes)
    dims: list[Dim] = []
    for size, stride, reach, padding, extra in zip(
        sizes, window.strides, window.reach, window.padding, extras
    ):
        if not window.same:
            dims.append(as_size((size - 1) * stride + extra + reach - padding))
        elif isinstance(reach, int) and reach >= stride and not extra:
            dims.append(size * stride)
        else:
            dims.append(symbol(nominal=nominal(size) * stride))
    if given := node.attribute("output_shape"):
        dims = given[-len(sizes) :]
    return (batch, weights[1] * node.attribute("group", 1), *dims)


def pool(node: Node, facts: Facts) -> list[Shape]:
    kernel = tuple(node.attribute("kernel_shape", ()))
    batch, channels, *sizes = _image(node, len(kernel) + 2)
    window, ceil = Window(node, kernel), bool(node.attribute("ceil_mode", 0))
    dims = [window.slide(axis, size, ceil) for axis, size in enumerate(sizes)]
    if window.same and (ceil or max(window.dilations) > 1):
        dims = [symbol(nominal=nominal(dim)) for dim in dims]
    return [_stored(node, batch, channels, dims)] * 2


def global_pool(node: Node, facts: Facts) -> Shape:
    batch, channels, *sizes = _image(node, len(input_shape(node)))
    return _stored(node, batch, channels, [1] * len(sizes))


def resize(node: Node, facts: Facts) -> Shape:
    dims = list(input_shape(node))
    name, index = resize_argument(node)
    given = numbers(node, name, index) or []
    axes = axes_or_all(node.attribute("axes"), len(dims))
    if len(given) != len(axes):
        raise Unknown(f"its {name} do not fit its rank")
    crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    stretches = node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    for axis, number in zip(axes, given):
        if name == "sizes":
            dims[axis] = as_size(number) if stretches else symbol()
        else:
            dims[axis] = symbol() if crops else _scaled(dims[axis], number)
    return tuple(dims)


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < 2**31:
        raise Unknown("a scale is out of range")
    if scale == int(scale):
        return size * int(scale)
    if plain := static([size]):
        exact, single = math.floor(plain[0] * scale), np.float32(plain[0]) * np.float32(scale)
        if exact == int(single):
            return exact
    return symbol(nominal=max(nominal(size) * scale, 1))

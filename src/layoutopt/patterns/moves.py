"""Forms that only move data another way, for targets whose own layout kernels are poor."""

import math
from collections.abc import Collection
from functools import partial

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, numbers, operand, shape_of
from layoutopt.ir.orders import Move, between, compose, finest_move
from layoutopt.ops.blocks import block_order
from layoutopt.ops.constants import contents
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.patterns.matching import (
    Replacement,
    Site,
    pattern,
    require,
    require_float,
    require_own,
)
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import In, Recipe, Step, itself
from layoutopt.rules.windows import Window

_MOVES = ("Concat", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_VIEWS = tuple(op for op in _MOVES if op not in ("Concat", "Slice"))
_MOST_MOVES, _BLOCK, _PATCH = 32, 2, 4
_MOST_TRACED = 1 << 24


def _ends_a_chain(node: Node, site: Site, ops: Collection[str]) -> bool:
    result = node.outputs[0]
    if not result or result.dtype != Types.FLOAT or is_constant(result):
        return False
    readers = [each for each in site.readers[result] if each.op != "Shape"]
    ends = not readers or any(each.op not in ops for each in readers)
    return ends and all(static(result.shape) or [0])


@pattern(" ".join(_MOVES), "rolls-as-gather")
def _rolls(node: Node, site: Site) -> Replacement | None:
    """A roll, with the window moves around it, becomes one Gather of whole rows."""
    if not _ends_a_chain(node, site, (*_MOVES, "Pad")):
        return None
    positions: dict[Value, Array] = {}
    origins: list[Value] = []

    def trace(value: Value) -> Array:
        """For each element, where in the chain's input it comes from."""
        shape = static(value.shape)
        if shape is None or len(positions) > _MOST_MOVES or len(origins) > 1:
            raise Unknown("it is no chain of moves")
        if math.prod(shape) > _MOST_TRACED:
            raise Unknown("it is too large to trace")
        if value not in positions:
            writer = site.writer(value, *_MOVES, "Pad", shared=True)
            if writer and writer.op == "Pad" and not any(numbers(writer, "pads", 1) or [1]):
                traced = trace(operand(writer, 0))
            elif writer and writer.op != "Pad" and (evaluate := OPS[writer.op].evaluate):
                moved = writer.reads() if writer.op == "Concat" else writer.reads()[:1]
                traced = evaluate(writer, shape, *map(trace, moved))
            else:
                origins.append(value)
                traced = np.arange(math.prod(shape))
            if np.size(traced) != math.prod(shape):
                raise Unknown("it cannot run on these sizes")
            positions[value] = np.reshape(traced, shape)
        return positions[value]

    result = trace(next(filter(None, node.outputs)))
    (origin, *others), width = origins, result.shape[-1]
    rolls = any(each.op == "Concat" for each in site.taken)
    if others or not rolls or result.size != positions[origin].size:
        return None

    # Moves that break up the last axis are hardly ever a roll, so they are no near miss.
    if shape_of(origin, 2)[-1] != width:
        return None
    rows = result.reshape(-1, width)
    if (rows != rows[:, :1] + np.arange(width)).any() or (rows[:, 0] % width).any():
        return None

    return {node: partial(_as_gather, node, origin, rows[:, 0] // width)}


def _as_gather(node: Node, origin: Value, rows: Array) -> Recipe:
    writer, flat = StepWriter(node), (1, len(rows), shape_of(origin)[-1])
    data = writer.reshaped(origin, origin.shape, flat)
    writer.add("Reshape", writer.add("Gather", data, rows, axis=1, shape=flat))
    return writer.recipe()


@pattern(" ".join(_VIEWS), "patches-as-conv")
def _patches(node: Node, site: Site) -> Replacement | None:
    """Unfolding an image into 2x2 patches becomes a strided Conv, and folding a ConvTranspose."""
    result = node.outputs[0] if _ends_a_chain(node, site, _VIEWS) else None
    alias = site.stripped.aliases.get(result) if result else None
    if not result or not alias or alias.stage is not alias.source.value or len(alias.order) < 4:
        return None
    for image, unfolds in ((alias.stage, True), (result, False)):
        shape = static(image.shape) or ()
        if len(shape) == 4 and (blocks := block_order("SpaceToDepth", "CRD", shape, _BLOCK)):
            rest = between(blocks, alias.order) if unfolds else compose(alias.order, blocks)
            if rest is not None and len(rest) <= 3 + (shape[0] > 1):
                return {
                    node: partial(_as_conv, node, alias.stage, shape, finest_move(rest), unfolds)
                }
    return None


def _as_conv(
    node: Node, source: Value, image: tuple[int, ...], rest: Move, unfolds: bool
) -> Recipe:
    writer, (n, c, h, w) = StepWriter(node), image
    deep = (n, c * _BLOCK**2, h // _BLOCK, w // _BLOCK)
    kernel = np.tile(np.eye(_BLOCK**2, dtype=np.float32), (c, 1)).reshape(-1, 1, _BLOCK, _BLOCK)
    window = {"group": c, "kernel_shape": [_BLOCK] * 2, "strides": [_BLOCK] * 2}
    if unfolds:
        data = writer.add("Conv", source, kernel, shape=deep, **window)
        writer.add("Reshape", writer.moved(data, deep, rest))
    else:
        data = writer.add("Reshape", writer.moved(source, source.shape, rest), shape=deep)
        writer.add("ConvTranspose", data, kernel, shape=None, **window)
    return writer.recipe()


@pattern("Conv", "split-patch-conv")
def _large_patches(node: Node, site: Site) -> Replacement | None:
    """A Conv over large patches becomes one that stacks 4x4 pixels, and a smaller one."""
    weight = operand(node, 1)
    shape = static(weight.shape) or ()
    if len(shape) != 4 or shape[1] > 4 or min(sizes := list(shape[2:])) < 4 * _PATCH:
        return None
    if (window := Window(node, shape[2:])).strides != sizes or window.reach != sizes:
        return None

    require_float(node)
    require_own(weight, site)
    require(window.auto_pad in ("NOTSET", "VALID") and not any(window.pads), "it pads its input")
    require(node.attribute("group", 1) == 1, "it has several groups")
    require(not any(size % _PATCH for size in sizes), f"its kernel is no multiple of {_PATCH}")

    return {node: partial(_as_two_convs, node, weight)}


def _as_two_convs(node: Node, weight: Value) -> Recipe:
    filters, channels, height, width = (kernel := contents(weight)).shape
    rows, columns, depth = height // _PATCH, width // _PATCH, channels * _PATCH**2
    stacking = np.eye(depth, dtype=np.float32).reshape(depth, channels, _PATCH, _PATCH)
    rest = kernel.reshape(filters, channels, rows, _PATCH, columns, _PATCH)
    rest = rest.transpose(0, 1, 3, 5, 2, 4).reshape(filters, depth, rows, columns)
    inner = dict.fromkeys(("kernel_shape", "strides"), (_PATCH, _PATCH))
    outer = dict.fromkeys(("kernel_shape", "strides"), (rows, columns))
    first = Step("Conv", [In(0), stacking], ["stacked"], inner)
    return [first, itself(node, {0: "stacked", 1: rest}, outer)]

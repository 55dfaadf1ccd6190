"""The forms in which a Conv takes over a move of its input or its result.

Each reads a neighbour's layout, in which pieces of one label lie inside the spatial axes, and
leaves them there: channels make the kernel larger, the batch dilates it, and filters make it a
ConvTranspose.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import Dim, Shape, divide, numel, static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import operand
from layoutopt.ir.orders import UNCHANGED, Layout, permuted, rearranged
from layoutopt.ops.constants import contents, has_contents
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.labels import Axis, Kind, Operand, Piece, Signature, signature
from layoutopt.rules.rule import Candidate, Context, In, Recipe, edited
from layoutopt.rules.windows import BATCH, CHANNELS, FILTERS, Window

_DATA, _WEIGHT, _BIAS = 0, 1, 2
_MAX_PREPROCESSING = 64


@dataclass(frozen=True)
class ConvForms:
    """Each public method proposes candidates. `operands` are the inputs and then the result."""

    node: Node
    context: Context
    operands: list[Operand]
    window: Window

    def rows_as_batch(self, port: int, layout: Layout) -> Iterator[Candidate]:
        """``(n h) c 1 w -> (n h) 1 1 w``, for a 1x1 Conv with one filter, as in a box head."""
        n, c, *sizes = self.operands[_DATA].shape
        if port != _DATA or not layout.order:
            return
        rows = divide(numel(sizes), width := layout.order[-1][0])
        if rows and layout.order == permuted((n, c, rows, width), (0, 2, 1, 3)):
            image = *[1] * (len(sizes) - 1), width
            data = Layout(layout.order, (n * rows, c, *image))
            layouts = data, *self._unchanged(1, -1), Layout(UNCHANGED, (n * rows, 1, *image))
            yield Candidate(layouts, Recipe, ("conv-rows-as-batch",))

    def larger_kernel(self, port: int, layout: Layout) -> Iterator[Candidate]:
        """``n c (h i) (w j), o c (h i) (w j) -> n o h w``, where the channels were ``c i j``.

        The kernel, stride and pads grow to step over ``i`` and ``j``. That absorbs a
        space-to-depth, and with ``c i`` empty it reads channels last.
        """
        if port != _DATA or not (found := self._inside(port, layout, CHANNELS)):
            return
        channels, spatial, growth = found
        holders = bool(channels) + sum(factor > 1 for factor in growth)
        kind = "blocks-into-conv" if holders > 1 else "first-conv"
        moved = self._signature.layout(_DATA, [(Piece(BATCH),), channels, *spatial])
        kernel = self._signature.layout(_WEIGHT, [(Piece(FILTERS),), channels, *spatial])
        sizes = static(kernel.shape[2:]) if kernel else None
        if not moved or not kernel or not sizes or not self._allows(kind):
            return
        if kind == "first-conv" and not _comes_first(self.node):
            return
        if not self._is_dilated(growth) and (pads := self._pads()):
            attributes = {
                "auto_pad": None,
                "kernel_shape": list(sizes),
                "strides": _times(self.window.strides, growth),
                "pads": _times(pads, growth * 2),
            }
            layouts = moved, kernel, *self._unchanged(2, None)
            yield Candidate(layouts, partial(edited, self.node, **attributes), (kind,))

    def dilated(self, port: int, layout: Layout) -> Iterator[Candidate]:
        """``n c (h i) (w j) -> n o (h i) (w j)``, where the batch was ``i j n``.

        That absorbs a space-to-batch before the Conv, and the batch-to-space after it.
        """
        is_image = port in (_DATA, len(self.operands) - 1)
        if not is_image or not (found := self._inside(port, layout, BATCH)):
            return
        batch, spatial, growth = found
        data, result = (
            self._signature.layout(at, [batch, (Piece(self.operands[at].labels[1]),), *spatial])
            for at in (_DATA, -1)
        )
        if any(factor > 1 < stride for factor, stride in zip(growth, self.window.strides)):
            return
        if data and result and (pads := self._pads()):
            dilations = _times(self.window.dilations, growth)
            edits = {"auto_pad": None, "dilations": dilations, "pads": _times(pads, growth * 2)}
            layouts = data, *self._unchanged(1, -1), result
            yield Candidate(layouts, partial(edited, self.node, **edits), ("batch-into-dilation",))

    def transposed(self, port: int, layout: Layout) -> Iterator[Candidate]:
        """``n c h w -> n o (h i) (w j)``, where the filters were ``o i j``: a pixel shuffle.

        The reader must see those very axes. Any channels-last result could be written this way,
        but slowly. A square shuffle is left to DepthToSpace, which keeps the faster Conv.
        """
        if port != len(self.operands) - 1 or not (found := self._inside(port, layout, FILTERS)):
            return
        node, window, (filters, spatial, growth) = self.node, self.window, found
        result = self._signature.layout(port, [(Piece(BATCH),), filters, *spatial])
        kernel = self._signature.layout(_WEIGHT, [filters, (Piece(CHANNELS),), *spatial])
        is_square = growth == [growth[0]] * 2 and "depth-to-space" in self.context.rewrites
        if is_square or not result or not kernel or _real(layout.shape) != _real(result.shape):
            return
        if (groups := node.attribute("group", 1)) > 1:  # each must keep its filters together
            members = divide(self.operands[_WEIGHT].shape[0], groups)
            if not filters or filters[0].size or not divide(members or 1, filters[0].stride):
                return
        if not all(map(has_contents, node.reads()[1:])) or not self._allows("conv-transpose"):
            return
        pads = zip(static(window.reach * 2) or (), self._pads() or ())
        crops = _times([reach - 1 - pad for reach, pad in pads], growth * 2)
        if min(crops, default=-1) < 0 or max(window.strides) > 1 or self._is_dilated(growth):
            return
        parted = *result.shape[:2], *chain(*zip(self.operands[port].shape[2:], growth))
        traits = ("conv-transpose", "separate-bias") if node.input(_BIAS) else ("conv-transpose",)
        if not node.input(_BIAS) or len(parted) <= self.context.max_rank:
            order = tuple(chain(filters, *(axis[1:] for axis in spatial)))
            recipe = partial(self._as_transposed, kernel, order, parted, crops)
            layouts = *self._unchanged(0, 1), kernel, *self._unchanged(2, -1), result
            yield Candidate(layouts, recipe, traits)

    def _as_transposed(self, kernel: Layout, bias: Axis, parted: Shape, crops: list[int]) -> Recipe:
        """The taps run backwards. The bias differs within a block, so it needs an Add."""
        node, writer, growth = self.node, StepWriter(self.node), static(parted[3::2]) or ()
        weights, groups = rearranged(contents(operand(node, 1)), kernel), node.attribute("group", 1)
        filters, channels, *sizes = weights.shape
        taps = [dim for factor, size in zip(growth, sizes) for dim in (size // factor, factor)]
        weights = weights.reshape(groups, -1, channels, *taps).swapaxes(1, 2)
        weights = np.flip(weights, tuple(range(3, weights.ndim, 2)))
        result = writer.add(
            "ConvTranspose",
            In(0),
            weights.reshape(groups * channels, -1, *sizes),
            shape=(*parted[:2], *(a * b for a, b in zip(parted[2::2], growth))),
            dilations=self.window.dilations,
            group=groups,
            kernel_shape=sizes,
            pads=crops,
            strides=list(growth),
        )
        if (given := node.input(_BIAS)) and (stored := self._signature.layout(_BIAS, [bias])):
            column = filters, *(dim for factor in growth for dim in (1, factor))
            result = writer.add("Reshape", result, shape=parted)
            addend = rearranged(contents(given), stored).reshape(column)
            writer.add("Reshape", writer.add("Add", result, addend, shape=parted))
        return writer.recipe()

    @property
    def _signature(self) -> Signature:
        spatial = self.operands[_DATA].labels[2:]
        kinds = tuple((label, Kind.WHOLE) for label in spatial)
        return signature(tuple(self.operands), kinds)

    def _inside(
        self, port: int, layout: Layout, label: int
    ) -> tuple[Axis, list[Axis], list[int]] | None:
        """The pieces of `label` that lie inside no spatial axis; each spatial axis with those that
        do; and by how much each grows. None unless some do, and the spatial axes are in order."""
        labels, shape, _ = self.operands[port]
        outside, spatial = list[Piece](), {each: [Piece(each)] for each in labels[2:]}
        owner, seen = outside, []
        for piece in chain(*(layout.order and self._signature.pieces(port, layout)) or ()):
            if piece.label == label:
                owner.append(piece)
            elif piece.label in spatial:
                owner = spatial[piece.label]
                seen.append(piece.label)
        axes = list(map(tuple, spatial.values()))
        grown = self._signature.layout(port, axes)
        growth = [divide(a, b) for a, b in zip(grown.shape, shape[2:])] if grown else []
        factors = [factor for factor in growth if isinstance(factor, int)]
        if seen != sorted(seen) or len(factors) != len(axes) or max(factors) == 1:
            return None
        return tuple(outside), axes, factors

    def _unchanged(self, start: int, end: int | None) -> list[Layout]:
        return [Layout(UNCHANGED, each.shape) for each in self.operands[start:end]]

    def _allows(self, kind: str) -> bool:
        is_float = operand(self.node, 0).dtype in (Types.FLOAT, Types.FLOAT16)
        return is_float and kind in self.context.rewrites

    def _is_dilated(self, growth: list[int]) -> bool:
        return any(factor > 1 < step for factor, step in zip(growth, self.window.dilations))

    def _pads(self) -> list[int] | None:
        """The pads as numbers, if they do not depend on a dynamic size."""
        window, starts, ends = self.window, [], []
        if not window.same:
            return window.pads
        for axis, size in enumerate(self.operands[_DATA].shape[2:]):
            steps = window.slide(axis, size) - 1
            needed = steps * window.strides[axis] + window.reach[axis] - size
            if not isinstance(needed, int) or needed < 0:
                return None
            starts.append((needed + (window.auto_pad == "SAME_LOWER")) // 2)
            ends.append(needed - starts[-1])
        return starts + ends


def _real(shape: Shape) -> list[Dim]:
    return [dim for dim in shape if dim != 1]


def _times(numbers: list[int], factors: list[int]) -> list[int]:
    return [number * factor for number, factor in zip(numbers, factors)]


def _comes_first(node: Node) -> bool:
    """Whether only a little preprocessing lies between the model's inputs and `node`."""
    pending: list[Value] = [operand(node, 0)]
    for _ in range(_MAX_PREPROCESSING):
        if not pending:
            return True
        if producer := pending.pop().producer:
            if OPS[producer.op].mult_adds or OPS[producer.op].channels_first:
                break
            pending += [v for v in producer.reads() if v.data is None and not is_constant(v)]
    return False

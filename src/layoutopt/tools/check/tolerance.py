"""How far two tensors may lie apart: ``|actual - expected| <= atol + rtol * |expected|``.

No fixed `atol` suits both logits and probabilities, so by default it is a share of each
element's scale, which is at most the tensor's swing: how much it changes when the inputs do.
"""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from layoutopt.errors import OptionError
from layoutopt.files.weights import Array
from layoutopt.ir.dtypes import HALF_TYPES
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ops.registry import OPS, is_view

_OWN_SIZES, _USUAL_SIZES = 4, 32  # normal numbers swing by about 32 times their lower quartile
_FEWEST_IN_A_SLICE = 8


class Precision(NamedTuple):
    """The defaults for a kind of model. Kinds compare by how coarse they are."""

    swing_share: float
    rtol: float


FLOAT32 = Precision(swing_share=5e-4, rtol=1e-4)
FLOAT16 = Precision(swing_share=2e-2, rtol=5e-3)
QUANTIZED = Precision(swing_share=1e-1, rtol=1e-2)


@dataclass(frozen=True)
class Tolerance:
    """`rtol` and `atol` are the caller's; where they are None, `precision` decides."""

    precision: Precision = FLOAT32
    rtol: float | None = None
    atol: float | None = None
    steps: dict[str, float] = field(default_factory=dict)
    """The quantization step of each tensor that is dequantized."""
    floor: float = 1e-7
    """The least default atol."""

    def __post_init__(self) -> None:
        for name, bound in (("rtol", self.rtol), ("atol", self.atol)):
            if bound is not None and not (isinstance(bound, Real) and 0 <= bound < math.inf):
                raise OptionError(f"{name} must be a finite number that is not negative: {bound!r}")

    def bounds(self, name: str, expected: Array, sizes: Array, change: Array) -> tuple[Any, float]:
        """The atol, perhaps for each element, and the rtol of one tensor.

        `sizes` holds the flat magnitudes of its elements, and `change` how far each moves.
        """
        share, rtol = self.precision
        atol: Any
        if expected.dtype.kind not in "biuOSU":
            moving = sizes[change > 0] if change.any() else sizes
            # An element near zero carries the rounding errors of its larger neighbours.
            least = max(rtol * _typical(moving[None])[0], 1.5 * self.steps.get(name, 0), self.floor)
            atol = np.maximum(share * _scales(sizes, change, expected.shape), least)
        elif self.precision == QUANTIZED and expected.dtype.kind in "iu" and expected.itemsize <= 2:
            atol, rtol = max(share * change.max(initial=0), 1), 0
        else:
            atol, rtol = 0, 0
        return atol if self.atol is None else self.atol, float(
            rtol if self.rtol is None else self.rtol
        )


def _scales(sizes: Array, change: Array, shape: tuple[int, ...]) -> Array:
    """The scale of each element: its own size, or what is usual in the quietest of the slices that
    it lies in, whichever is larger. It is never above the swing of the whole tensor.

    So neither a masked logit nor box coordinates set the tolerance for the scores beside them.
    """
    moves = np.minimum(sizes, change).reshape(shape)
    usual = np.full(shape, _typical(moves.reshape(1, -1))[0])
    for axis, length in enumerate(shape if moves.size else ()):
        rows = np.moveaxis(moves, axis, 0).reshape(length, -1)
        telling = np.count_nonzero(rows, axis=1) >= _FEWEST_IN_A_SLICE
        quiet = np.where(telling, _typical(rows), np.inf)
        usual = np.minimum(usual, quiet.reshape(-1, *[1] * (len(shape) - 1 - axis)))
    own = np.maximum(_OWN_SIZES * sizes, _USUAL_SIZES * usual.ravel())
    return np.asarray(np.minimum(own, change.max(initial=0)))


def _typical(rows: Array) -> Array:
    """The lower quartile of each row's positive numbers; 0 if it has none."""
    ordered = np.sort(np.pad(rows, ((0, 0), (1, 0))), axis=1)
    positive = np.count_nonzero(ordered, axis=1)
    places = np.minimum(ordered.shape[1] - positive + positive // 4, ordered.shape[1] - 1)
    return np.asarray(ordered[np.arange(len(rows)), places])


def tolerance_for(first: Model, second: Model, rtol: float | None, atol: float | None) -> Tolerance:
    """The tolerance that suits the coarser of two models. Raises OptionError for a bad bound."""
    precision = max(_precision(first), _precision(second))
    steps = _steps(first.graph) if precision == QUANTIZED else {}
    return Tolerance(precision, rtol, atol, steps)


def _precision(model: Model) -> Precision:
    if any(map(_rounds_activations, model.nodes())):
        return QUANTIZED
    types = {info.type.tensor_type.elem_type for info in model.graph.input_types}
    types.update(
        node.attribute("to")
        for node in model.nodes()
        if node.op == "Cast" and not _on_weight(node) and not node.opaque
    )
    return FLOAT16 if types & HALF_TYPES or _computes_on_half_weights(model) else FLOAT32


def _rounds_activations(node: Node) -> bool:
    rounds = OPS[node.op].quantizes or "QLinear" in node.op or "DynamicQuantize" in node.op
    return rounds and not _on_weight(node)


def _on_weight(node: Node) -> bool:
    """Whether a node only prepares a stored weight, which it does alike in both models."""
    source = node.input(0)
    return source is not None and source.weight is not None


def _computes_on_half_weights(model: Model) -> bool:
    return any(
        value.weight is not None and value.weight.dtype in HALF_TYPES
        for node in model.nodes()
        if node.op != "Cast"
        for value in node.reads()
    )


def _steps(graph: Graph) -> dict[str, float]:
    """A sum taken in another order can round to the next step, so one step must always pass."""
    steps: dict[str, float] = {}
    for node in graph.nodes:
        source, scale, result = node.input(0), node.input(1), node.output(0)
        if source is None or result is None or source.weight is not None:
            continue
        if OPS[node.op].dequantizes and scale and scale.weight and scale.weight.readable:
            steps[result.name] = float(np.abs(scale.weight.read()).max(initial=0))
        elif is_view(node.op) and source.name in steps:
            steps[result.name] = steps[source.name]
    return steps

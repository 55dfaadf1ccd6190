"""How far two tensors may lie apart: ``|actual - expected| <= atol + rtol * |expected|``.

No fixed `atol` suits both logits and probabilities, so by default it is a share of the tensor's
swing: how much the tensor changes when the inputs do.
"""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

import numpy as np

from layoutopt.errors import OptionError
from layoutopt.files.weights import Array
from layoutopt.ir.dtypes import HALF_TYPES
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ops.registry import OPS, is_view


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

    def bounds(self, name: str, expected: Array, swing: float) -> tuple[float, float]:
        """The atol and rtol for one tensor."""
        share, rtol = self.precision
        if expected.dtype.kind not in "biuOSU":
            sizes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
            # An element near zero carries the rounding errors of its larger neighbours.
            rounding = rtol * float(np.median(sizes)) if sizes.size else 0.0
            atol = max(share * swing, rounding, 1.5 * self.steps.get(name, 0), self.floor)
        elif self.precision == QUANTIZED and expected.dtype.kind in "iu" and expected.itemsize <= 2:
            atol, rtol = max(share * swing, 1), 0
        else:
            atol, rtol = 0, 0
        return (
            float(atol if self.atol is None else self.atol),
            float(rtol if self.rtol is None else self.rtol),
        )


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

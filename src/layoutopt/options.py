"""What a caller can ask of the pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from layoutopt.selection import Selection

REWRITES = {
    "matmul-to-conv": "MatMul or Gemm by a constant becomes a 1x1 Conv",
    "conv-to-matmul": "a 1x1 Conv becomes a MatMul or Gemm",
    "swap-matmul": "MatMul or Gemm runs with its operands swapped and transposed",
    "fold-heads": "a projection's weight gains a batch axis, so that it writes attention heads",
    "layer-norm": "LayerNormalization and RMSNormalization are spelled out, over any axis",
    "batch-norm": "BatchNormalization becomes a Mul and an Add",
    "instance-norm": "InstanceNormalization is spelled out",
    "global-pool": "a global pool becomes a reduction",
    "softmax": "Softmax and LogSoftmax before opset 13 are spelled out, over any axis",
    "depth-to-space": "DepthToSpace and SpaceToDepth replace a Transpose, or dissolve into one",
    "first-conv": "a first Conv reads channels-last data directly",
}
"""The kinds of rewrite that ``--rewrite-ops`` may use, by the name that switches each off."""


@dataclass(frozen=True)
class AxisRule:
    """Declares that a custom op runs in any axis order.

    The listed inputs and outputs have one rank and one element type, and their axes correspond.
    Other operands do not depend on the layout. An attribute in `axis_attributes` holds an axis
    or a list of axes; one in `per_axis_attributes` holds a list with an entry for each axis. A
    node that lacks one of these attributes keeps its layout, since its default is not known.
    """

    inputs: tuple[int, ...] = (0,)
    outputs: tuple[int, ...] = (0,)
    axis_attributes: tuple[str, ...] = ()
    per_axis_attributes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Options:
    """The settled options that planning reads. `optimize` documents them."""

    rewrites: frozenset[str] = frozenset()
    max_rank: int | None = None
    selection: Selection = field(default_factory=Selection)
    excluded_ops: frozenset[str] = frozenset()
    keep: frozenset[str] = frozenset()
    elementwise: frozenset[str] = frozenset()
    rules: Mapping[str, AxisRule] = field(default_factory=dict)

    @property
    def holds_nodes(self) -> bool:
        """Whether the caller holds part of the graph fixed."""
        return bool(self.selection != Selection() or self.excluded_ops or self.keep)

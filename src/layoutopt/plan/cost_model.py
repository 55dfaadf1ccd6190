"""The one place that turns traits into numbers, and that says whether a plan is better.

Costs rank so: Transposes, then penalties, then bytes, then edits. The solver sees the first three
as the real part of a number, and edits as its imaginary part, which only breaks ties.
"""

from typing import NamedTuple

from layoutopt.options import Options
from layoutopt.plan.edges import Reshapes
from layoutopt.rules.traits import Traits

TRANSPOSE = 4096
"""The penalty that is worth as much as one Transpose."""

_PENALTIES = {
    "reduction-off-last-axes": 1,  # slower, and no longer fused into a norm
    "softmax-off-last-axis": 1,  # onnxruntime transposes inside
    "slice-on-last-axis": 1,
    "mirror-pad-off-last-axes": 1,  # accelerators mirror only the last two axes
    "nearest-resize-channels-last": 1,
    "linear-shrink-channels-last": 1,
    "linear-enlarge-channels-last": TRANSPOSE,  # small Transposes would merge into a large one
    "matmul-as-gemm": 1,
    "gemm-as-matmul": 1,
    "batched-matmul-as-gemm": TRANSPOSE,  # attention is no longer fused; OpenVINO transposes anyway
    "gemm-merges-dynamic-axes": 2,  # parting them again takes more nodes than a MatMul's Add
    "conv-not-2d": 3,  # slower than a swapped MatMul
    "separate-bias": 1,
    "parts-fused-pair": 1,
    "scattering-transpose": TRANSPOSE + 1,  # onnxruntime copies element by element
    "matmul-to-conv": 2,
    "conv-to-matmul": 1,
    "swap-matmul": 3,
    "fold-heads": 1,
    "layer-norm": 4,
    "batch-norm": 1,
    "instance-norm": 4,
    "global-pool": 1,
    "softmax": 3,
    "depth-to-space": 0,
    "first-conv": 2,
}
_COUNT_FIRST = {
    "linear-enlarge-channels-last": 8,
    "batched-matmul-as-gemm": 8,
    "scattering-transpose": 9,
}
"""Where the count outranks speed, no trait is worth a whole Transpose."""

MOST_WEIGHT, LEAST_WEIGHT = 2.0 * TRANSPOSE, 2.0**-16
"""What a Transpose may cost, as a multiple of all the bytes that a region moves. At the first, the
count decides; at the second, bytes do."""

_BYTE_LEVELS = 1 << 20  # bytes are rounded to this many levels, so that sums stay exact
_BLOCKS_SHARE = 0.6  # of a Transpose: two block moves that undo each other must not replace one
LAYER_EDIT = 1j


class Price(NamedTuple):
    """What a model, or a plan for one region of it, comes to."""

    transposes: int = 0
    bytes: int = 0
    repeated: int = 0
    """The Transposes that run more than once, in a loop or a function."""
    dynamic: int = 0
    """The Transposes whose bytes are only nominal."""
    penalty: int = 0


class Rates(NamedTuple):
    """What it costs to reorder one tensor."""

    transpose: int
    scatter: int
    """With a Transpose that copies element by element."""
    blocks: int
    """With a DepthToSpace or SpaceToDepth."""


class CostModel:
    def __init__(self, options: Options) -> None:
        self._penalties = _PENALTIES | (_COUNT_FIRST if options.count_first else {})

    def penalty(self, traits: Traits) -> int:
        return sum([self._penalties[trait] for trait in traits]) if traits else 0

    def per_penalty(self, weight: float) -> int:
        return max(round(weight * _BYTE_LEVELS) // TRANSPOSE, 1)

    def rates(self, weight: float, share: float, traits: Traits, scattering: Traits) -> Rates:
        """For a tensor with this `share` of its region's bytes. Any new Transpose of it has
        `traits`, and one that scatters has `scattering` too."""
        unit = self.per_penalty(weight)
        cost = round(weight * _BYTE_LEVELS) + round(share * _BYTE_LEVELS)
        cost += unit * self.penalty(traits)
        return Rates(cost, cost + unit * self.penalty(scattering), round(cost * _BLOCKS_SHARE))


def edits(reshapes: Reshapes) -> complex:
    return 2j * reshapes.nodes + 4j * reshapes.computed


def is_affordable(new: Price, old: Price, spare_bytes: int = 0) -> bool:
    """Whether `new` moves no more bytes than `old` and those that were saved elsewhere, and runs
    no more Transposes repeatedly."""
    return new.bytes <= old.bytes + spare_bytes and new.repeated <= old.repeated


def is_better(new: Price, old: Price, spare_bytes: int = 0) -> bool:
    """Whether `new` is worth changing `old` for.

    Fewer bytes alone do not justify a slower form, nor a Transpose that is smaller only at
    some sizes.
    """
    if not is_affordable(new, old, spare_bytes) or new.transposes > old.transposes:
        return False
    harmless = new.penalty <= old.penalty and new.dynamic <= old.dynamic
    return new.transposes < old.transposes or (new.bytes < old.bytes and harmless)


def rank(price: Price) -> tuple[int, int]:
    """Of several plans that are all better than the input, the lowest is taken."""
    return price.transposes, price.bytes

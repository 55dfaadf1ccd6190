"""The record that holds all that is known of an op, and the table of those records."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from layoutopt.ir.dims import Dim
from layoutopt.ir.model import Node, Value
from layoutopt.rules.rule import RuleMaker
from layoutopt.rules.shapes import Evaluator, ShapeFunction

TypeFunction = Callable[[Node], Sequence[int]]
"""Gives the element type of each output; 0 where it is not known."""

AxisLabels = list[tuple[Value, Sequence[int | None]]]
"""Operands, each with a label for each axis. Equal labels correspond; None matches nothing."""

ANY_LAYOUT = "runs in any layout"
AXIS_REMAPPED = "runs in any layout, with its axis remapped"
AXES_REMAPPED = "runs in any layout, with its axes remapped"
ARGUMENTS_PERMUTED = "runs in any layout, with its per-axis arguments permuted"
CHANNELS_FIRST = "needs batch and channels first"
CHANNELS_FIRST_ONLY = "is defined on channels-first data only"


def type_of(node: Node, index: int = 0) -> int:
    value = node.input(index)
    return value.dtype if value else 0


def like(index: int) -> TypeFunction:
    """Every output has the type of one input."""
    return lambda node: [type_of(node, index)] * len(node.outputs)


def fixed_types(*types: int | None) -> TypeFunction:
    """The outputs have these types. None stands for that of the first input."""
    return lambda node: [type_of(node) if dtype is None else dtype for dtype in types]


@dataclass(frozen=True)
class Family:
    """Ops that are treated alike. Every field but the first is optional."""

    layout: str
    """Which layouts it runs in or, with no `rule`, why it is fixed. It completes "It ..."."""
    rule: RuleMaker | None = None
    """Which axes correspond, and the forms in which the op can run."""
    needs: Callable[[Node], str | None] = lambda node: None
    """What binds a node that has a rule, if that covers only some orders of its axes."""
    attributes: str = ""
    """The attributes that `rule` accounts for. A node that has any other stays as it is."""
    vectors: Collection[int] = ()
    tables: Collection[int] = ()
    """The inputs that `rule` accounts for without giving them a layout: `vectors` up to rank 1,
    and `tables` at any rank. A node with any other such input of several elements stays as it is.
    """
    labels: Callable[[Node], AxisLabels] | None = None
    """Which axes correspond, for an op that has no rule to say so."""

    shape: ShapeFunction | None = None
    """Without one, ``onnx.shape_inference`` gives the shapes and types."""
    types: TypeFunction = field(default=like(0))
    keeps_rank: bool = False
    """Its outputs have the rank of its input, even when `shape` cannot tell their sizes."""
    evaluate: Evaluator | None = None
    declares: Callable[[Node], Sequence[int]] = lambda node: ()
    """The inputs whose shapes go into a changed model's `value_info`, since onnx infers nonsense
    without them."""
    is_misinferred: Callable[[Node], bool] = lambda node: False
    """Whether onnx may do so all the same. Then its inference is tried on the changed model."""

    mult_adds: Callable[[Node], Dim] | None = None
    """The sums of products in one run. Biases, norms, pools and activations have none."""
    weights: Mapping[int, str] = field(default_factory=dict)
    """The role of each input that is there to hold a weight."""
    data: tuple[int, ...] | None = None
    """The inputs whose elements are worked on, if others only set the op up."""

    is_standard: bool = True
    """False for an op that a runtime puts in the standard domain, though onnx lacks it."""
    structural: bool = False
    """The pipeline itself handles it, so it needs no rule."""
    measures: bool = False
    """It reads only the shape of its input."""
    reads_type: Collection[int] = ()
    """The inputs of which it reads only the element type."""
    activation: bool = False
    """It is pointwise in its first input, whose type it keeps. Any other input is a scalar."""
    ignores_attributes: bool = False
    """Its layout and shapes are the same however its attributes are set."""
    reshapes: bool = False
    """It keeps every element where it is."""
    copies: bool = False
    """Its outputs hold elements of its inputs, unchanged but for their type."""
    wraps: bool = False
    """Its result counts as a weight if its first input is one."""
    quantizes: bool = False
    dequantizes: bool = False
    dynamic_kernel: bool = False
    """Runtimes fuse it with what follows into a kernel that quantizes as it runs."""
    channels_first: bool = False
    """It reads and writes images, with their channels on axis 1."""
    ends_fusion: bool = False
    """Runtimes store its first input, so a Shape node can read that at no cost."""
    searches: bool = False
    """Its result is as long as what it finds in the data, which may be nothing."""
    recurrent: bool = False
    random: bool = False


UNKNOWN = Family("has no rule")


class _Table(dict[str, Family]):
    def __missing__(self, op: str) -> Family:
        return UNKNOWN


OPS = _Table()
"""The record of each op, by its name with the domain in front. Any other op gives `UNKNOWN`."""


def define(names: str, family: Family, **differences: Any) -> None:
    """Enters ops into `OPS`. ``ms.`` before a name stands for onnxruntime's domain."""
    for op in names.replace("ms.", "com.microsoft.").split():
        assert op not in OPS, f"{op} is defined twice"
        OPS[op] = replace(family, **differences)


_MOST_WRAPPERS = 32  # so that a long line of Casts takes linear time


def is_constant(value: Value | None) -> bool:
    """Whether `value` is a weight of any scope, perhaps behind ops that convert or rearrange it."""
    steps = 0
    while value and not (value := value.outer or value).weight and value.data is None:
        node, steps = value.producer, steps + 1
        if node is None or not OPS[node.op].wraps or steps > _MOST_WRAPPERS:
            return False
        value = node.input(0)
    return value is not None


def weight_index(node: Node) -> int:
    """Which input of a convolution or a matrix product is its second factor."""
    return min(index for index in OPS[node.op].weights if index)


def is_view(op: str) -> bool:
    """Whether an op only reorders or regroups the elements of its input."""
    return op == "Transpose" or OPS[op].reshapes

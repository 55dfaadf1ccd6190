"""What a rule is. Rules only return data; the rewrite stage is the one place that edits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx

from layoutopt.files.weights import Array
from layoutopt.ir.dims import Shape
from layoutopt.ir.model import Node, Value
from layoutopt.ir.orders import Layout
from layoutopt.rules.labels import Signature
from layoutopt.rules.traits import REWRITES, Traits


class In(NamedTuple):
    """The node's input `position`, in the layout that the candidate gives it."""

    position: int


class Out(NamedTuple):
    """The node's output `position`, in the layout that the candidate gives it."""

    position: int


class Sizes(NamedTuple):
    """An int64 vector of dims, which is a constant unless some are symbolic."""

    dims: Shape


Argument = In | Sizes | Array | Value | str | None
"""A string names a tensor that an earlier step of the same recipe wrote. Only the recipe of a
pattern may name values of the graph, since no layout changes in its round."""


@dataclass(frozen=True)
class Step:
    """One node of a recipe. An `op` of None is the node itself, with its other attributes."""

    op: str | None
    inputs: Sequence[Argument]
    outputs: Sequence[Out | Value | str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    shape: Shape | None = None
    """That of its result. A Reshape with one input gets there by whatever is safest."""


Recipe = list[Step]


class Candidate(NamedTuple):
    """One way to run a layer."""

    layouts: tuple[Layout, ...]
    """For each port: the rule's inputs, then its outputs."""
    recipe: Callable[[], Recipe]
    """It may give no steps if the node stays as it is."""
    traits: Traits = ()

    @property
    def rewrites(self) -> list[str]:
        """The kinds of ``--rewrite-ops`` that it uses."""
        return [trait for trait in self.traits if trait in REWRITES]


Proposer = Callable[[int, Layout], Iterable[Candidate]]
"""Given a port and a layout that a neighbour has for it, the candidates that would suit."""


@dataclass(eq=False, frozen=True, slots=True)
class Rule:
    """The operands of a node whose layout can change, and the ways in which it can."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    proposers: tuple[Proposer, ...]
    signature: Signature | None = None
    """Which axes of its ports correspond, where labels can say so."""
    is_shared: bool = False
    """It serves many nodes: its proposers remember nothing, and its recipes are empty."""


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


class Context(NamedTuple):
    """What the caller allows."""

    rewrites: frozenset[str]
    max_rank: int
    one_node: bool = False
    """The layer must remain a single node."""
    same_op: bool = False
    """It must remain the op that it is."""

    def kernel_rank(self, rank: int) -> int:
        """The rank for a norm or a global pool: its own, where runtimes are tuned for it, unless
        that is past the limit and above an image's."""
        return min(rank, max(self.max_rank, 4))

    def quantized(self) -> Context:
        """What is allowed behind a DequantizeLinear.

        Several nodes would lose the integer kernel. A sum in another order can flip a rounding
        step, which the quantized layers after it amplify. So only products change their form.
        """
        products = {"conv-to-matmul", "fold-heads", "matmul-to-conv", "swap-matmul"}
        return Context(self.rewrites & products, self.max_rank, one_node=True)

    def with_integer_weight(self, keeps_op: bool) -> Context:
        """What is allowed for a product by a quantized weight.

        Integer kernels want that as a plain second factor. Those for a blocked weight, or for
        real data, exist for one op only.
        """
        rewrites = frozenset() if keeps_op else self.rewrites & {"conv-to-matmul", "matmul-to-conv"}
        return Context(rewrites, self.max_rank, one_node=True, same_op=keeps_op)


RuleMaker = Callable[[Node, Context], Rule]
"""Gives a node's rule, or raises `Unknown` with the reason why its layout is fixed."""


def itself(
    node: Node,
    inputs: Mapping[int, Argument] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> Step:
    """The node as it is, but for the given inputs and attributes."""
    inputs = inputs or {}
    count = max(len(node.inputs), max(inputs, default=-1) + 1)
    arguments = [inputs.get(i, In(i) if node.input(i) else None) for i in range(count)]
    return Step(None, arguments, list(map(Out, range(len(node.outputs)))), attributes or {})


def edited(node: Node, /, **arguments: Any) -> Recipe:
    """The recipe that is the node itself with these arguments, each as its opset takes it."""
    places, inputs = input_places(node.op, node.opset), dict[int, Argument]()
    for name in arguments.keys() & places.keys():
        entries, like = np.array(arguments.pop(name)), node.input(places[name]) or node.input(1)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(like.dtype) if like else np.int64
        is_symbolic = entries.dtype == object
        inputs[places[name]] = Sizes(tuple(entries)) if is_symbolic else entries.astype(dtype)
    return [itself(node, inputs, arguments)]


@cache
def input_places(op: str, opset: int) -> dict[str, int]:
    """The position of each input of a standard op, by its name."""
    inputs = onnx.defs.get_schema(op, opset).inputs if onnx.defs.has(op, opset) else []
    return {each.name: index for index, each in enumerate(inputs)}

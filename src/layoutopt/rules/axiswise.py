"""The rule that most ops share: every operand follows one arrangement of the labels."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

from layoutopt.ir.dims import Dim, Shape
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown
from layoutopt.ir.orders import Layout, natural
from layoutopt.rules.labels import Axes, Fit, Kind, Operand, Signature, holds, signature
from layoutopt.rules.rule import Candidate, Context, Recipe, Rule, edited
from layoutopt.rules.traits import Traits

_T = TypeVar("_T")


class Arrangement(NamedTuple):
    """A candidate, as a form's functions see it."""

    signature: Signature
    axes: Axes
    layouts: tuple[Layout, ...]

    def positions(self, labels: Collection[int]) -> list[int]:
        """The stored axes that hold any of `labels`."""
        return [index for index, axis in enumerate(self.axes) if holds(axis, labels)]

    def position(self, label: int, port: int | None = None) -> int:
        """The stored axis with the outermost piece of `label`, among all axes or one port's."""
        axes = self.axes if port is None else self.signature.axes_of(port, self.axes)
        return next(
            index
            for index, axis in enumerate(axes)
            if any(piece.label == label and piece.size is None for piece in axis)
        )

    def step(self, label: int) -> Dim:
        """How many of a label's indexes one index of its outermost piece covers."""
        return self.axes[self.position(label)][0].stride

    def shuffles(self, label: int) -> bool:
        """Whether a label that has one axis to itself has its indexes in another order."""
        return len(self.axes[self.position(label)]) > 1

    def spread(self, entries: Mapping[int, _T], neutral: _T) -> list[_T]:
        """An entry for each stored axis: that of its label, if it has one."""
        return [entries.get(axis[0].label, neutral) if axis else neutral for axis in self.axes]

    def trails(self, labels: Collection[int]) -> bool:
        """Whether `labels` hold the last stored axes, apart from axes of size 1."""
        tail = self.axes[self.positions(labels)[0] :]
        present = self.signature.presence
        return all(holds(a, labels) or not a or not any(present[a[0].label]) for a in tail)

    @property
    def perm(self) -> list[int]:
        """The label of each stored axis, where each label has one axis."""
        return [axis[0].label for axis in self.axes]


class Form(NamedTuple):
    """One way to write a layer, for the arrangements that it `fits`. By default, as it is."""

    recipe: Callable[[Arrangement], Recipe] = lambda arrangement: []
    fits: Callable[[Arrangement], bool] = lambda arrangement: True
    traits: Callable[[Arrangement], Traits] = lambda arrangement: ()
    rewrite: str | None = None
    """The kind of rewrite that must be allowed, if it is not the op itself."""


def trait_if(name: str, test: Callable[[Arrangement], bool]) -> Callable[[Arrangement], Traits]:
    return lambda arrangement: (name,) if test(arrangement) else ()


def on_axis(node: Node, label: int) -> Callable[[Arrangement], Recipe]:
    """The recipe in which the argument `axis` follows a label."""
    return lambda arrangement: edited(node, axis=arrangement.position(label))


def lie_last(*labels: int) -> Callable[[Arrangement], bool]:
    """Whether these labels have the very last axes, in this order."""
    return lambda a: [*map(a.position, labels)] == [*range(len(a.axes))[-len(labels) :]]


def own_layout(value: Value | None) -> Layout:
    if value is None or value.shape is None:
        raise Unknown("the rank of an operand is not known")
    return natural(value)


def whole(value: Value | None, labels: Sequence[int] | None = None) -> Operand:
    """An operand whose axes are `labels`: by default 0, 1, 2 and so on."""
    shape = own_layout(value).shape
    if labels is None:
        return _aligned(shape, len(shape))
    if len(labels) != len(shape):
        raise Unknown("the ranks of its operands do not fit")
    return Operand(tuple(labels), shape)


def aligned(value: Value | None, rank: int) -> Operand:
    """An operand that broadcasts against the last axes of a tensor of `rank`."""
    return _aligned(own_layout(value).shape, rank)


@lru_cache(maxsize=1 << 12)
def _aligned(shape: Shape, rank: int) -> Operand:
    if len(shape) > rank:
        raise Unknown("the ranks of its operands do not fit")
    fit = Fit.DROP if len(shape) == rank else Fit.BROADCAST
    return Operand(tuple(range(rank - len(shape), rank)), shape, fit)


def vector(value: Value | None, label: int) -> Operand:
    """A rank-1 operand with an entry for each index of `label`."""
    return Operand((label,), whole(value, [label]).shape, Fit.VECTOR)


def axiswise(
    node: Node | None,
    context: Context,
    *forms: Form,
    inputs: Mapping[int, Operand] | None = None,
    result: Sequence[int] | None = None,
    kinds: Mapping[int, Kind] | None = None,
    marked: Collection[int] = (),
    same_rank: bool = False,
) -> Rule:
    """The rule for a layer. The cheapest form that fits is taken.

    Unless `inputs` are given, only the first has a layout. Each output has the labels `result`.
    """
    inputs = {0: whole(node.input(0) if node else None)} if inputs is None else inputs
    outputs = {i: whole(v, result) for i, v in enumerate(node.outputs if node else ()) if v}
    operands = (*inputs.values(), *outputs.values())
    shared = signature(operands, tuple((kinds or {}).items()), frozenset(marked), same_rank)
    usable = [form for form in forms if form.rewrite is None or form.rewrite in context.rewrites]
    return Rule(tuple(inputs), tuple(outputs), (partial(_propose, shared, usable),), shared)


@lru_cache(maxsize=1 << 12)
def pointwise_rule(inputs: tuple[tuple[int, Layout], ...], result: Layout) -> Rule:
    """For any node that stays as it is. `inputs` are given by position, and broadcast."""
    layouts = (*(layout for _, layout in inputs), result)
    shared = signature(tuple([_aligned(each.shape, len(result.shape)) for each in layouts]))
    proposer = partial(_propose, shared, [Form()])
    return Rule(tuple(dict(inputs)), (0,), (proposer,), shared, is_shared=True)


def _propose(
    shared: Signature, forms: Sequence[Form], port: int, layout: Layout
) -> list[Candidate]:
    if not (found := shared.arrange(port, layout)):
        return []
    arrangement, candidates = Arrangement(shared, *found), []
    for recipe, fits, traits, rewrite in forms:
        if fits(arrangement):
            named = (rewrite, *traits(arrangement)) if rewrite else traits(arrangement)
            candidates.append(Candidate(found[1], partial(recipe, arrangement), named))
    return candidates


def over_last_axis(node: Node, context: Context, inputs: Sequence[int] = (0,)) -> Rule:
    """``a b c -> a b d``: the op works on each row of these inputs, so the rows go in any order."""
    labels = whole(node.input(0)).labels
    if not labels:
        raise Unknown("its input is a scalar")
    operands = {index: whole(node.input(index), labels) for index in inputs}
    if len({operand.shape for operand in operands.values()}) > 1:
        raise Unknown("its operands broadcast")
    form, kinds = Form(fits=lie_last(labels[-1])), {labels[-1]: Kind.WHOLE}
    return axiswise(
        node, context, form, inputs=operands, result=labels, kinds=kinds, same_rank=True
    )

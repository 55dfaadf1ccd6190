"""The rule for matrix products: MatMul, Gemm, and under ``--rewrite-ops`` a 1x1 Conv."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from onnx import helper

from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape, matrix_operands, operand
from layoutopt.ir.orders import EMPTY, Layout
from layoutopt.rules.axiswise import (
    Arrangement,
    Form,
    aligned,
    axiswise,
    outputs_like,
    vector,
    whole,
    with_attributes,
)
from layoutopt.rules.choices import (
    Argument,
    Choice,
    Context,
    In,
    Out,
    Recipe,
    Rule,
    Step,
    is_constant,
    itself,
)
from layoutopt.rules.letters import Axes, Axis, Fit, Kind, Operand, Piece, signature
from layoutopt.rules.product_forms import (
    ADDEND,
    LEFT,
    RESULT,
    RIGHT,
    SHARED,
    A,
    B,
    MatrixProduct,
    Parts,
    ProductForm,
    product_forms,
)

_PER_COLUMN = {"MatMulInteger": {3}, "QLinearMatMul": {4, 5}}
"""The inputs that may hold a scale or zero point for each column of the weights."""


def matmul(node: Node, context: Context) -> Rule:
    """``b m k, b k n -> b m n``"""
    first, second = matrix_operands(node)
    a, b = input_shape(node, first), input_shape(node, second)
    listed = {
        index
        for index, value in enumerate(node.inputs)
        if value and index not in (first, second) and numel(input_shape(node, index)) != 1
    }
    if listed and (len(a) < 2 or len(b) != 2 or not listed <= _PER_COLUMN.get(node.op, set())):
        raise Unknown("its scales or zero points are per row or per matrix")
    if min(len(a), len(b)) < 2:
        return _by_vector(node, context)
    batch = max(len(a), len(b)) - 2
    m, k, n = batch, batch + 1, batch + 2
    operands = [
        whole(node.input(first), [*range(batch + 2 - len(a), batch), m, k]),
        whole(node.input(second), [*range(batch + 2 - len(b), batch), k, n]),
        whole(node.output(0), [*range(batch), m, n]),
    ]
    suggestions = Suggestions(node, context, operands, m, k, n, per_column=bool(listed))
    return suggestions.rule((first, second))


def _by_vector(node: Node, context: Context) -> Rule:
    """``a b k, k -> a b`` or ``k, a k b -> a b``"""
    first, second = matrix_operands(node)
    ends_in_vector = len(input_shape(node, second)) == 1
    index, other = (first, second) if ends_in_vector else (second, first)
    data, from_end = whole(node.input(index)), 1 if ends_in_vector else 2
    k = len(data.letters) - from_end
    if k < 0 or EMPTY in data.shape:
        raise Unknown("an operand is empty or a scalar")

    def lies(place: int) -> Callable[[Arrangement], bool]:
        return lambda a: a.position(k) == len(a.axes) - place

    forms = [Form(with_attributes(node), lies(from_end))]
    if node.op == "MatMul":
        swapped = [itself(node, {0: In(1), 1: In(0)})]
        forms.append(Form(lambda _: swapped, lies(3 - from_end), rewrite="swap-matmul"))
    inputs = {index: data, other: vector(node.input(other), k)}
    outputs = outputs_like(node, [letter for letter in data.letters if letter != k])
    return axiswise(context, inputs, outputs, *forms, kinds={k: Kind.ONE_AXIS})


def gemm(node: Node, context: Context) -> Rule:
    """``m k, k n, m n -> m n``, with either factor perhaps transposed."""
    m, k, n = 0, 1, 2
    operands = [
        whole(node.input(0), [k, m] if node.attribute("transA", 0) else [m, k]),
        whole(node.input(1), [n, k] if node.attribute("transB", 0) else [k, n]),
    ]
    if node.input(2):
        addend = aligned(node.input(2), 2)
        operands.append(addend._replace(letters=(m, n)[2 - len(addend.letters) :]))
    inputs = tuple(range(len(operands)))
    operands.append(whole(node.output(0), [m, n]))
    return Suggestions(node, context, operands, m, k, n).rule(inputs)


class Suggestions:
    """Gathers what the neighbours suggest for each part of a product, and pairs the parts up.

    No one operand has all the letters, so none can propose a whole choice.
    """

    def __init__(
        self,
        node: Node,
        context: Context,
        operands: Sequence[Operand],
        m: int,
        k: int,
        n: int,
        per_column: bool = False,
    ) -> None:
        """`operands` are the two factors, the addend if any, and the result."""
        if any(EMPTY in operand.shape for operand in operands):
            raise Unknown("an operand is empty")
        fitted = tuple(Operand(letters, shape, Fit.BROADCAST) for letters, shape, _ in operands)
        gains = ["alpha", "beta"] if len(operands) == 4 else ["alpha"]
        kinds = (k, Kind.ONE_AXIS), (n, Kind.WHOLE if per_column else Kind.FREE)
        self.node, self.k = node, k
        self.product = MatrixProduct(
            signature(fitted, kinds, frozenset([n])),
            node.op,
            m,
            n,
            operand(node, 0).dtype,
            weighted=is_constant(node.input(matrix_operands(node)[1])),
            scaled=any(node.attribute(name, 1.0) != 1 for name in gains),
            context=context,
        )
        a, b, result = (operands[port].letters for port in (A, B, RESULT))
        # Ordered sets, one for each field of Parts.
        self.results: dict[Axes, None] = {tuple((Piece(letter),) for letter in result): None}
        self.inners: dict[Axis, None] = {(Piece(k),): None}
        self.inner_first = {a.index(k) < a.index(m): None}, {b.index(k) < b.index(n): None}
        self.done: set[Parts] = set()

    def rule(self, inputs: tuple[int, ...]) -> Rule:
        return Rule(inputs, (0,), (self.propose,), self.product.signature)

    def propose(self, port: int, layout: Layout) -> Iterator[Choice]:
        axes = self.product.signature.pieces(port, layout)
        if axes is None or (port == ADDEND and self.product.adds):
            return
        if port in (A, B):
            self._learn(port, axes)
        else:
            self.results[tuple(axes)] = None
        combinations = itertools.product(self.results, self.inners, *self.inner_first)
        for parts in itertools.starmap(Parts, combinations):
            if parts not in self.done:
                self.done.add(parts)
                for way in product_forms(self.product, parts):
                    yield Choice(way.layouts, partial(self._recipe, way), way.traits)

    def _learn(self, port: int, axes: list[Axis]) -> None:
        """Notes what a factor's layout suggests. Letters of the other factor take k's place."""
        product = self.product
        at = next((i for i, axis in enumerate(axes) if axis and axis[0].letter == self.k), None)
        if at is None:
            return
        self.inners[axes[at]] = None
        before, after = axes[:at], axes[at + 1 :]
        is_matrix = not (any(before) and any(after))
        if is_matrix or (port == A and "swap-matmul" not in product.context.rewrites):
            # With no swap to be had, Gemm is the one way to read a factor whose k is not last.
            self.inner_first[port][any(after)] = None
        if port == B and SHARED not in map(product.role, before + after):
            if is_matrix and product.op != "Conv":
                rows = [a for a in next(iter(self.results)) if product.role(a) is not RIGHT]
                self.results[(*rows, *filter(None, before + after))] = None
            return
        role, matrix = (RIGHT, product.n) if port == A else (LEFT, product.m)
        own: list[Axis] = [(Piece(letter),) for letter in product.signature.letters]
        own = [axis for axis in own if product.role(axis) is role]
        inner = [axis for axis in own if axis[0].letter == matrix] or [()]
        outer = [axis for axis in own if axis[0].letter != matrix]
        self.results[(*outer, *before, *inner, *after)] = None
        if not any(before):  # Gemm reads it transposed
            self.results[(*outer, *after, *inner)] = None

    def _recipe(self, way: ProductForm) -> Recipe:
        node, product = self.node, self.product
        factors: list[Argument] = [In(1), In(0)] if way.swapped else [In(0), In(1)]
        if not product.is_float or way.op == node.op != "Conv":
            return [itself(node, dict(enumerate(factors)) if way.swapped else {}, way.attributes)]
        if way.adds_after:
            addition = Step("Add", ["product", In(2)], [Out(0)])
            return [Step(way.op, factors, ["product"], way.attributes), addition]
        if product.adds:
            factors.append(In(2))
        elif way.op == "Gemm" and node.opset < 11:  # the addend was not yet optional
            factors.append(np.zeros(1, helper.tensor_dtype_to_np_dtype(product.dtype)))
        return [Step(way.op, factors, [Out(0)], way.attributes)]

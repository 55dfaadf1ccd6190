"""Turns the layouts that a matrix product's neighbours have into candidates for it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, operand
from layoutopt.ir.orders import EMPTY, Layout
from layoutopt.ops.matmul_forms import (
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
from layoutopt.ops.registry import is_constant, weight_index
from layoutopt.rules.labels import Axes, Axis, Fit, Kind, Operand, Piece, signature
from layoutopt.rules.rule import Argument, Candidate, Context, In, Out, Recipe, Rule, Step, itself


class Suggestions:
    """Gathers what the neighbours suggest for each part of a product, and pairs the parts up.

    No one operand has all the labels, so none can propose a whole candidate.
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
        fitted = tuple(Operand(labels, shape, Fit.BROADCAST) for labels, shape, _ in operands)
        gains = ["alpha", "beta"] if len(operands) == 4 else ["alpha"]
        kinds = (k, Kind.ONE_AXIS), (n, Kind.WHOLE if per_column else Kind.FREE)
        self.node, self.k = node, k
        self.product = MatrixProduct(
            signature(fitted, kinds, frozenset([n])),
            node.op,
            m,
            n,
            operand(node, 0).dtype,
            weighted=is_constant(weight := node.input(weight_index(node))),
            captured=bool(weight and weight.outer),
            scaled=any(node.attribute(name, 1.0) != 1 for name in gains),
            context=context,
        )
        a, b, result = (operands[port].labels for port in (A, B, RESULT))
        # Ordered sets, one for each field of Parts.
        self.results: dict[Axes, None] = {tuple((Piece(label),) for label in result): None}
        self.inners: dict[Axis, None] = {(Piece(k),): None}
        self.inner_first = {a.index(k) < a.index(m): None}, {b.index(k) < b.index(n): None}
        self.suggested: list[dict[Any, None]] = [self.results, self.inners, *self.inner_first]
        self.done: set[tuple[int, ...]] = set()
        """The combinations that were offered, by position in those sets."""

    def rule(self, inputs: tuple[int, ...]) -> Rule:
        return Rule(inputs, (0,), (self.propose,), self.product.signature)

    def propose(self, port: int, layout: Layout) -> Iterator[Candidate]:
        axes = self.product.signature.pieces(port, layout)
        if axes is None or (port == ADDEND and self.product.adds):
            return
        if port in (A, B):
            self._learn(port, axes)
        else:
            self.results[tuple(axes)] = None
        if math.prod(map(len, self.suggested)) == len(self.done):
            return
        results, inners, a_firsts, b_firsts = map(list, self.suggested)
        picks = itertools.product(*map(range, map(len, self.suggested)))
        for pick in itertools.filterfalse(self.done.__contains__, picks):
            self.done.add(pick)
            parts = Parts(results[pick[0]], inners[pick[1]], a_firsts[pick[2]], b_firsts[pick[3]])
            for way in product_forms(self.product, parts):
                yield Candidate(way.layouts, partial(self._recipe, way), way.traits)

    def _learn(self, port: int, axes: list[Axis]) -> None:
        """Notes what a factor's layout suggests. Labels of the other factor take k's place."""
        product = self.product
        at = next((i for i, axis in enumerate(axes) if axis and axis[0].label == self.k), None)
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
        own: list[Axis] = [(Piece(label),) for label in product.signature.labels]
        own = [axis for axis in own if product.role(axis) is role]
        inner = [axis for axis in own if axis[0].label == matrix] or [()]
        outer = [axis for axis in own if axis[0].label != matrix]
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

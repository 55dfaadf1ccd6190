"""Rules for matrix products: ``b m k, b k n -> b m n``.

MatMul, Gemm and a 1x1 Conv are all this one product. They differ in the layouts that they run in:

    MatMul    ... m k,  ... k n  ->  ... m n      or, with its operands swapped,  ... n m
    Gemm      m k or k m,  k n or n k  ->  m n    or, swapped,  n m
    Conv      m k m...,  n k 1...  ->  m n m...

A letter is *left* if only the first operand has it, *right* if only the second, else *shared*.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from layoutopt.graph.dims import numel
from layoutopt.graph.ir import Node
from layoutopt.graph.operands import Unknown, input_shape, matrix_operands, operand
from layoutopt.orders import EMPTY, Layout
from layoutopt.rules.axiswise import aligned, whole
from layoutopt.rules.letters import Axes, Axis, Fit, Kind, Operand, Piece, signature
from layoutopt.rules.model import (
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

LEFT, RIGHT, SHARED, UNIT = "left", "right", "shared", "unit"
_ROLES = {(True, False): LEFT, (False, True): RIGHT, (True, True): SHARED, (False, False): UNIT}
_CONV_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
_GEMM_TYPES = (*_CONV_TYPES, TensorProto.DOUBLE)
_A, _B, _ADDEND, _RESULT = 0, 1, 2, -1


def matmul(node: Node, context: Context) -> Rule:
    first, second = matrix_operands(node)
    a, b = input_shape(node, first), input_shape(node, second)
    if min(len(a), len(b)) < 2:
        raise Unknown("an operand is a vector")
    for index, value in enumerate(node.inputs):
        if value and index not in (first, second) and numel(input_shape(node, index)) != 1:
            raise Unknown("its scales or zero points are per row or per column")
    batch = max(len(a), len(b)) - 2
    m, k, n = batch, batch + 1, batch + 2
    operands = [
        whole(node.input(first), [*range(batch + 2 - len(a), batch), m, k]),
        whole(node.input(second), [*range(batch + 2 - len(b), batch), k, n]),
        whole(node.output(0), [*range(batch), m, n]),
    ]
    return Rule((first, second), (0,), (Product(node, context, operands, m, k, n).propose,))


def gemm(node: Node, context: Context) -> Rule:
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
    return Rule(inputs, (0,), (Product(node, context, operands, m, k, n).propose,))


class Product:
    """Gathers what the neighbours suggest for each part of a product, and pairs the parts up."""

    def __init__(
        self, node: Node, context: Context, operands: Sequence[Operand], m: int, k: int, n: int
    ) -> None:
        """`operands` are the two factors, the addend if any, and the result."""
        if any(EMPTY in operand.shape for operand in operands):
            raise Unknown("an operand is empty")
        self.node, self.context, self.m, self.k, self.n = node, context, m, k, n
        self.adds = len(operands) == 4
        fitted = tuple(operand._replace(fit=Fit.BROADCAST) for operand in operands)
        self.signature = signature(fitted, ((k, Kind.ONE_AXIS),), frozenset([n]))
        self.dtype = operand(node, 0).dtype
        self.constant = is_constant(node.input(matrix_operands(node)[1]))
        self.plain = node.attribute("alpha", 1.0) == 1 and (
            not self.adds or node.attribute("beta", 1.0) == 1
        )
        a, b, result = operands[_A], operands[_B], operands[_RESULT]
        # Each is an ordered set: the result's axes, the inner axis, and whether k comes first.
        self.results = {tuple((Piece(letter),) for letter in result.letters): None}
        self.inners: dict[Axis, None] = {(Piece(k),): None}
        self.a_flips = {a.letters.index(k) < a.letters.index(m): None}
        self.b_flips = {b.letters.index(k) < b.letters.index(n): None}
        self.done: set[tuple[Axes, Axis, bool, bool]] = set()

    def propose(self, port: int, layout: Layout) -> Iterator[Choice]:
        if port == _ADDEND and self.adds:
            return
        axes = self.signature.pieces(port, layout)
        if axes is None:
            return
        if port not in (_A, _B):
            self.results[tuple(axes)] = None
        elif not self._learn(port, axes):
            return
        for parts in product(self.results, self.inners, self.a_flips, self.b_flips):
            if parts not in self.done:
                self.done.add(parts)
                yield from self._choices(*parts)

    def _learn(self, port: int, axes: list[Axis]) -> bool:
        """Notes what a factor's layout suggests. Letters of the other factor take k's place."""
        at = next((i for i, axis in enumerate(axes) if axis and axis[0].letter == self.k), None)
        if at is None:
            return False
        self.inners[axes[at]] = None
        before, after = axes[:at], axes[at + 1 :]
        (self.a_flips if port == _A else self.b_flips)[any(after)] = None
        if port == _B and not any(self._role(axis) == SHARED for axis in before + after):
            result = next(iter(self.results))
            others = [axis for axis in result if self._role(axis) != RIGHT]
            if self.node.op != "Conv" and not (any(before) and any(after)):
                self.results[(*others, *filter(None, before + after))] = None
            return True
        role, matrix = (RIGHT, self.n) if port == _A else (LEFT, self.m)
        own = [(Piece(letter),) for letter in self.signature.letters if letter != self.k]
        own = [axis for axis in own if self._role(axis) == role]
        inner = [axis for axis in own if axis[0].letter == matrix] or [()]
        outer = [axis for axis in own if axis[0].letter != matrix]
        self.results[(*outer, *before, *inner, *after)] = None
        if not any(before):  # Gemm reads it transposed
            self.results[(*outer, *after, *inner)] = None
        return True

    def _role(self, axis: Axis) -> str:
        if not axis:
            return UNIT
        in_a, in_b = self.signature.presence[axis[0].letter][:2]
        return _ROLES[in_a, in_b]

    def _choices(self, result: Axes, inner: Axis, a_flip: bool, b_flip: bool) -> Iterator[Choice]:
        options = [self._gemm(result, inner, a_flip, b_flip, swap) for swap in (False, True)]
        if self.plain:
            options += [self._matmul(result, inner, swap) for swap in (False, True)]
            options.append(self._conv(result, inner))
        for choice in options:
            if choice and self.context.rewrites.issuperset(choice.rewrites):
                yield choice

    def _take(self, axes: list[Axis], role: str, most: int | None = None) -> Axis:
        """Removes the trailing axes that have `role`, and merges them into one."""
        taken: list[Axis] = []
        while axes and self._role(axes[-1]) in (role, UNIT) and len(taken) != most:
            if self._role(axes[-1]) == UNIT and not any(self._role(a) == role for a in axes):
                break
            axis = axes.pop()
            taken += [axis] if self._role(axis) == role else []
        if not taken and axes and self._role(axes[-1]) == UNIT:
            axes.pop()
        return tuple(piece for axis in reversed(taken) for piece in axis)

    def _matmul(self, result: Axes, inner: Axis, swap: bool) -> Choice | None:
        if swap and self.node.op not in ("MatMul", "Gemm", "Conv"):
            return None
        lead, roles = list(result), set(map(self._role, result))
        if swap:
            left, right = self._take(lead, LEFT), self._take(lead, RIGHT)
        else:
            right = self._take(lead, RIGHT)
            stacked = {RIGHT, SHARED} & set(map(self._role, lead))
            left = self._take(lead, LEFT, None if stacked else 1)
        rewrites = ["swap-matmul"] * swap
        spilled = {p.letter for axis in lead if self._role(axis) != UNIT for p in axis}
        if (LEFT in roles and not left) or (RIGHT in roles and not right):
            if self._role((Piece(self.m),)) == LEFT and not left:
                return None  # a stack of vector products, which is no way to multiply matrices
            if self._role((Piece(self.n),)) == RIGHT and not right:
                return None
        if self.m in spilled and SHARED in roles:
            return None
        if self.n in spilled:
            if SHARED in roles or not self.constant or self.node.op == "QLinearMatMul":
                return None
            rewrites.append("fold-heads")
        rows, columns = ((right, inner), (inner, left)) if swap else ((left, inner), (inner, right))
        a, b = (columns, rows) if swap else (rows, columns)
        layouts = self._layouts([*lead, *a], [*lead, *b], [*lead, rows[0], columns[1]])
        penalty = 2 * swap + len(rewrites)
        return self._choice("MatMul", layouts, swap, {}, rewrites, penalty)

    def _gemm(
        self, result: Axes, inner: Axis, a_flip: bool, b_flip: bool, swap: bool
    ) -> Choice | None:
        if self.node.op not in ("MatMul", "Gemm", "Conv") or (
            self.dtype not in _GEMM_TYPES and self.node.op != "Gemm"
        ):
            return None
        if self.node.op != "Gemm" and (a_flip, b_flip) == (swap, not swap):
            return None  # MatMul does that
        lead = list(result)
        columns, rows = (
            self._take(lead, LEFT if swap else RIGHT),
            self._take(lead, RIGHT if swap else LEFT),
        )
        if any(self._role(axis) != UNIT for axis in lead):
            return None
        left, right = (columns, rows) if swap else (rows, columns)
        a = [inner, left] if a_flip else [left, inner]
        b = [inner, right] if b_flip else [right, inner]
        flags = (b_flip, not a_flip) if swap else (a_flip, not b_flip)
        attributes = {"transA": int(flags[0]), "transB": int(flags[1])}
        layouts = self._layouts(a, b, [rows, columns])
        rewrites = ["swap-matmul"] * (swap and (self.node.op != "Gemm" or self.constant))
        return self._choice("Gemm", layouts, swap, attributes, rewrites, 3 * len(rewrites))

    def _conv(self, result: Axes, inner: Axis) -> Choice | None:
        fits = self.constant and self.node.op in ("MatMul", "Gemm") and self.dtype in _CONV_TYPES
        if not fits and self.node.op != "Conv":
            return None
        lead, spatial = list(result), list[Axis]()
        while lead and self._role(lead[-1]) in (LEFT, UNIT):
            spatial.insert(0, lead.pop())
        channels, batch = self._take(lead, RIGHT), self._take(lead, LEFT)
        if not channels or not any(spatial) or any(self._role(axis) != UNIT for axis in lead):
            return None
        if len(spatial) > 3:
            spatial = [tuple(piece for axis in spatial for piece in axis)]
        a, b = [batch, inner, *spatial], [channels, inner, *[()] * len(spatial)]
        layouts = self._layouts(a, b, [batch, channels, *spatial], b_rank=len(b))
        bias = (
            self.adds
            and not any(
                self.signature.presence[letter][_ADDEND]
                for letter in self.signature.letters
                if letter != self.n
            )
            and self.signature.presence[self.n][_ADDEND]
        )
        if layouts and bias:
            vector = self.signature.layout(_ADDEND, [channels], 1)
            layouts = vector and (*layouts[:2], vector, layouts[_RESULT])
        attributes: dict[str, Any] = {"kernel_shape": [1] * len(spatial)}
        penalty = 0 if self.node.op == "Conv" else 1 + (len(spatial) != 2)
        return self._choice("Conv", layouts, False, attributes, [], penalty, bias)

    def _layouts(
        self, a: list[Axis], b: list[Axis], result: list[Axis], b_rank: int = 2
    ) -> tuple[Layout, ...] | None:
        layout = self.signature.layout
        layouts = [layout(_A, a, len(a)), layout(_B, b, b_rank)]
        layouts += [layout(_ADDEND, result, 1)] * self.adds + [layout(_RESULT, result, len(result))]
        return None if None in layouts else tuple(filter(None, layouts))

    def _choice(
        self,
        op: str,
        layouts: tuple[Layout, ...] | None,
        swap: bool,
        attributes: dict[str, Any],
        rewrites: list[str],
        penalty: int,
        takes_addend: bool = False,
    ) -> Choice | None:
        if layouts is None:
            return None
        was = self.node.op if self.node.op in ("Gemm", "Conv") else "MatMul"
        if "Conv" in (op, was) and op != was:
            rewrites = [*rewrites, "matmul-to-conv" if op == "Conv" else "conv-to-matmul"]
        splits_addend = self.adds and op != "Gemm" and not takes_addend
        if splits_addend and self.context.one_node:
            return None
        penalty += (op != was) + splits_addend
        recipe = partial(self._recipe, op, was, swap, attributes, splits_addend)
        return Choice(layouts, recipe, tuple(rewrites), penalty)

    def _recipe(
        self, op: str, was: str, swap: bool, attributes: dict[str, Any], splits_addend: bool
    ) -> Recipe:
        factors: list[Argument] = [In(1), In(0)] if swap else [In(0), In(1)]
        if op == was != "Conv":
            return [itself(self.node, dict(enumerate(factors)) if swap else {}, attributes)]
        if splits_addend:
            return [
                Step(op, factors, ["product"], attributes),
                Step("Add", ["product", In(2)], [Out(0)]),
            ]
        if self.adds:
            factors.append(In(2))
        elif op == "Gemm" and self.node.opset < 11:  # the addend was not yet optional
            factors.append(np.zeros(1, helper.tensor_dtype_to_np_dtype(self.dtype)))
        return [Step(op, factors, [Out(0)], attributes)]

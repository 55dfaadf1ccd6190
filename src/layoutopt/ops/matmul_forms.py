"""The ways to write one matrix product, ``b m k, b k n -> b m n``, and the layouts of each.

    MatMul    ... m k,  ... k n  ->  ... m n      or, with its operands swapped,  ... n m
    Gemm      m k or k m,  k n or n k  ->  m n    or, swapped,  n m
    Conv      m k m...,  n k 1...  ->  m n m...

A label is *left* if only the first factor has it, *right* if only the second, else *shared*.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from layoutopt.ir.dims import nominal, numel, static, zero_factors
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, operand
from layoutopt.ir.orders import EMPTY, Layout
from layoutopt.ops.registry import is_constant, weight_index
from layoutopt.rules.labels import Axes, Axis, Fit, Kind, Operand, Piece, Signature, signature
from layoutopt.rules.rule import Argument, Candidate, Context, In, Out, Recipe, Rule, Step, itself
from layoutopt.rules.traits import LARGE_BYTES, REWRITES, Traits

A, B, ADDEND, RESULT = 0, 1, 2, -1
"""The ports of a product. It may have no addend."""

_CONV_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
_GEMM_TYPES = (*_CONV_TYPES, TensorProto.DOUBLE)
_CHANGES: dict[tuple[str, str], Traits] = {
    ("MatMul", "Gemm"): ("matmul-as-gemm",),
    ("Gemm", "MatMul"): ("gemm-as-matmul",),
    ("MatMul", "Conv"): ("matmul-to-conv",),
    ("Gemm", "Conv"): ("matmul-to-conv",),
    ("Conv", "MatMul"): ("conv-to-matmul",),
    ("Conv", "Gemm"): ("conv-to-matmul",),
}


class Role(Enum):
    """Whether the first and the second factor have a label."""

    LEFT = True, False
    RIGHT = False, True
    SHARED = True, True
    UNIT = False, False


LEFT, RIGHT, SHARED, UNIT = Role
_ROLES: dict[tuple[bool, ...], Role] = {role.value: role for role in Role}


class Parts(NamedTuple):
    """What a candidate asks for."""

    result: Axes
    inner: Axis
    a_inner_first: bool
    b_inner_first: bool


class ProductForm(NamedTuple):
    op: str
    layouts: tuple[Layout, ...]
    swapped: bool
    attributes: dict[str, Any]
    adds_after: bool
    """The addend needs an Add of its own."""
    traits: Traits


class MatrixProduct(NamedTuple):
    """All that the product_forms of a product depend on."""

    signature: Signature
    op: str
    m: int
    n: int
    dtype: int
    captured: bool
    """Its second factor belongs to an enclosing scope, where it keeps its rank."""
    weighted: bool
    """The second factor is a constant."""
    scaled: bool
    """It has an alpha or a beta, which only Gemm can apply."""
    context: Context

    @property
    def adds(self) -> bool:
        return len(self.signature.operands) == 4

    @property
    def is_float(self) -> bool:
        """It is not one of the integer MatMuls, which have only their own form."""
        return self.op in ("Conv", "Gemm", "MatMul")

    def role(self, axis: Axis) -> Role:
        return _ROLES[self.signature.presence[axis[0].label][:2]] if axis else UNIT

    def take(self, axes: list[Axis], role: Role, most: int | None = None) -> Axis:
        """Removes the trailing axes that have `role`, and merges them into one."""
        taken: list[Axis] = []
        while axes and len(taken) != most and (last := self.role(axes[-1])) in (role, UNIT):
            if last is UNIT and role not in map(self.role, axes):
                break
            axis = axes.pop()
            taken += [axis] if last is role else []
        if not taken and axes and self.role(axes[-1]) is UNIT:
            axes.pop()
        return _merged(taken[::-1])

    def is_blank(self, axes: list[Axis]) -> bool:
        return all(self.role(axis) is UNIT for axis in axes)

    def form(
        self,
        op: str,
        axes: tuple[list[Axis], list[Axis], list[Axis]],
        attributes: dict[str, Any],
        traits: Traits,
        swapped: bool = False,
        bias: Axis | None = None,
    ) -> ProductForm | None:
        """`axes` are those of the two factors and the result. A `bias` is the addend's axis."""
        was = self.op if self.is_float else "MatMul"
        if op != was and self.context.same_op:
            return None
        traits += ("weight-on-left",) * (swapped and self.weighted)
        traits += _CHANGES.get((was, op), ())
        adds_after = self.adds and op != "Gemm" and bias is None
        rewrites = REWRITES.keys() & traits
        if not self.context.rewrites.issuperset(rewrites) or (adds_after and self.context.one_node):
            return None
        (a, b, result), layout = axes, self.signature.layout
        layouts = [layout(A, a, len(a)), layout(B, b, len(b) if op == "Conv" else 2)]
        if self.adds:
            layouts.append(layout(ADDEND, result if bias is None else [bias], 1))
        layouts.append(layout(RESULT, result, len(result)))
        if None in layouts:
            return None
        traits += ("separate-bias",) * adds_after
        known = tuple(filter(None, layouts))
        return ProductForm(op, known, swapped, attributes, adds_after, traits)


@lru_cache(maxsize=1 << 12)
def product_forms(product: MatrixProduct, parts: Parts) -> tuple[ProductForm, ...]:
    """Every allowed way to write `product` that gives `parts`."""
    found = [_gemm(product, parts, swapped) for swapped in (False, True)]
    if not product.scaled:
        found.append(_matmul(product, parts, swapped=False))
        if product.is_float and product.context.rewrites:
            found += [_matmul(product, parts, swapped=True), _conv(product, parts)]
    return tuple(filter(None, found))


def _merged(axes: list[Axis]) -> Axis:
    return tuple(piece for axis in axes for piece in axis)


def _matmul(product: MatrixProduct, parts: Parts, swapped: bool) -> ProductForm | None:
    lead, inner = list(parts.result), parts.inner
    shares = SHARED in map(product.role, lead)
    if swapped:
        left, right = product.take(lead, LEFT), product.take(lead, RIGHT)
    else:
        right = product.take(lead, RIGHT)
        stacked = shares or RIGHT in map(product.role, lead)
        left = product.take(lead, LEFT, None if stacked else 1)
    for label, axis in ((product.m, left), (product.n, right)):
        if not axis and product.role((Piece(label),)) is not UNIT:
            return None  # a stack of vector products, which is no way to multiply matrices
    spilled = {piece.label for axis in lead if product.role(axis) is not UNIT for piece in axis}
    if shares and not spilled.isdisjoint((product.m, product.n)):
        return None
    rewrites = ("swap-matmul",) * swapped
    if product.n in spilled:
        if product.captured or not (product.weighted and product.is_float):
            return None
        rewrites += ("fold-heads",)
    if swapped:
        axes = [*lead, inner, left], [*lead, right, inner], [*lead, right, left]
    else:
        axes = [*lead, left, inner], [*lead, inner, right], [*lead, left, right]
    return product.form("MatMul", axes, {}, rewrites, swapped)


def _gemm(product: MatrixProduct, parts: Parts, swapped: bool) -> ProductForm | None:
    result, inner, a_first, b_first = parts
    if product.op != "Gemm":
        like_matmul = (a_first, b_first) == (swapped, not swapped)
        if like_matmul or not product.is_float or product.dtype not in _GEMM_TYPES:
            return None
    lead = list(result)
    columns = product.take(lead, LEFT if swapped else RIGHT)
    rows = product.take(lead, RIGHT if swapped else LEFT)
    if not product.is_blank(lead):
        return None
    left, right = (columns, rows) if swapped else (rows, columns)
    a = [inner, left] if a_first else [left, inner]
    b = [inner, right] if b_first else [right, inner]
    first, second = (b_first, a_first) if swapped else (a_first, b_first)
    attributes = {"transA": int(first), "transB": int(not second)}
    # Runtimes pack a constant second factor once, and lose that if it comes first.
    traits = ("swap-matmul",) * (swapped and (product.op != "Gemm" or product.weighted))
    axes = a, b, [rows, columns]
    was_transposed = product.op == "Gemm" and product.signature.operands[A].labels[0] != product.m
    traits += ("gemm-transposes-first",) * (
        first and product.weighted and not (swapped or was_transposed)
    )
    traits += ("biased-gemm-swapped",) * (swapped and product.weighted and product.adds)
    traits += ("batched-matmul-as-gemm",) * _is_batched(product)
    sizes = product.signature.sizes[RESULT]
    if product.op == "Conv" and sum(static([sizes[piece.label]]) is None for piece in left) > 1:
        traits += ("gemm-merges-dynamic-axes",)
    return product.form("Gemm", axes, attributes, traits, swapped)


def _is_batched(product: MatrixProduct) -> bool:
    """Whether it is a MatMul with batch axes, of two activations or of large data."""
    if product.op != "MatMul" or len(product.signature.labels) == 3:
        return False
    elements = nominal(numel(product.signature.operands[A].shape))
    return not product.weighted or 4 * elements >= LARGE_BYTES


def _conv(product: MatrixProduct, parts: Parts) -> ProductForm | None:
    has_kernel = product.weighted and not product.captured and product.dtype in _CONV_TYPES
    if product.op != "Conv" and not has_kernel:
        return None
    lead, spatial = list(parts.result), list[Axis]()
    while lead and product.role(lead[-1]) in (LEFT, UNIT):
        spatial.insert(0, lead.pop())
    filters, batch = product.take(lead, RIGHT), product.take(lead, LEFT)
    if not filters or product.is_blank(spatial) or not product.is_blank(lead):
        return None
    image = [product.signature.sizes[A].get(piece.label, 1) for piece in _merged(spatial)]
    if any(map(zero_factors, image)):
        return None  # a Conv takes an empty batch, but no empty image
    if len(spatial) > 3:
        spatial = [_merged(spatial)]
    axes = (
        [batch, parts.inner, *spatial],
        [filters, parts.inner, *[()] * len(spatial)],
        [batch, filters, *spatial],
    )
    presence = product.signature.presence
    is_bias = product.adds and [k for k in presence if presence[k][ADDEND]] == [product.n]
    traits = ("conv-not-2d",) * (product.op != "Conv" and len(spatial) != 2)
    attributes = {"kernel_shape": [1] * len(spatial)}
    return product.form("Conv", axes, attributes, traits, bias=filters if is_bias else None)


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
        # On x64 without VNNI, sums of neighbouring products of these saturate, so order matters.
        types = tuple(operand(node, index).dtype for index in (0, weight_index(node)))
        inner = Kind.WHOLE if types == (TensorProto.UINT8, TensorProto.INT8) else Kind.ONE_AXIS
        kinds = (k, inner), (n, Kind.WHOLE if per_column else Kind.FREE)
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

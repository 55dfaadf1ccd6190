"""Works out what a piece of a graph computes from one tensor, in terms of that tensor's moments.

Exporters write a norm in many ways. All come to the same polynomial in ``x``, its mean ``m``, its
variance ``v``, and the root ``s`` of the variance plus an epsilon.
"""

from itertools import product

import numpy as np
from onnx import numpy_helper

from layoutopt.files.payload import Array
from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, input_shape
from layoutopt.ops.constants import contents, has_contents
from layoutopt.ops.reductions import reduced_axes
from layoutopt.ops.registry import OPS
from layoutopt.patterns.matching import Site

Monomial = tuple[int, int, int, int]
"""The powers of x, m, v and s."""
Polynomial = dict[Monomial, Array]
"""Each coefficient broadcasts against x."""

ONE, X, MEAN, VARIANCE, ROOT = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)
_MOST_NODES = 96


class Moments:
    """Each method raises `Unknown` where it cannot tell."""

    def __init__(self, x: Value, site: Site) -> None:
        self.x, self.site, self.shape = x, site, x.shape or ()
        self.axes: tuple[int, ...] | None = None
        """Those over which the moments are taken, once a reduction has shown them."""
        self.epsilon: float | None = None
        self.is_rms = False
        """Whether a root was taken of the mean square plus a number."""
        self.nodes: list[Node] = []
        self._known: dict[Value, Polynomial] = {x: {X: np.ones(())}}

    def of(self, value: Value) -> Polynomial:
        if value not in self._known:
            node = value.producer
            if has_contents(value):
                found = {ONE: contents(value).astype(np.float64)}
                if not np.isfinite(found[ONE]).all():
                    raise Unknown("it holds an infinity or a NaN")
            elif node is None or len(self.nodes) > _MOST_NODES or not self.site.may_change(node):
                raise Unknown("it is no part of a norm")
            else:
                self.nodes.append(node)
                found = self._evaluate(node)
            terms = ((key, _compact(factor)) for key, factor in found.items() if np.any(factor))
            self._known[value] = {key: _as_mean(key, factor) for key, factor in terms}
        return self._known[value]

    def _evaluate(self, node: Node) -> Polynomial:
        op, reads = node.op, node.reads()
        if op == "ConstantOfShape":
            fill = node.attribute("value")
            number = 0 if fill is None else numpy_helper.to_array(fill).item()
            return {ONE: np.array(number, np.float64)}
        if op == "Where":  # as in TensorFlow's division that avoids a NaN
            return self.of(reads[1 if self._number(reads[0]) else 2])
        if op in ("Equal", "Greater"):
            left, right = map(self._number, reads)
            return {ONE: np.array(float(left == right if op == "Equal" else left > right))}
        if OPS[op].reshapes and op != "Identity":
            return {ONE: np.array(self._number(reads[0]))}
        if op not in _OPS:
            raise Unknown("it is no part of a norm")
        first = self.of(reads[0])
        if op in _REDUCTIONS:
            return self._reduced(node, first)
        if op in ("Add", "Sub"):
            sign = {ONE: np.array(1.0 if op == "Add" else -1.0)}
            return _sum(first, _product(self.of(reads[1]), sign))
        if op in ("Div", "Mul"):
            second = self.of(reads[1])
            return _product(first, second if op == "Mul" else _inverse(second))
        clamps = op == "Relu" or (op == "Max" and len(reads) == 2 and self._number(reads[1]) == 0)
        if clamps and first.keys() == {VARIANCE} and first[VARIANCE].min() > 0:
            return first
        power = self._number(reads[1]) if op == "Pow" else _POWERS.get(op)
        if power in (0.5, -0.5):
            first = self._root(first)
        if power not in (2, 1, 0.5, -0.5, -1):
            raise Unknown("it is no part of a norm")
        return _product(first, first) if power == 2 else _inverse(first) if power < 0 else first

    def _number(self, value: Value) -> float:
        found = self.of(value)
        if found.keys() - {ONE} or (found and found[ONE].size > 1):
            raise Unknown("it is not one number")
        return float(found[ONE].item()) if found else 0.0

    def _reduced(self, node: Node, terms: Polynomial) -> Polynomial:
        shape, is_pool = input_shape(node), node.op == "GlobalAveragePool"
        axes = tuple(range(2, len(shape)) if is_pool else sorted(reduced_axes(node, len(shape))))
        is_alike = shape == self.shape and self.axes in (None, axes)
        if not is_alike or not node.attribute("keepdims", 1):
            raise Unknown("it is another reduction")
        self.axes = axes
        count = numel(shape[axis] for axis in axes) if node.op == "ReduceSum" else 1
        total: Polynomial = {}
        for (power, *rest), factor in terms.items():
            if power > 2 or factor.size > 1 or not isinstance(count, int):
                raise Unknown("it is no moment")
            moment = [(ONE,), (MEAN,), (VARIANCE, (0, 2, 0, 0))][power]
            others = {(0, rest[0], rest[1], rest[2]): factor * count}
            total = _sum(total, _product(others, {each: np.ones(()) for each in moment}))
        return total

    def _root(self, terms: Polynomial) -> Polynomial:
        self.is_rms = self.is_rms or terms.keys() == {VARIANCE, (0, 2, 0, 0), ONE}
        plain = terms.keys() == {VARIANCE, ONE} and all(each.size == 1 for each in terms.values())
        if not plain or self.epsilon or not is_same(terms[VARIANCE], 1) or terms[ONE] <= 0:
            raise Unknown("it is not the root of the variance")
        self.epsilon = float(terms[ONE].item())
        return {ROOT: np.ones(())}


_POWERS = {"Expand": 1, "Identity": 1, "Reciprocal": -1, "Sqrt": 0.5}
_REDUCTIONS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")
_OPS = {*_POWERS, *_REDUCTIONS, "Add", "Div", "Max", "Mul", "Pow", "Relu", "Sub"}


def is_same(left: Array, right: Array | float) -> bool:
    """Whether two coefficients are equal, but for the rounding of the arithmetic here."""
    return bool(np.allclose(left, right, rtol=1e-14, atol=0))


def _as_mean(key: Monomial, factor: Array) -> Array:
    """A sum times a stored ``1 / n`` is the mean, though float32 has rounded that number."""
    is_moment = key in (MEAN, VARIANCE, (0, 2, 0, 0)) and factor.size == 1
    return np.sign(factor) if is_moment and abs(abs(factor.item()) - 1) <= 2**-23 else factor


def _compact(array: Array) -> Array:
    """With each axis along which it does not vary cut to size 1."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _sum(left: Polynomial, right: Polynomial) -> Polynomial:
    total = dict(left)
    for key, factor in right.items():
        if key in total and is_same(total[key], -factor):
            del total[key]
        else:
            total[key] = total.get(key, 0) + factor
    return total


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    total: Polynomial = {}
    if len(left) * len(right) > 16:
        raise Unknown("it is no part of a norm")
    for (a, p), (b, q) in product(left.items(), right.items()):
        total = _sum(total, {(a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]): p * q})
    return total


def _inverse(terms: Polynomial) -> Polynomial:
    if len(terms) != 1 or any((entry := next(iter(terms.items())))[0][:3]) or not entry[1].all():
        raise Unknown("it divides by more than a number and the root")
    return {(0, 0, 0, -entry[0][3]): 1 / entry[1]}

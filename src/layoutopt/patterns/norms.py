"""A norm that is written as several nodes becomes the op that a target fuses."""

import math
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import numel, static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.names import inverse
from layoutopt.ir.operands import Unknown, shape_of
from layoutopt.ops.registry import is_constant
from layoutopt.patterns.matching import Site, pattern
from layoutopt.patterns.moments import ONE, Moments, is_same
from layoutopt.rules.choices import Argument, Recipe, itself
from layoutopt.rules.decompose import StepWriter
from layoutopt.shapes.values import MAX_STORED_BYTES

_SCALED, _CENTRED = (1, 0, 0, -1), (0, 1, 0, -1)
"""The terms x / s and m / s."""
_MOST_TRIED, _MOST_AFTER = 12, 16


class _Norm(NamedTuple):
    last: Node
    x: Value
    axes: tuple[int, ...]
    epsilon: float
    scale: Array
    bias: Array


@pattern("Sqrt", "fuse-norm")
def _fused(node: Node, site: Site) -> Recipe | None:
    for x in _inputs_to_try(node):
        with suppress(Unknown):
            norm = _norm_of(x, node, site)
            if norm and (recipe := _as_one_op(norm, site)):
                site.others[norm.last] = recipe
                return [itself(node)]  # which nothing reads any more
    return None


def _inputs_to_try(root: Node) -> list[Value]:
    """The inputs of the reductions before a Sqrt, and what those are made of, nearest first."""
    found, pending = dict[Value, None](), deque(root.reads())
    size = max(map(nominal_bytes, root.reads()))
    for _ in range(8 * _MOST_TRIED):
        if not pending or len(found) == _MOST_TRIED:
            break
        value = pending.popleft()
        if not is_constant(value):
            if nominal_bytes(value) > size and static(value.shape) and value.dtype == Types.FLOAT:
                found[value] = None
            pending += value.producer.reads() if value.producer else []
    return list(found)


def _norm_of(x: Value, root: Node, site: Site) -> _Norm | None:
    """The longest run of nodes after `root` that is ``scale * (x - m) / s + bias``."""
    moments, found = Moments(x, site), None
    pending = deque(filter(None, root.outputs))
    moments.of(pending[0])
    for _ in range(_MOST_AFTER):
        if not pending:
            break
        value = pending.popleft()
        with suppress(Unknown):
            terms, node = moments.of(value), value.producer
            is_norm = terms.keys() - {ONE} == {_SCALED, _CENTRED} and value.shape == x.shape
            if (
                is_norm
                and is_same(terms[_SCALED], -terms[_CENTRED])
                and node
                and moments.axes
                and moments.epsilon
            ):
                scale, bias = terms[_SCALED], terms.get(ONE, np.zeros(()))
                if max(scale.size, bias.size) * 4 <= MAX_STORED_BYTES:
                    found = _Norm(node, x, moments.axes, moments.epsilon, scale, bias)
                    site.taken.update(moments.nodes)
            if not is_norm or site.is_private(value):
                pending += [v for reader in site.readers[value] for v in reader.outputs if v]
    return found


def _as_one_op(norm: _Norm, site: Site) -> Recipe | None:
    """A LayerNormalization if only the normalized axes have weights, or else, as for a group norm,
    an InstanceNormalization."""
    shape, writer = shape_of(norm.x), StepWriter(norm.last)
    kept = [axis for axis in range(len(shape)) if axis not in norm.axes]
    scale, bias = (
        each.reshape((1,) * (len(shape) - each.ndim) + each.shape).astype(np.float32)
        for each in (norm.scale, norm.bias)
    )
    is_layer_norm = len(norm.axes) == 1 and all(
        each.shape[axis] == 1 for each in (scale, bias) for axis in kept
    )
    if not kept or (norm.last.opset < 17 if is_layer_norm else len(kept) != 2):
        return None
    perm = (*kept, *sorted(norm.axes, key=lambda axis: axis < kept[-1]))
    moved, stays = tuple(shape[axis] for axis in perm), list(perm) == sorted(perm)
    if not stays and ("layer-norm" if is_layer_norm else "instance-norm") in site.kinds:
        return None  # the planner would decompose it again, to be rid of the Transposes
    data: Argument = (
        norm.x if stays else writer.add("Transpose", norm.x, perm=list(perm), shape=moved)
    )
    if is_layer_norm:
        vectors = (
            np.broadcast_to(each.ravel(), static(moved[-1:]) or ()) for each in (scale, bias)
        )
        data = writer.add("LayerNormalization", data, *vectors, axis=-1, epsilon=norm.epsilon)
    else:
        flat, ones = (*moved[:2], numel(moved[2:])), np.ones(static(moved[1:2]) or (), np.float32)
        data = writer.reshaped(data, moved, flat)
        data = writer.add(
            "InstanceNormalization", data, ones, 0 * ones, epsilon=norm.epsilon, shape=flat
        )
        scale, bias = scale.transpose(perm), bias.transpose(perm)
        image = moved
        if (
            max(map(math.prod, (scale.shape[3:], bias.shape[3:], scale.shape[:1], bias.shape[:1])))
            == 1
            < len(moved) - 3
        ):
            image = (moved[0], moved[1] * moved[2], *moved[3:])  # the groups make up the channels
            full = static((1, *moved[1:3], *[1] * (len(moved) - 3))) or ()
            scale, bias = (
                np.broadcast_to(each, full).reshape(1, -1, *full[3:]) for each in (scale, bias)
            )
        data = writer.add("Mul", writer.reshaped(data, flat, image), scale)
        data = writer.reshaped(writer.add("Add", data, bias, shape=image), image, moved)
    if not stays:
        data = writer.add("Transpose", data, perm=list(inverse(perm)))
    return writer.recipe()

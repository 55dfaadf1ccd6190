"""A norm that is written as several nodes becomes the op that a target fuses."""

import math
from collections import deque
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import numel, static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.names import Perm, inverse
from layoutopt.ir.operands import Unknown, shape_of
from layoutopt.ir.orders import Move
from layoutopt.ops.registry import is_constant
from layoutopt.patterns.matching import Replacement, Site, pattern, require
from layoutopt.patterns.moments import ONE, Moments, is_same
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Recipe, itself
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
def _fused(node: Node, site: Site) -> Replacement | None:
    """It becomes a LayerNormalization if only the normalized axis has weights, or else, as for a
    group norm, an InstanceNormalization."""
    tried = [Moments(x, site) for x in _inputs_to_try(node, site)]
    if not (norm := next(filter(None, (_norm_of(each, node, site) for each in tried)), None)):
        is_rms = any(each.is_rms for each in tried)
        require(not is_rms, "it is an RMS norm, or otherwise unlike a layer or group norm")
        return None

    kept = [axis for axis in range(len(shape_of(norm.x))) if axis not in norm.axes]
    varies = any(each.shape[axis] != 1 for each in (norm.scale, norm.bias) for axis in kept)
    is_layer_norm = len(norm.axes) == 1 and not varies
    require(norm.x.dtype == Types.FLOAT, "its type is not float32")
    require(static(norm.x.shape), "its input has dynamic dims")
    require(kept and (is_layer_norm or len(kept) == 2), "no op normalizes over its axes")
    perm = (*kept, *sorted(norm.axes, key=lambda axis: axis < kept[-1]))
    if ("layer-norm" if is_layer_norm else "instance-norm") in site.stripped.options.rewrites:
        # The planner would decompose it again, to be rid of the Transposes.
        require(list(perm) == sorted(perm), "the fused op would need a Transpose on each side")
    if is_layer_norm:
        require(node.opset >= 17, f"the opset is {node.opset}, and LayerNormalization needs 17")

    fused = partial(_as_one_op, norm, perm, is_layer_norm)
    return {node: lambda: [itself(node)], norm.last: fused}  # nothing reads the Sqrt any more


def _inputs_to_try(root: Node, site: Site) -> list[Value]:
    """The inputs of the reductions before a Sqrt, and what those are made of, nearest first."""
    found, pending = dict[Value, None](), deque(root.reads())
    size = max(map(nominal_bytes, root.reads()))
    for _ in range(8 * _MOST_TRIED):
        if not pending or len(found) == _MOST_TRIED:
            break
        value = pending.popleft()
        if not is_constant(value):
            may_pass = site.is_lenient or (static(value.shape) and value.dtype == Types.FLOAT)
            if may_pass and nominal_bytes(value) > size:
                found[value] = None
            pending += value.producer.reads() if value.producer else []
    return list(found)


def _norm_of(moments: Moments, root: Node, site: Site) -> _Norm | None:
    """The longest run of nodes after `root` that is ``scale * (x - m) / s + bias``."""
    x, found, pending = moments.x, None, deque(filter(None, root.outputs))
    for _ in range(_MOST_AFTER):
        if not pending:
            break
        value = pending.popleft()
        with suppress(Unknown):
            terms, node = moments.of(value), value.producer
            is_norm = terms.keys() - {ONE} == {_SCALED, _CENTRED} and value.shape == x.shape
            is_centred = is_norm and is_same(terms[_SCALED], -terms[_CENTRED])
            if is_centred and node and moments.axes and moments.epsilon:
                factors = terms[_SCALED], terms.get(ONE, np.zeros(()))
                if max(each.size for each in factors) * 4 <= MAX_STORED_BYTES:
                    scale, bias = (np.array(each, ndmin=len(moments.shape)) for each in factors)
                    found = _Norm(node, x, moments.axes, moments.epsilon, scale, bias)
                    site.taken.update(moments.nodes)
            if not is_norm or site.is_private(value):
                pending += [v for reader in site.readers[value] for v in reader.outputs if v]
    return found


def _as_one_op(norm: _Norm, perm: Perm, is_layer_norm: bool) -> Recipe:
    writer = StepWriter(norm.last)
    scale, bias = norm.scale.astype(np.float32), norm.bias.astype(np.float32)
    step = Move(shape_of(norm.x), perm)
    data, moved = writer.moved(norm.x, step.shape, step), step.result
    if is_layer_norm:
        vectors = (np.resize(each, static(moved[-1:]) or ()) for each in (scale, bias))
        data = writer.add("LayerNormalization", data, *vectors, axis=-1, epsilon=norm.epsilon)
    else:
        flat, ones = (*moved[:2], numel(moved[2:])), np.ones(static(moved[1:2]) or (), np.float32)
        data = writer.reshaped(data, moved, flat)
        data = writer.add(
            "InstanceNormalization", data, ones, 0 * ones, epsilon=norm.epsilon, shape=flat
        )
        scale, bias = scale.transpose(perm), bias.transpose(perm)
        outside = (math.prod((len(each), *each.shape[3:])) for each in (scale, bias))
        image = moved
        if len(moved) > 4 and max(outside) == 1:
            image = (moved[0], moved[1] * moved[2], *moved[3:])  # the groups make up the channels
            full = static((1, *moved[1:3], *[1] * (len(moved) - 3))) or ()
            scale, bias = (
                np.broadcast_to(each, full).reshape(1, -1, *full[3:]) for each in (scale, bias)
            )
        data = writer.add("Mul", writer.reshaped(data, flat, image), scale)
        data = writer.reshaped(writer.add("Add", data, bias, shape=image), image, moved)
    writer.moved(data, moved, Move(moved, inverse(perm)))
    return writer.recipe()

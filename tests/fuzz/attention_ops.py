"""Generators for attention: the ops, and the nodes that exporters write in their place."""

from dataclasses import replace
from operator import add, mul

import numpy as np
from onnx import TensorProto as Types

from .builder import each, require, schema_of
from .case import noise
from .generators import generates, phrase
from .operands import (
    cast,
    clipped,
    fitted,
    operand,
    reshape,
    sizes,
    spelled,
    stored,
    transpose,
    with_axes,
    with_dim,
)
from .pointwise_ops import MICROSOFT

_TOKENS_FIRST = (0, 2, 1, 3)


def _heads(b, dtype, shape):
    """``b h t d``, mostly cut from a tensor that has its tokens first."""
    batch, heads, length, depth = shape
    if b.chance(0.25):
        return operand(b, dtype, shape, _TOKENS_FIRST, constant=0.2)
    tokens = operand(b, dtype, (batch, length, each(mul, heads, depth)), range(3), constant=0.05)
    parted = replace(reshape(b, tokens, (batch, length, heads, depth)), home=(0, 1, 2, 3))
    return transpose(b, parted, list(_TOKENS_FIRST))


def _queries(b, x, even=False):
    """`x` if it will do, or else new heads with its dims."""
    dtype = b.pick(*[Types.FLOAT] * 8, Types.FLOAT16)
    if x.rank == 4 and b.chance(0.4) and not (even and x.shape[3] not in (2, 4, 6, 8)):
        require(0 not in x.shape_at(0) and max(x.shape_at(0)) < 10)
        return cast(b, clipped(b, cast(b, x, Types.FLOAT), -2, 2), dtype)
    batch, length = fitted(b, x, None, None).shape
    return _heads(b, dtype, (batch, b.pick(1, 2, 3, 4, 6), length, b.pick(2, 4, 6 if even else 5)))


def _merged(b, y):
    y = replace(y, home=_TOKENS_FIRST)
    if b.chance(0.3):
        return y
    y = transpose(b, y, list(_TOKENS_FIRST))
    return reshape(b, y, (*y.shape[:2], each(mul, *y.shape[2:])))


def _another_length(b):
    size = b.pick(1, 2, 3, 7)
    return (size, size + 2, 1, b.pick(0, size)) if len(b.trials) > 1 and b.chance(0.6) else size


def _mask(b, dtype, shape):
    """One to add to the scores. It often hides a whole row."""
    if b.chance(0.2):
        return operand(b, dtype, shape)
    # In half precision, a score would vanish beside the lowest number in some layouts only.
    lowest = -8.0 if dtype == Types.FLOAT16 else np.finfo(np.float32).min
    fill = b.pick(-np.inf, lowest, lowest, -20.0)
    if all(isinstance(dim, int) for dim in shape) and b.chance(0.4):
        return b.constant(np.where(noise(b.name("mask"), bool, shape), 0, fill), dtype)
    seen = operand(b, Types.BOOL, shape, range(len(shape)), constant=0.1)
    return b.op("Where", seen, b.constant(0, dtype), b.constant(fill, dtype))


def _repeated(b, x, group):
    """Each head several times. On the wrong axis, the whole run of heads is repeated."""
    batch, heads, length, depth = x.shape
    axis = b.pick(2, 2, 2, 2, 1)
    wide = (*x.shape[:axis], 1, *x.shape[axis:])
    y = with_axes(b, "Unsqueeze", x, [axis]) if b.chance(0.7) else reshape(b, x, wide)
    full = with_dim(wide, axis, group)
    y = b.op("Expand", y, sizes(b, full, x), like=replace(x, shape=full))
    return reshape(b, y, (batch, each(mul, heads, group), length, depth))


def _appended(b, x, length):
    past = operand(b, x.dtype, with_dim(x.shape, 2, length), range(4), constant=0.05)
    y = b.op("Concat", *[past, x][:: b.pick(1, 1, 1, 1, -1)], axis=spelled(b, 2, 4))
    b.loose += [replace(y, home=(0, 1, 2, 3))] * b.chance(0.7)
    b.loose += [b.op("Shape", y)] if b.chance(0.15) else []
    return y


def _keys_and_values(b, q, count, length):
    """With `count` heads. They may be appended to a cache, and their heads be repeated."""
    group = b.pick(1, 1, *(size for size in (2, 3) if isinstance(count, int) and not count % size))
    heads = count // group if group > 1 else count
    depths = q.shape[3], b.pick(q.shape[3], q.shape[3], 3)
    lengths, pasts = [length] * 2, [_another_length(b)] * 2 if b.chance(0.35) else []
    if pasts and b.chance(0.1):  # only the sums agree
        lengths[1], pasts[1] = pasts[1], lengths[1]
    pair = [_heads(b, q.dtype, (q.shape[0], heads, *dims)) for dims in zip(lengths, depths)]
    pair = [_appended(b, *both) for both in zip(pair, pasts)] or pair
    return [_repeated(b, tensor, group) for tensor in pair] if group > 1 else pair


def _tokens(b, x):
    return reshape(
        b, transpose(b, x, list(_TOKENS_FIRST)), (*x.shape[0:3:2], each(mul, *x.shape[1::2]))
    )


@generates("Attention")
def attention(b, x, op):
    require(schema := schema_of(op, b.opset))
    q = _queries(b, x)
    batch, heads, length, _ = q.shape
    count = heads if not isinstance(heads, int) or heads % 2 else b.pick(heads, heads // 2)
    k, v = _keys_and_values(b, q, count, b.pick(length, length, _another_length(b)))
    total, pasts, mask, filled = k.shape[2], [None, None], None, None
    if b.chance(0.25):
        earlier = _another_length(b)
        pasts = [operand(b, q.dtype, with_dim(t.shape, 2, earlier), range(4)) for t in (k, v)]
        total = each(add, total, earlier)
    elif b.opset >= 24 and isinstance(batch, int) and b.chance(0.1):
        filled = b.constant([1] * batch, Types.INT64)
    if b.chance(0.5):
        shape = (b.pick(batch, 1), b.pick(heads, 1), length, total)[b.pick(0, 0, 1, 2) :]
        mask = operand(b, Types.BOOL, shape) if b.chance(0.4) else _mask(b, q.dtype, shape)
    attributes = {
        "is_causal": b.pick(None, None, 1),
        "scale": b.pick(None, 0.25),
        "softcap": b.pick(None, None, None, 2.0),
        **{name: b.pick(None, None, None, 1) for name in schema.attributes if "window" in name},
    }
    shapes = [with_dim(q.shape, 3, v.shape[3]), *(with_dim(t.shape, 2, total) for t in (k, v))]
    shapes = [*shapes, with_dim(q.shape, 3, total)][: b.pick(3, 3, 4) if pasts[0] else 1]
    if flat := isinstance(heads, int) and b.chance(0.1):
        shapes[0] = (batch, length, each(mul, heads, v.shape[3]))
        attributes |= {"q_num_heads": heads, "kv_num_heads": count}
        q, k, v = (_tokens(b, tensor) for tensor in (q, k, v))
    like = [replace(q, shape=shape) for shape in shapes]
    y, *others = b.node(op, [q, k, v, mask, *pasts, filled], attributes, like=like)
    b.loose += others
    return y if flat else _merged(b, y)


@generates("RotaryEmbedding")
@generates("RotaryEmbedding", MICROSOFT)
def rotary_embedding(b, x, op):
    x = _queries(b, x, even=True)
    batch, heads, length, depth = x.shape
    turned, is_standard = b.pick(depth, depth, 2), "." not in op
    attributes = {"interleaved": b.pick(None, 1)}
    if turned < depth or b.chance(0.2):
        require(isinstance(heads, int))
        attributes |= {"rotary_embedding_dim": turned, "num_heads": heads}
    if is_standard and b.chance(0.4):
        positions = None
        tables = [operand(b, x.dtype, (batch, length, turned // 2)) for _ in range(2)]
    else:
        tables = [stored(b, x.dtype, (24, turned // 2)) for _ in range(2)]
        positions = cast(b, operand(b, Types.BOOL, (batch, length)), Types.INT64)
        if not is_standard and b.chance(0.3):
            positions = b.constant([2])  # of the first token
    inputs = [*tables, positions] if is_standard else [positions, *tables]
    return _merged(b, b.op(op, x, *inputs, like=x, **attributes))


def _scaled(b, x):
    factor = b.constant(
        np.full(b.pick((), (), (), (1,), (1,) * 4), b.pick(0.5, 0.5, 0.25, 2, -0.5)), x.dtype
    )
    if b.chance(0.05) and isinstance(x.shape[-1], int):
        factor = stored(b, x.dtype, x.shape[-1:])
        return b.op("Mul", x, factor)
    return b.op("Div", x, factor) if b.chance(0.4) else b.op("Mul", *b.rng.sample([x, factor], 2))


def _copied(b, x):
    return b.pick(
        *[lambda: x] * 6, lambda: b.op("Identity", x), lambda: b.op("Cast", x, to=x.dtype)
    )()


def _mask_shape(b, scores):
    """One that broadcasts to the scores, or at times one that they broadcast to."""
    shape = [dim if b.chance(0.6) else 1 for dim in scores.shape]
    if b.chance(0.15):
        shape = [d if isinstance(d, int) else (d[0], 1, *d[2:]) for d in shape]
    if b.chance(0.15):
        shape = [
            each(lambda size, other: 2 if size == 1 else other, *pair)
            for pair in zip(scores.shape[:3], shape)
        ] + shape[3:]
    return shape[b.pick(0, 0, 0, 0, 1, 2, 3, 4) :]


@phrase("spelled-attention", "attention", opsets=(13, 18, 21, 23, 23, 23, 23, 24, 24, 25, 28))
def spelled_attention(b, x):
    q = _queries(b, x)
    q = cast(b, q, Types.DOUBLE) if b.chance(0.03) else q
    count = q.shape[1] if b.chance(0.9) else 1
    k, v = _keys_and_values(b, q, count, b.pick(q.shape[2], q.shape[2], _another_length(b)))
    b.avoid_empty(q, k, v)
    q, kt = (_scaled(b, t) if b.chance(0.3) else t for t in (q, transpose(b, k, [0, 1, 3, 2])))
    scores = b.op("MatMul", q, kt)
    scores = _scaled(b, scores) if b.chance(0.5) else scores
    if b.chance(0.7):
        mask = _mask(b, q.dtype, _mask_shape(b, scores))
        scores = b.op("Add", *[scores, mask][:: b.pick(1, 1, -1)])
    weights = b.op("Softmax", _copied(b, scores), axis=b.pick(None, -1, -1, -1, 3, 3, 2))
    if b.chance(0.4):
        fill = b.constant(np.full(b.pick(*[()] * 6, (1,), (1,) * 5), b.pick(0, 0, 0, 1)), q.dtype)
        test = b.op("IsNaN", replace(weights, noisy=False))
        weights = b.op("Where", test, fill, weights)
    y = b.op("MatMul", _copied(b, weights), v)
    return _merged(b, y) if y.rank == 4 else y

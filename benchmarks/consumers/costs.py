"""Pairs of small models whose figures show what a target file assumes about its consumer."""

from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import onnx

import layoutopt
from graphs import graph
from layoutopt.target.loader import load_target


class Pair(NamedTuple):
    question: str
    consumers: tuple
    before: onnx.ModelProto
    after: onnx.ModelProto


NPUS, CONVERTERS = ("qnn", "rknn"), ("onnx2tf", "webgpu")
IMAGE, TOKENS = (1, 32, 24, 40), (1, 120, 64)
CONSTANTS = {
    "k": (32, 32, 3, 3),
    "colours": (32, 3, 3, 3),
    "dense": (32, 32),
    "gain": (32,),
    "bias": (32,),
    "variance": [1.5] * 32,
    "w": (64, 64),
    "b": (64,),
    "image": list(IMAGE),
    "flat": [1, 32, 960],
    "rows": [1, 960, 32],
    "last": [1, 24, 40, 32],
    "twice": [1.0, 1.0, 2.0, 2.0],
    "two": 2.0,
    "tiny": 1e-5,
}


def model(shape, body, **constants):
    return graph(shape, body, **CONSTANTS | constants)


def between_convs(body, **constants):
    """`body` leads from i to o, which both have 32 channels first."""
    conv = "Conv <pads = [1,1,1,1]>"
    return model(IMAGE, f"i = {conv}(x, k); {body}; y = {conv}(o, k)", **constants)


def rewritten(question, consumers, before, kind):
    """The model, and what layoutopt makes of it with one kind of rewrite."""
    target = replace(load_target("fewest"), rewrites=(kind,))
    return Pair(question, consumers, before, layoutopt.optimize(before, target=target).model)


PLAIN = between_convs("o = Tanh(i)")


def layouts():
    def on_pixels(into, back):
        return between_convs(f"{into}; m = MatMul(t, dense); {back}")

    beside = on_pixels(
        "a = ToLast(i); t = Reshape(a, rows)", "c = Reshape(m, last); o = ToFirst(c)"
    )
    apart = on_pixels(
        "a = Reshape(i, flat); t = Transpose[0,2,1](a)",
        "c = Transpose[0,2,1](m); o = Reshape(c, image)",
    )
    yield (
        "kernel_layout",
        Pair("the Transposes go beside the Convs", NPUS + CONVERTERS, apart, beside),
    )
    norm = "n = LayerNorm(t, gain, bias); m = Tanh(n)"
    apart = between_convs(f"t = ToLast(i); {norm}; o = ToFirst(m)")
    merged = between_convs(
        f"a = ToLast(i); t = Reshape(a, rows); {norm}; c = Reshape(m, last); o = ToFirst(c)"
    )
    yield "layer-reshaped.norm", Pair("height and width merge", (*NPUS, "mnn"), apart, merged)
    shuffle = (
        "a = ToLast(i); s = Reshape(a, pairs); t = {}(s); c = Reshape(t, last); o = ToFirst(c)"
    )
    apart = between_convs(shuffle.format("Transpose[0,1,2,4,3]"), pairs=[1, 24, 40, 2, 16])
    merged = between_convs(shuffle.format("Transpose[0,2,1]"), pairs=[960, 2, 16])
    yield "layer-reshaped.shuffle", Pair("height and width merge", NPUS, apart, merged)
    yield (
        "layer-moved",
        Pair(
            "a Tanh runs between Transposes that cancel",
            NPUS + CONVERTERS,
            PLAIN,
            between_convs("a = ToLast(i); t = Tanh(a); o = ToFirst(t)"),
        ),
    )
    softmax = between_convs("o = Softmax <axis = 1> (i)")
    yield (
        "rates.reshape",
        Pair(
            "two Reshapes surround a Softmax",
            (*NPUS, "mnn"),
            softmax,
            between_convs(
                "a = Reshape(i, flat); t = Softmax <axis = 1> (a); o = Reshape(t, image)"
            ),
        ),
    )
    yield (
        "parts-fused-pair",
        Pair(
            "a Transpose parts a MatMul from its bias",
            NPUS,
            model(TOKENS, "m = MatMul(x, w); a = Add(m, b); y = Transpose[0,2,1](a)"),
            model(TOKENS, "m = MatMul(x, w); t = Transpose[0,2,1](m); y = Add(t, c)", c=(64, 1)),
        ),
    )
    yield (
        "absorbs",
        Pair(
            "a MatMul reads its second factor through a Transpose",
            NPUS + CONVERTERS,
            model((1, 4, 48, 48), "t = Tanh(x); y = MatMul(x, t)"),
            model((1, 4, 48, 48), "a = Tanh(x); t = Transpose[0,1,3,2](a); y = MatMul(x, t)"),
        ),
    )


def axes():
    def along(shape, axis, body):
        return model(shape, body.replace("AXIS", str(axis)), start=[8], end=[40], axes=[axis])

    join = "a = Tanh(x); c = Concat <axis = AXIS> (x, a); y = Sigmoid(c)"
    cut = "a = Tanh(x); c = Slice(a, start, end, axes); y = Sigmoid(c)"
    for name, op, body in (
        ("concat-axis-moved", "Concat", join),
        ("slice-on-last-axis", "Slice", cut),
    ):
        question = f"a {op} moves to the last axis"
        yield name, Pair(question, NPUS, along((1, 60, 200), 1, body), along((1, 200, 60), 2, body))


def kernels():
    """A channels-last consumer runs no more Transposes for an op that it turns with the Convs."""
    layers = {
        "AveragePool": "<kernel_shape = [2,2]> (t)",
        "BatchNormalization": "(t, gain, bias, bias, variance)",
        "ConvTranspose": "(t, k)",
        "GlobalAveragePool": "(t)",
        "InstanceNormalization": "(t, gain, bias)",
        "MaxPool": "<kernel_shape = [2,2]> (t)",
        "Resize": '(t, "", twice)',
    }
    for op, rest in layers.items():
        after = between_convs(f"t = Tanh(i); o = {op} {rest}")
        yield f"kernel_ops.{op}", Pair(f"{op} joins two Convs", ("qnn", *CONVERTERS), PLAIN, after)


def limits():
    """What matters in these is the ops on the CPU."""
    bodies = {
        "Einsum": 'o = Einsum <equation = "nchw,cd->ndhw"> (i, dense)',
        "IsNaN": "n = IsNaN(i); o = Where(n, two, i)",
        "SpaceToDepth": "s = SpaceToDepth <blocksize = 2> (i); o = Conv(s, narrow)",
    }
    for op, body in bodies.items():
        after = between_convs(body, narrow=(32, 128, 1, 1))
        yield f"cpu_ops.{op}", Pair(f"{op} joins two Convs", NPUS, PLAIN, after)

    def transposing(shape, perm):
        body = f"a = Tanh(x); t = Transpose{list(perm)}(a); y = Softmax(t)"
        return model(shape, body)

    shape = (4, 16, 24, 40)
    still = model(shape, "a = Tanh(x); y = Softmax(a)")
    for perm in list(permutations(range(4)))[1:]:
        name = f"cpu_perms.{''.join(map(str, perm))}"
        yield name, Pair("a Transpose is added", NPUS, still, transposing(shape, perm))
    for shape in (4, 2, 8, 24, 40), (4, 2, 8, 3, 8, 40):
        after = transposing(shape, reversed(range(len(shape))))
        question = f"a Transpose of rank {len(shape)} is added"
        yield f"max_rank.{len(shape)}", Pair(question, NPUS, still, after)


def rewrites():
    norm = """m = ReduceMean <axes = [-1]> (x); d = Sub(x, m); s = Mul(d, d)
        v = ReduceMean <axes = [-1]> (s); e = Add(v, tiny); r = Sqrt(e); n = Div(d, r)
        g = Mul(n, b); y = Add(g, b)"""
    roll = """u = Slice(x, three, end, one); v = Slice(x, zero, three, one)
        r = Concat <axis = 1> (u, v); a = Reshape(r, grid); t = Transpose[0,1,3,2,4,5](a)
        s = Reshape(t, windows); y = MatMul(s, dense)"""
    windows = {"grid": [1, 3, 8, 5, 8, 32], "windows": [15, 64, 32]}
    bounds = {"zero": [0], "one": [1], "three": [3], "end": [24]}
    unfold = """i = Conv <pads = [1,1,1,1]> (x, k); a = Reshape(i, grid)
        t = Transpose[0,2,1,3](a); c = Reshape(t, cells); u = Transpose[0,3,2,1](c)
        s = Reshape(u, patches); y = MatMul(s, dense)"""
    patches = {"grid": [384, 2, 20, 2], "cells": [1, 32, 240, 4], "patches": [4, 240, 32]}
    heads = "m = MatMul(x, w); a = Reshape(m, heads); t = Transpose[0,2,1,3](a); y = Softmax(t)"
    fused = """m = MatMul(x, w); a = Reshape(m, pair); t = Transpose[2,0,3,1,4](a)
        q = Gather(t, first); v = Gather(t, second); s = Transpose[0,1,3,2](v); y = MatMul(q, s)"""
    shuffle = """a = Reshape(x, grid); t = Transpose[0,1,4,2,5,3](a); s = Reshape(t, large)
        y = Tanh(s)"""
    models = {
        "fuse-norm": model(TOKENS, norm),
        "fuse-bias": model((1, 14, TOKENS[-1]), "m = MatMul(x, w); a = Add(m, b); y = Relu(a)"),
        "rolls-as-gather": model((1, 24, 40, 32), roll, **windows, **bounds),
        "patches-as-conv": model(IMAGE, unfold, **patches),
        "split-patch-conv": model(
            (1, 3, 96, 160), "y = Conv <strides = [16,16]> (x, k)", k=(64, 3, 16, 16)
        ),
        "fold-heads": model(TOKENS, heads, heads=[1, 120, 4, 16]),
        "swap-matmul": model(TOKENS, "t = Transpose[0,2,1](x); y = MatMul(t, w)", w=(120, 48)),
        "matmul-to-conv": between_convs("t = ToLast(i); m = MatMul(t, dense); o = ToFirst(m)"),
        "depth-to-space": model(IMAGE, shuffle, grid=[1, 8, 2, 2, 24, 40], large=[1, 8, 48, 80]),
        "first-conv": model((1, 48, 80, 3), "t = ToFirst(x); y = Conv(t, colours)"),
    }
    for kind, before in models.items():
        yield kind, rewritten("the rewrite is used", NPUS + CONVERTERS, before, kind)

    # It pays only where the parts then write their own heads.
    whole = model(TOKENS, fused, pair=[1, 120, 2, 4, 8], first=0, second=1)
    before, after = (
        layoutopt.optimize(whole, target="webgpu", skip_rewrite=skipped).model
        for skipped in ("split-projection", ())
    )
    yield "split-projection", Pair("the rewrite is used", CONVERTERS, before, after)


def pairs():
    """By the key of a target file that each bears on."""
    return dict(each for group in (layouts, axes, kernels, limits, rewrites) for each in group())

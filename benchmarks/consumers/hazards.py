"""For each form that some consumer mishandles, a small model that tempts layoutopt to write it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

import layoutopt
from graphs import graph
from layoutopt.target.loader import load_target


class Hazard(NamedTuple):
    model: onnx.ModelProto
    rewrites: tuple = ()
    """Those without which the form cannot arise."""
    brings: tuple = ()
    """The forbidden traits that come with it."""


def tempted(trait):
    """What the default target makes of a hazard's model, with that trait free or workaround off."""
    hazard, default = HAZARDS[trait], load_target("portable")
    free = dict.fromkeys((trait, *hazard.brings), 0)
    workarounds = tuple(each for each in default.workarounds if each != trait)
    traits = {**default.traits, **free}
    target = replace(default, traits=traits, rewrites=hazard.rewrites, workarounds=workarounds)
    return layoutopt.optimize(hazard.model, target=target).model


def _on_channels_first(layer, **constants):
    """A layer between two Transposes, which cancel if it runs channels-last."""
    body = f"a = ToFirst(x); b = {layer}; y = ToLast(b)"
    return Hazard(graph((1, 6, 10, 4), body, **constants))


def _resize(mode, factor):
    layer = f'Resize <mode = "{mode}"> (a, "", scales)'
    return _on_channels_first(layer, scales=[1.0, 1.0, factor, factor])


def _quantized_dense():
    body = """
        q = QuantizeLinear(x, step, zero); d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(codes, step, zero); t = Transpose[1,0](w)
        b = DequantizeLinear(offsets, square); g = Gemm(d, t, b)
        r = QuantizeLinear(g, step, zero); y = DequantizeLinear(r, step, zero)
    """
    return graph(
        (1, 12),
        body,
        step=2.0**-5,
        square=2.0**-10,
        zero=np.int8(0),
        codes=np.random.default_rng(0).integers(-30, 30, (5, 12), np.int8),
        offsets=np.arange(-200, 300, 100, np.int32),
    )


def _quantized_moves():
    """Two Transposes that merge into one, with each op in a group as a quantizer leaves it."""
    ops = ["Identity({})", "Sigmoid({})", "Transpose[0,2,1,3]({})", "Reshape({}, rows)"]
    ops += ["Transpose[0,2,1]({})", "Softmax <axis = -1> ({})"]
    lines, data = [], "x"
    for index, op in enumerate(ops):
        lines += [
            f"r{index} = {op.format(data)}",
            f"q{index} = QuantizeLinear(r{index}, step, zero)",
        ]
        data = "y" if op is ops[-1] else f"d{index}"
        lines.append(f"{data} = DequantizeLinear(q{index}, step, zero)")
    return graph((1, 4, 6, 10), ";".join(lines), step=2.0**-8, zero=np.uint8(0), rows=[1, 6, 40])


HAZARDS = {
    "linear-enlarge-channels-last": _resize("linear", 2.0),
    "linear-shrink-channels-last": _resize("linear", 0.5),
    "nearest-resize-channels-last": _resize("nearest", 2.0),
    "prelu-channels-last": _on_channels_first("PRelu(a, slopes)", slopes=(4, 1, 1)),
    "mirror-pad-off-last-axes": _on_channels_first(
        'Pad <mode = "reflect"> (a, pads)', pads=[0, 0, 1, 2, 0, 0, 2, 1]
    ),
    "norm-gains-axes": Hazard(
        graph(
            (1, 4, 6, 10),
            """p = GlobalAveragePool(x); a = ToLast(p); b = LayerNormalization(a, gain, bias)
            c = ToFirst(b); y = Mul(x, c)""",
            gain=(4,),
            bias=(4,),
        )
    ),
    "points-as-batch": _on_channels_first(
        "BatchNormalization(a, gain, bias, bias, spread)",
        gain=(4,),
        bias=(4,),
        spread=[0.5, 1.0, 1.5, 2.0],
    ),
    "einsum-reordered": _on_channels_first(
        'Einsum <equation = "nchw,ncwk->nchk"> (a, w)', w=(1, 4, 10, 3)
    ),
    "gemm-transposes-first": Hazard(
        graph((7, 5), "a = Transpose[1,0](x); y = Gemm(a, w, b)", w=(7, 3), b=(3,))
    ),
    "shield-quantized-gemm": Hazard(_quantized_dense()),
    "group-integer-reshapes": Hazard(_quantized_moves()),
    "batch-axis-moved": Hazard(
        graph(
            (3, 5, 8),
            """a = Transpose[0,2,1](x); n = LayerNorm(a, gain, bias)
            b = Transpose[0,2,1](n); m = MatMul(b, w); c = Transpose[0,2,1](m); s = Add(c, a)
            y = ReduceMax <axes = [1], keepdims = 0> (s)""",
            gain=(5,),
            bias=(5,),
            w=(8, 8),
        ),
        brings=("gemm-transposes-first",),
    ),
    "high-rank-transpose": Hazard(
        graph(
            (1, 6, 10, 7),
            """a = Transpose[0,2,1,3](x); b = Reshape(a, parts); c = Transpose[3,1,0,2](b)
            y = Reshape(c, rows)""",
            parts=[2, 5, 3, 14],
            rows=[1, 14, 30],
        )
    ),
    "high-rank-layer": Hazard(
        graph(
            (1, 4, 6, 35),
            """a = Reshape(x, parts); b = Transpose[0,2,1,3](a); c = Reshape(b, image)
            d = Mul(c, gain); e = Softmax(d); f = Reshape(e, swapped); g = Transpose[0,2,1,3](f)
            y = Reshape(g, same)""",
            parts=[12, 2, 5, 7],
            image=[1, 4, 30, 7],
            gain=(4, 30, 1),
            swapped=[12, 5, 2, 7],
            same=[1, 4, 6, 35],
        )
    ),
    "keep-recurrent-transpose": Hazard(
        graph(
            (7, 1, 5),
            """a = LSTM <direction = "bidirectional", hidden_size = 3> (x, w, r)
            b = Transpose[0,2,1,3](a); y = Reshape(b, joined)""",
            w=(2, 12, 5),
            r=(2, 12, 3),
            joined=[7, 1, 6],
        )
    ),
    "mean-over-image-channels": Hazard(
        graph(
            (1, 3, 9, 13),
            """a = Conv(x, first); b = ToLast(a); n = LayerNorm(b, gain, bias); c = ToFirst(n)
            d = Conv <pads = [1,1,1,1]> (c, inner); e = ToLast(d); m = LayerNorm(e, gain, bias)
            f = ToFirst(m); s = Add(c, f); y = Conv(s, second)""",
            opset=18,
            first=(8, 3, 3, 3),
            gain=(8,),
            bias=(8,),
            inner=(8, 8, 3, 3),
            second=(4, 8, 3, 3),
        ),
        rewrites=("layer-norm",),
    ),
    "swap-matmul": Hazard(
        graph(
            (1, 12, 8),
            "a = Transpose[0,2,1](x); b = MatMul(a, w); c = Relu(b); y = Transpose[0,2,1](c)",
            w=(12, 12),
        ),
        rewrites=("swap-matmul",),
    ),
    "biased-gemm-swapped": Hazard(
        graph((7, 5), "a = Gemm(x, w, b); c = Relu(a); y = Transpose[1,0](c)", w=(5, 3), b=(3,)),
        rewrites=("swap-matmul",),
    ),
    "fold-heads": Hazard(
        graph(
            (3, 7, 8),  # MNN goes wrong when there are as many heads as samples
            "a = MatMul(x, w); b = Reshape(a, heads); c = Transpose[0,2,1,3](b); y = Tanh(c)",
            w=(8, 15),
            heads=[3, 7, 3, 5],
        ),
        rewrites=("fold-heads",),
    ),
}

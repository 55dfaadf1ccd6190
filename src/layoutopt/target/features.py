"""Measures the work in a layer or a move. A target has a rate for each of these features.

The cost of anything is the sum of its features times their rates, so `calibrate` is a linear fit.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from layoutopt.ir.dims import Shape, nominal
from layoutopt.ir.dtypes import element_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.names import Perm, moves_one_axis
from layoutopt.ir.orders import Move, Regroup, permuted
from layoutopt.ops.blocks import BlockMove
from layoutopt.ops.elementwise import is_elementwise
from layoutopt.ops.lookup import named_axes
from layoutopt.ops.registry import OPS, is_constant

FEATURES = {
    "transpose": "each Transpose",
    "transpose_byte": "each byte that a Transpose moves",
    "transpose_run": "each contiguous run, if it keeps the last axis",
    "swap_byte": "each byte again, if it moves the last axis",
    "scatter_byte": "each byte again, if it also moves another axis past a third",
    "reshape": "each Reshape",
    "reshape_byte": "each byte that is reshaped",
    "retile_byte": "each byte again, if that changes the last two axes",
    "reorder_byte": "each byte that the runtime brings to or from its blocks, from channels first",
    "reorder_last_byte": "likewise from channels last",
    "image_exit_byte": "each byte again, if it leaves them as a channels-last image, not as tokens",
    "layer": "each layer that is not part of another's kernel",
    "conv_product": "each multiplication in a Conv",
    "conv_byte": "each byte that a Conv reads or writes",
    "plain_conv_byte": "each byte again, if the consumer does not turn the Conv",
    "kernel_byte": "each byte of its weight",
    "window_byte": "each byte that a Conv reads, for each further place in its window",
    "depthwise_product": "each multiplication in a depthwise Conv",
    "plain_depthwise_product": "each one again, if the consumer does not turn the Conv",
    "wide_depthwise_product": "each one again, if its window has more than 25 places",
    "grouped_product": "each multiplication in a Conv with groups of fewer than 8 channels",
    "dense_product": "each multiplication in a MatMul or Gemm by a weight",
    "dense_byte": "each byte that it reads or writes",
    "weight_byte": "each byte of that weight",
    "left_weight_product": "each multiplication again, if the weight is the first factor",
    "batched_weight_product": "each multiplication again, if the weight has a batch axis",
    "batched_product": "each multiplication in a MatMul of two activations",
    "batched_byte": "each byte that it reads or writes",
    "matrix": "each matrix in its result",
    "epilogue_byte": "each byte of a bias, scale or activation right after a product",
    "unary_byte": "each byte of another elementwise op that reads one tensor and numbers",
    "function_byte": "each byte again, for Erf, Exp, Sigmoid and their like",
    "binary_byte": "each byte that an elementwise op of several whole tensors reads or writes",
    "broadcast_byte": "likewise if an operand is broadcast",
    "broadcast_run": "each run over which that operand is contiguous or constant",
    "norm_byte": "each byte of a norm",
    "softmax_byte": "each byte of a Softmax",
    "inner_softmax_byte": "each byte again, if it does not run along the last axis",
    "reduce_byte": "each byte that a reduction reads",
    "inner_reduce_byte": "each byte again, if it does not run along the last axis",
    "row": "each row of a norm, a Softmax or a reduction along the last axis",
    "copy_byte": "each byte that a Concat, Slice, Split, Gather, Pad or Expand writes",
    "copy_run": "each contiguous run that it copies",
    "other_byte": "each byte that any other layer reads or writes",
}
"""What each rate is charged for. Bytes include the padding to the target's `tile`."""

MOVE_FEATURES = tuple(FEATURES)[:8]
Features = Mapping[str, float]
Sizes = tuple[float, ...]

WIDE_WINDOW = 25
"""XNNPACK has fast depthwise kernels for windows of at most so many places."""

_FEW_CHANNELS = 8
_KINDS = {
    "conv": "Conv ConvTranspose",
    "matmul": "Gemm MatMul",
    "function": "Elu Erf Exp Gelu Log Mish Sigmoid Softplus Tanh",
    "elementwise": "BatchNormalization PRelu",
    "norm": "GroupNormalization InstanceNormalization LayerNormalization RMSNormalization",
    "softmax": "LogSoftmax Softmax",
    "reduce": "GlobalAveragePool GlobalMaxPool ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum",
    "copy": "Concat Expand Gather Pad Slice Split Tile",
}
_KIND_OF = {op: kind for kind, ops in _KINDS.items() for op in ops.split()}


class Reorder(NamedTuple):
    """A runtime's own move between its blocked layout and channels first, or channels last."""

    shape: Shape
    is_last: bool
    is_image_exit: bool = False

    @property
    def result(self) -> Shape:
        return self.shape


Step = Move | BlockMove | Regroup | Reorder


class Work(NamedTuple):
    """All that the features of a layer depend on. Shapes are as the consumer holds them."""

    kind: str
    inputs: tuple[Sizes, ...]
    constant: tuple[bool, ...]
    outputs: tuple[Sizes, ...]
    width: float
    axis: int
    """The last of the axes that the op works along."""
    products: float
    groups: int
    is_turned: bool
    follows_product: bool


def work_of(node: Node, perm: Perm, is_turned: bool) -> Work:
    """`perm` leads from the file's layout of the node to the one in which it runs."""
    family = OPS[node.op]
    kind = _KIND_OF.get(node.op) or ("elementwise" if is_elementwise(node.op) else "other")
    values = [*map(node.input, family.data)] if family.data else node.inputs
    if kind == "reduce" or node.op == "BatchNormalization":
        values = values[:1]
    reads, results = [v for v in values if v], [v for v in node.outputs if v]
    if not reads or any(value.shape is None for value in (*reads, *results)):
        kind = "other"
    constant = tuple(map(is_constant, reads))
    data = next((v for v, fixed in zip(reads, constant) if not fixed), results[0])
    axes = named_axes(node) if kind in ("copy", "reduce", "softmax") else ()

    def held(value: Value) -> Sizes:
        sizes = tuple(map(nominal, value.shape or ()))
        stays = not perm or len(sizes) > len(perm) or (family.mult_adds and is_constant(value))
        return sizes if stays else tuple(((1,) * len(perm) + sizes)[a - len(perm)] for a in perm)

    return Work(
        kind,
        tuple(map(held, reads)),
        constant,
        tuple(map(held, results)),
        element_bytes(data.dtype),
        max((perm.index(axis) if axis in perm else axis for axis in axes), default=0),
        nominal(family.mult_adds(node)) if family.mult_adds and kind != "other" else 0,
        node.attribute("group", 1),
        is_turned,
        bool(data.producer and OPS[data.producer.op].mult_adds),
    )


def padded(sizes: Sizes, tile: Sizes) -> float:
    """The elements of a tensor whose last axes are rounded up to multiples of `tile`."""
    sizes, tile = (1,) * (len(tile) - len(sizes)) + sizes, (1,) * (len(sizes) - len(tile)) + tile
    return math.prod(-(-size // step) * step for size, step in zip(sizes, tile))


@lru_cache(maxsize=1 << 12)
def layer_features(work: Work, tile: Sizes) -> Features:
    kind, result = work.kind, work.outputs[0]
    data = [sizes for sizes, fixed in zip(work.inputs, work.constant) if not fixed] or [result]
    read, written = (
        work.width * sum(padded(sizes, tile) for sizes in each) for each in (data, work.outputs)
    )
    if kind in ("conv", "matmul"):
        measure = _conv_features if kind == "conv" else _matmul_features
        return {"layer": 1, **measure(work, read, written)}
    if kind in ("elementwise", "function"):
        function = {"function_byte": written} if kind == "function" else {}
        return {**function, **_elementwise_features(work, read, written)}
    if kind == "copy":
        pieces = data if len(data) > 1 else work.outputs
        runs = sum(math.prod(sizes[: work.axis]) for sizes in pieces)
        return {"layer": 1, "copy_byte": written, "copy_run": runs}
    if kind not in ("norm", "reduce", "softmax"):
        return {"layer": 1, "other_byte": read + written}
    if kind != "norm" and math.prod(data[0][work.axis + 1 :]) > 1:
        return {"layer": 1, f"{kind}_byte": read, f"inner_{kind}_byte": read}
    rows = math.prod(result if kind == "reduce" else result[:-1])
    return {"layer": 1, f"{kind}_byte": read, "row": rows}


def _conv_features(work: Work, read: float, written: float) -> Features:
    weight, products = work.inputs[1], work.products
    window, filters = math.prod(weight[2:]), math.prod(weight[:1]) // work.groups
    found = {"conv_byte": read + written, "kernel_byte": work.width * math.prod(weight)}
    if not work.is_turned:
        found["plain_conv_byte"] = read + written
    if work.groups == 1 or min(filters, *weight[1:2]) >= _FEW_CHANNELS:
        return found | {"conv_product": products, "window_byte": read * (window - 1)}
    if (filters, *weight[1:2]) != (1, 1):
        return found | {"grouped_product": products}
    if not work.is_turned:
        found["plain_depthwise_product"] = products
    if window > WIDE_WINDOW:
        found["wide_depthwise_product"] = products
    return found | {"depthwise_product": products}


def _matmul_features(work: Work, read: float, written: float) -> Features:
    if not any(work.constant[:2]):
        matrices = math.prod(work.outputs[0][:-2])
        return {
            "batched_product": work.products,
            "batched_byte": read + written,
            "matrix": matrices,
        }
    weight = work.inputs[work.constant[1]]
    found = {"dense_product": work.products, "dense_byte": read + written}
    if not work.constant[1]:
        found["left_weight_product"] = work.products
    if math.prod(weight[:-2]) > 1:
        found["batched_weight_product"] = work.products
    return found | {"weight_byte": work.width * math.prod(weight)}


def _elementwise_features(work: Work, read: float, written: float) -> Features:
    result = work.outputs[0]
    size, activations = math.prod(result), work.constant.count(False)
    smaller = [sizes for sizes in work.inputs if 1 < math.prod(sizes) < size]
    if work.follows_product and activations == 1 and all(math.prod(s) in s for s in smaller):
        return {"epilogue_byte": written}
    if not smaller:
        is_unary = sum(math.prod(sizes) == size for sizes in work.inputs) < 2
        return {"unary_byte": written} if is_unary else {"layer": 1, "binary_byte": read + written}
    axes = [(a, a == b) for a, b in zip(result[::-1], (*smaller[0][::-1], *[1] * len(result)))]
    axes = [each for each in axes if each[0] > 1]
    ends = next((i for i, (_, varies) in enumerate(axes) if varies != axes[0][1]), len(axes))
    runs = math.prod(length for length, _ in axes[ends:])
    return {"layer": 1, "broadcast_byte": read + written, "broadcast_run": runs}


@lru_cache(maxsize=1 << 12)
def move_features(step: Step, size: float, tile: Sizes) -> Features:
    """`size` is the bytes of the tensor that moves, without padding."""
    before, after = (tuple(map(nominal, shape)) for shape in (step.shape, step.result))
    if tile and 0 not in before:
        size *= (padded(before, tile) + padded(after, tile)) / 2 / math.prod(before)
    if isinstance(step, Reorder):
        found = {"layer": 1, "reorder_last_byte" if step.is_last else "reorder_byte": size}
        return found | {"image_exit_byte": size} if step.is_image_exit else found
    if isinstance(step, Regroup):
        retiles = {"retile_byte": size} if before[-2:] != after[-2:] else {}
        return {"reshape": 1, "reshape_byte": size} | retiles
    found = {"transpose": 1, "transpose_byte": size}
    if not isinstance(step, Move) or not step.perm or not (order := permuted(before, step.perm)):
        return found
    if order[-1][1] == 1:
        return found | {"transpose_run": math.prod(before) / nominal(order[-1][0])}
    scatters = {} if moves_one_axis(step.perm) else {"scatter_byte": size}
    return found | {"swap_byte": size} | scatters

"""How many multiply-adds a layer does, in one formula for each kind of product.

Only sums of products count. Biases, normalization, pooling and activations are 0.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from layoutopt.ir.dims import Dim, Shape, broadcast, numel
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, einsum_terms
from layoutopt.tools.summary.operands import RECURRENT

_WITHOUT_PRODUCTS = frozenset(
    f"com.microsoft.{op}"
    for op in (
        *("DequantizeLinear", "QuantizeLinear", "QLinearAdd", "QLinearMul", "QLinearConcat"),
        *("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"),
        *("QLinearSoftmax", "QLinearWhere", "BiasGelu", "FastGelu", "Gelu", "QuickGelu"),
    )
)


def mult_adds(node: Node) -> Dim | None:
    """For one run on the whole batch. None if a shape is unknown, or what the op does."""
    if node.opaque:
        return None
    if node.op not in _FORMULAS:
        return 0 if "." not in node.op or node.op in _WITHOUT_PRODUCTS else None
    try:
        return _FORMULAS[node.op](node)
    except Unknown:
        return None


def _shape(value: Value | None, least_rank: int = 0) -> Shape:
    if value is None or value.shape is None or len(value.shape) < least_rank:
        raise Unknown("a shape is not known")
    return value.shape


def _conv(node: Node, weight: int = 1) -> Dim:
    """Each output element reads one filter, which spans only its own group's channels."""
    return numel(_shape(node.output(0))) * numel(_shape(node.input(weight))[1:])


def _conv_transpose(node: Node) -> Dim:
    """Each input element is spread through one filter."""
    return numel(_shape(node.input(0))) * numel(_shape(node.input(1))[1:])


def _matmul(node: Node, second: int = 1) -> Dim:
    """``... m k, ... k n``, where a vector has no m or no n."""
    left, right = _shape(node.input(0), 1), _shape(node.input(second), 1)
    rows, columns = left[-2:-1], right[-1:] if len(right) > 1 else ()
    depth = broadcast(left[-1], right[-2:][0])
    return numel(_broadcast(left[:-2], right[:-2])) * numel((*rows, depth, *columns))


def _gemm(node: Node, second: int = 1) -> Dim:
    """Each row of the first operand meets the whole of the second."""
    rows = _shape(node.input(0), 2)[1 if node.attribute("transA") else 0]
    return rows * numel(_shape(node.input(second), 2))


def _recurrent(node: Node) -> Dim:
    """Each step of each sequence meets all of W and R, which hold every gate and direction."""
    steps = numel(_shape(node.input(0), 3)[:2])
    return steps * (numel(_shape(node.input(1))) + numel(_shape(node.input(2))))


def _attention(node: Node) -> Dim:
    """Queries by keys, then scores by values: each element of Q and of Y meets every key."""
    keys = _shape(node.input(1), 3)[-2]
    if past := node.input(4):
        keys += _shape(past, 4)[-2]
    return keys * (numel(_shape(node.input(0))) + numel(_shape(node.output(0))))


def _einsum(node: Node) -> Dim:
    """Operands are contracted in pairs from the left; a pair costs the product of its indices."""
    terms, result = einsum_terms(node)
    held, *operands = (dict(zip(term, _shape(value))) for term, value in zip(terms, node.inputs))
    total: Dim = 0
    for position, operand in enumerate(operands, 2):
        pair = {i: broadcast(held.get(i, 1), operand.get(i, 1)) for i in held | operand}
        total += numel(pair.values())
        needed = set(result).union(*terms[position:])
        held = {index: size for index, size in pair.items() if index in needed}
    return total


def _broadcast(left: Shape, right: Shape) -> Shape:
    extra = len(left) - len(right)
    return tuple(map(broadcast, (1,) * -extra + left, (1,) * extra + right))


_FORMULAS: dict[str, Callable[[Node], Dim]] = {
    **dict.fromkeys(["Conv", "ConvInteger", "DeformConv", "com.microsoft.FusedConv"], _conv),
    **dict.fromkeys(["Gemm", "com.microsoft.FusedGemm"], _gemm),
    **dict.fromkeys(["MatMul", "MatMulInteger", "com.microsoft.MatMulIntegerToFloat"], _matmul),
    **dict.fromkeys(RECURRENT, _recurrent),
    "Attention": _attention,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "QLinearConv": partial(_conv, weight=3),
    "QLinearMatMul": partial(_matmul, second=3),
    "com.microsoft.DynamicQuantizeMatMul": _matmul,
    "com.microsoft.QGemm": partial(_gemm, second=3),
}

"""The element types of the outputs of the ops in `ops.SHAPES`."""

from __future__ import annotations

from onnx import TensorProto as Types

from layoutopt.ir import families
from layoutopt.ir.model import Node

_FIXED: dict[str, tuple[int | None, ...]] = {  # None: as the first input
    **dict.fromkeys([*families.COMPARISONS, "IsInf", "IsNaN", "RegexFullMatch"], (Types.BOOL,)),
    **dict.fromkeys(["ArgMax", "ArgMin", "Shape", "Size"], (Types.INT64,)),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], (Types.INT32,)),
    **dict.fromkeys(["MaxPool", "TopK"], (None, Types.INT64)),
    "com.microsoft.SkipLayerNormalization": (None,),
    "com.microsoft.SkipSimplifiedLayerNormalization": (None,),
    "DynamicQuantizeLinear": (Types.UINT8, Types.FLOAT, Types.UINT8),
}
_LIKE_INPUT = {
    **dict.fromkeys(["CastLike", "RMSNormalization", "Where", "com.microsoft.QLinearWhere"], 1),
    **dict.fromkeys(["QLinearConv", "QLinearMatMul"], 7),
    "com.microsoft.QLinearConcat": 2,
    "OneHot": 2,
}


def output_types(node: Node) -> list[int]:
    """The element type of each output; 0 where it is not known."""

    def like(index: int) -> int:
        value = node.input(index)
        return value.dtype if value else 0

    op = node.op
    if op in _FIXED:
        return [like(0) if dtype is None else dtype for dtype in _FIXED[op]]
    if op in ("Cast", "BitCast"):
        return [node.attribute("to", 0)]
    if op in families.QUANTIZE:
        return [like(2) if node.input(2) else node.attribute("output_dtype") or Types.UINT8]
    if op in families.DEQUANTIZE:
        return [node.attribute("output_dtype") or like(1)]
    if op == "com.microsoft.QGemm":
        return [like(8) if node.input(8) else Types.FLOAT]
    if op == "ConstantOfShape":
        fill = node.attribute("value")
        return [Types.FLOAT if fill is None else fill.data_type]
    if op == "Dropout":
        return [like(0), Types.BOOL if node.opset >= 10 else like(0)]
    if op == "LayerNormalization":
        return [like(0), *[node.attribute("stash_type", Types.FLOAT)] * 2]
    return [like(_LIKE_INPUT.get(op, 0))] * len(node.outputs)

"""Which inputs of an op hold weights, and which only set it up: shapes, axes, indices, scales."""

from __future__ import annotations

from collections.abc import Iterator

from layoutopt.ir.model import Node, Value

RECURRENT = ("GRU", "LSTM", "RNN", "com.microsoft.DynamicQuantizeLSTM")
RUNNING_STATISTICS = ("mean", "variance")

_KERNEL = {1: "W", 2: "B"}
_FACTORS = {0: "A", 1: "B"}
_NORM = {1: "scale", 2: "bias"}

WEIGHTS: dict[str, dict[int, str]] = {
    **dict.fromkeys(["Conv", "ConvTranspose", "com.microsoft.FusedConv"], _KERNEL),
    "ConvInteger": {1: "W"},
    "DeformConv": {1: "W", 3: "B"},
    "QLinearConv": {3: "W", 8: "B"},
    **dict.fromkeys(["MatMul", "MatMulInteger"], _FACTORS),
    **dict.fromkeys(["Gemm", "com.microsoft.FusedGemm"], _FACTORS | {2: "C"}),
    "QLinearMatMul": {0: "A", 3: "B"},
    "com.microsoft.DynamicQuantizeMatMul": _FACTORS | {4: "C"},
    "com.microsoft.MatMulIntegerToFloat": _FACTORS | {6: "C"},
    "com.microsoft.QGemm": {0: "A", 3: "B", 6: "C"},
    **dict.fromkeys(RECURRENT, {1: "W", 2: "R", 3: "B", 7: "P"}),  # noqa: RUF024  # never edited
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization"], _NORM),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _NORM),
    "BatchNormalization": _NORM | dict(enumerate(RUNNING_STATISTICS, 3)),
    "PRelu": {1: "slope"},
}
"""The role of each input that is there to hold a weight."""

_DATA: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        [
            *("Expand", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"),
            *("Compress", "Gather", "GatherElements", "GatherND", "TopK", "Trilu"),
            *("GridSample", "Resize", "RoiAlign", "RotaryEmbedding", "STFT", "Upsample"),
            *("CastLike", "Clip", "Dropout", "DequantizeLinear", "QuantizeLinear"),
            *("com.microsoft.DequantizeLinear", "com.microsoft.QuantizeLinear"),
        ],
        (0,),
    ),
    **dict.fromkeys(
        [
            *("ConstantOfShape", "EyeLike", "OneHot", "Range", "Shape", "Size"),
            *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
            *("If", "Loop", "NonMaxSuppression", "RandomNormalLike", "RandomUniformLike"),
        ],
        (),
    ),
    "Attention": (0, 1, 2),
    "com.microsoft.QLinearAdd": (0, 3),
    "com.microsoft.QLinearMul": (0, 3),
}
"""The inputs whose elements reach the output, where that is not all of them.

Integers need no entry: outside `WEIGHTS`, they are never taken for parameters.
"""


def data_inputs(node: Node) -> Iterator[tuple[Value, str | None]]:
    """The inputs that may hold parameters, each with its role if it is meant for a weight."""
    roles = WEIGHTS.get(node.op, {})
    count = len(node.inputs)
    if node.op == "Scan":
        indices = list(range(max(count - node.attribute("num_scan_inputs", 0), 0), count))
    else:
        indices = sorted({0, *roles} if roles else _DATA.get(node.op, range(count)))
    for index in indices:
        if value := node.input(index):
            yield value, roles.get(index)

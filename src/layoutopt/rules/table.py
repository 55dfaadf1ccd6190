"""Every operator of the standard, with its rule or the reason why its layout is fixed."""

from __future__ import annotations

from typing import NamedTuple

from layoutopt.ir import families
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown
from layoutopt.options import Options
from layoutopt.rules import convolving, indexing, pointwise, products, quantized, reducing, sizing
from layoutopt.rules.choices import Context, Rule, RuleMaker
from layoutopt.rules.custom import declared
from layoutopt.rules.einsum import einsum
from layoutopt.rules.letters import Kind


class Family(NamedTuple):
    """Ops that are treated alike. `freedom` says in words which layouts they run in."""

    ops: frozenset[str]
    freedom: str
    make: RuleMaker | None = None


def _family(ops: str | frozenset[str], freedom: str, make: RuleMaker | None = None) -> Family:
    return Family(frozenset(ops.split()) if isinstance(ops, str) else ops, freedom, make)


_ANY = "runs in any layout"
_AXIS = "runs in any layout, with its axis remapped"
_AXES = "runs in any layout, with its axes remapped"
_ENTRIES = "runs in any layout, with its per-axis arguments permuted"
_CHANNELS_FIRST = "needs batch and channels first"

RULED = (
    _family(families.ACTIVATIONS | families.CONVERSIONS - {"Identity"}, _ANY, pointwise.unary),
    _family("DynamicQuantizeLinear", _ANY, pointwise.unary),
    _family("Dropout", f"{_ANY}, except in training mode", pointwise.dropout),
    _family(
        families.BROADCASTING | set(families.QUANTIZED_BROADCASTING),
        f"{_ANY}, with its broadcast operands realigned",
        pointwise.broadcasting,
    ),
    _family(
        families.BIASED_ACTIVATIONS, "needs the axis of its bias last", pointwise.biased_activation
    ),
    _family(
        families.QUANTIZE | families.DEQUANTIZE,
        f"{_ANY}: per tensor, per axis or blocked",
        pointwise.quantization,
    ),
    _family(families.REDUCTIONS, _AXES, reducing.reduction),
    _family("MeanVarianceNormalization", _AXES, reducing.mean_variance_norm),
    _family("CenterCropPad", _AXES, indexing.crop_pad),
    _family("Slice", _AXES, indexing.slicing),
    _family("ArgMax ArgMin", _AXIS, reducing.arg_reduction),
    _family("Concat com.microsoft.QLinearConcat", _AXIS, indexing.concat),
    _family("Split", _AXIS, indexing.split),
    _family("TopK", _AXIS, indexing.along_axis(-1)),
    _family("LpNormalization", _AXIS, indexing.along_axis(-1, Kind.ONE_AXIS)),
    _family("Compress LogCumSumExp", _AXIS, indexing.along_axis(0)),
    _family("CumProd CumSum", _AXIS, indexing.cumulative),
    _family("GatherElements Scatter ScatterElements", _AXIS, indexing.by_elements),
    _family("OneHot", _AXIS, indexing.one_hot),
    _family("Gather", "needs the axes of its indices side by side", indexing.gather),
    _family(
        families.SOFTMAXES,
        "runs in any layout from opset 13; before that, it needs its axes last",
        reducing.softmax,
    ),
    _family("Pad", _ENTRIES, sizing.pad),
    _family("Tile", _ENTRIES, sizing.tile),
    _family("Expand", _ENTRIES, sizing.expand),
    _family("ConstantOfShape", _ENTRIES, sizing.constant_of_shape),
    _family(
        "Resize Upsample",
        "runs in any layout if nearest, channels first or last if linear, else channels first",
        sizing.resize,
    ),
    _family(
        "LayerNormalization RMSNormalization", "needs its normalized axes last", reducing.layer_norm
    ),
    _family("Det Trilu", "needs its rows and columns last", indexing.matrices),
    _family(
        "BatchNormalization GroupNormalization InstanceNormalization LRN",
        _CHANNELS_FIRST,
        reducing.channel_norm,
    ),
    _family(families.GLOBAL_POOLS, _CHANNELS_FIRST, reducing.global_pool),
    _family(
        "com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool",
        "runs channels first or last",
        quantized.average_pool,
    ),
    _family("com.microsoft.QLinearSoftmax", f"{_AXIS}, if set to opset 13", quantized.softmax),
    _family(
        "com.microsoft.QGemm", "keeps its axes, though its weights absorb a shuffle", quantized.gemm
    ),
    _family("Conv", f"{_CHANNELS_FIRST}, though its weights absorb a shuffle", convolving.conv),
    _family(families.POOLS, f"{_CHANNELS_FIRST}, shuffled or not", convolving.pool),
    _family(
        "MatMul MatMulInteger QLinearMatMul",
        "needs its matrix axes last; its batch axes go in any order",
        products.matmul,
    ),
    _family("Gemm", "reads either factor transposed, but writes rows first", products.gemm),
    _family("Einsum", f"{_ANY}, with its equation rewritten", einsum),
)

STRUCTURAL = (
    _family(
        families.RESHAPES | {"Transpose"},
        "dissolves into the edge that it lies on, unless it cuts across axes that have moved",
    ),
    _family("Shape Size", "reads any layout"),
    _family("Constant", "is stored in the layout that its readers want"),
    _family("If Loop Scan", "passes a layout into and out of its bodies"),
)

FIXED = (
    _family(
        """Col2Im ConvInteger ConvTranspose DeformConv DepthToSpace GridSample MaxRoiPool MaxUnpool
        QLinearConv RoiAlign SpaceToDepth CausalConvWithState""",
        "is defined on channels-first data only",
    ),
    _family("GRU LSTM RNN", "needs time first: runtimes do not implement its other layout"),
    _family(
        """AffineGrid Attention DFT GroupedMatMul LinearAttention NegativeLogLikelihoodLoss
        NonMaxSuppression ReverseSequence RotaryEmbedding STFT SoftmaxCrossEntropyLoss
        TensorScatter ai.onnx.preview.FlexAttention""",
        "gives each axis a meaning by its position",
    ),
    _family("GatherND ScatterND", "holds tuples of indices that address axes by position"),
    _family("NonZero Unique", "lists its results in storage order"),
    _family(
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        "draws its numbers in storage order",
    ),
    _family("DequantizePacked Pack Unpack", "packs neighbours in storage order into one word"),
    _family(
        "BlackmanWindow EyeLike HammingWindow HannWindow ImageDecoder MelWeightMatrix Range",
        "generates its output in one layout",
    ),
    _family(
        """ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt
        SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
        SplitToSequence""",
        "works on sequences or optionals, whose members are given no layout",
    ),
    _family("StringNormalizer StringSplit TfIdfVectorizer", "works on lists of words"),
)

FIXED_DOMAINS = {
    "ai.onnx.ml": "works on rows of features, maps or labels",
    "ai.onnx.preview.training": "belongs to training, which is left alone",
}

FAMILIES = {op: family for family in (*RULED, *STRUCTURAL, *FIXED) for op in family.ops}


def rule_for(node: Node, context: Context, options: Options) -> Rule:
    """The rule of a node. Raises `Unknown` with the reason if its layout is fixed."""
    if node.op in options.rules:
        return declared(node, context, options.rules[node.op])
    if node.op in options.elementwise:
        return pointwise.broadcasting(node, context)
    family = FAMILIES.get(node.op)
    if family is None:
        domain = FIXED_DOMAINS.get(node.op.rpartition(".")[0])
        raise Unknown(f"it {domain}" if domain else f"there is no rule for {node.op}")
    if node.opaque:
        raise Unknown("no rule covers this version of it, or a caller sets its attributes")
    if node.op in families.RESHAPES:
        raise Unknown("it cuts across axes that have moved, or its sizes are not known")
    if family.make is None:
        raise Unknown(f"it {family.freedom}")
    return family.make(node, context)

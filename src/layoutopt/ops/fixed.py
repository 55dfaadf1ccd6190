"""Ops whose layout is fixed, each with the reason."""

from layoutopt.ir.dims import Dim, Shape, numel
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import shape_of
from layoutopt.ops.registry import CHANNELS_FIRST_ONLY, Family, define
from layoutopt.rules.shapes import same


def _recurrent_shapes(node: Node, facts: Facts) -> list[Shape]:
    steps, batch, _ = shape_of(node.input(0), 3)[:3]
    state = shape_of(node.input(1), 3)[0], batch, shape_of(node.input(2), 3)[1]
    return [(steps, *state), state, state]


def _recurrent_mult_adds(node: Node) -> Dim:
    """Each step of each sequence meets all of W and R, which hold every gate and direction."""
    steps = numel(shape_of(node.input(0), 3)[:2])
    return steps * (numel(shape_of(node.input(1))) + numel(shape_of(node.input(2))))


_RECURRENT = Family(
    "needs time first: runtimes do not implement its other layout",
    mult_adds=_recurrent_mult_adds,
    weights={1: "W", 2: "R", 3: "B", 7: "P"},
    recurrent=True,
)
define("GRU LSTM RNN", _RECURRENT)
define("ms.DynamicQuantizeLSTM", _RECURRENT, shape=_recurrent_shapes)

_IMAGE = Family(CHANNELS_FIRST_ONLY, channels_first=True)
define("MaxRoiPool MaxUnpool", _IMAGE)
define("GridSample RoiAlign", _IMAGE, data=(0,))
define("CausalConvWithState Col2Im", Family(CHANNELS_FIRST_ONLY))

_POSITIONAL = Family("gives each axis a meaning by its position")
define(
    """AffineGrid DFT GroupedMatMul LinearAttention NegativeLogLikelihoodLoss
    SoftmaxCrossEntropyLoss TensorScatter ai.onnx.preview.FlexAttention""",
    _POSITIONAL,
)
define("NonMaxSuppression", _POSITIONAL, data=(), searches=True)
define("ReverseSequence", _POSITIONAL, shape=same)
define("STFT", _POSITIONAL, data=(0,))

_RANDOM = Family("draws its numbers in storage order", random=True)
define("Bernoulli Multinomial RandomNormal RandomUniform", _RANDOM)
define("RandomNormalLike RandomUniformLike", _RANDOM, data=())

_LISTING = Family("lists its results in storage order")
define("NonZero", _LISTING, searches=True)
define("Unique", _LISTING)
define("DequantizePacked Pack Unpack", Family("packs neighbours in storage order into one word"))
define("StringNormalizer StringSplit TfIdfVectorizer", Family("works on lists of words"))
define(
    """ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt
    SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
    SplitToSequence""",
    Family("works on sequences or optionals, whose members are given no layout"),
)


FIXED_DOMAINS = {
    "ai.onnx.ml": "works on rows of features, maps or labels",
    "ai.onnx.preview.training": "belongs to training, which is left alone",
}

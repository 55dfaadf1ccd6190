"""Attention and rotary embeddings: the standard's, and onnxruntime's own."""

from collections.abc import Mapping

from layoutopt.ir.dims import Dim, Shape, divide, may_be_zero, numel, static
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape, shape_of
from layoutopt.ir.orders import EMPTY, Layout, permuted
from layoutopt.ops.registry import Family, define, fixed_types, type_of
from layoutopt.rules.axiswise import whole
from layoutopt.rules.rule import Candidate, Context, Rule, itself
from layoutopt.rules.shapes import same

_HEADS_FIRST = "reads heads first at rank 4, or tokens first at rank 3"
_NO_KERNEL_FROM = 25
"""From this opset on, onnxruntime 1.32 runs Attention as the ops that define it. Unlike its kernel,
those take empty operands, but only at rank 4."""


def _heads(node: Node, index: int, count: str) -> Shape:
    """The batch, heads, length and depth of an operand of rank 3 or 4."""
    shape, heads = shape_of(node.input(index), 3), node.attribute(count, 0)
    if len(shape) == 4:
        return shape
    depth = divide(shape[2], heads)
    if len(shape) != 3 or depth is None:
        raise Unknown("its number of heads is not known")
    return shape[0], heads, shape[1], depth


def _attention_shapes(node: Node, facts: Facts) -> list[Shape]:
    batch, heads, length, _ = _heads(node, 0, "q_num_heads")
    if node.opset < _NO_KERNEL_FROM:  # the kernel refuses a layer with no queries
        facts.rule_out_zero(length)
    presents = []
    for index in (1, 2):
        own = _heads(node, index, "kv_num_heads")
        past = shape_of(node.input(index + 3), 4)[2] if node.input(index + 3) else 0
        presents.append((facts.equate(batch, own[0]), own[1], own[2] + past, own[3]))
    facts.equate(presents[0][2], presents[1][2])
    depth, is_split = presents[1][3], len(input_shape(node)) == 4
    result = (batch, heads, length, depth) if is_split else (batch, length, heads * depth)
    keys = presents[0][2]  # onnx takes an unknown number for 0, so nothing may build on the scores
    scores = [(batch, heads, length, keys)] if isinstance(keys, int) else []
    return [result, *presents, *scores]


def _declared(node: Node) -> tuple[int, ...]:
    """onnx takes an unknown width of rank-3 values for 0, and builds the scores from what it knows
    of the queries, the values and the past."""
    return (0, 2, 4, 5) if node.output(3) else (2,)


def _is_misinferred(node: Node) -> bool:
    """Whether it gives its scores, or has values of rank 3 whose width cannot be declared."""
    values = node.input(2)
    shape = values.shape if values else None
    return bool(node.output(3)) or not shape or (len(shape) == 3 and not static(shape[2:]))


def _tokens_first(node: Node, inputs: tuple[int, ...], counts: Mapping[str, int]) -> Rule:
    """``b h t d -> b t (h d)``, for these inputs and the result. Attributes then hold the number
    of heads, and `counts` says which input each is taken from."""
    shapes = [whole(value, range(4)).shape for value in (*map(node.input, inputs), node.output(0))]
    if any(static(shape[1::2]) is None or EMPTY in shape for shape in shapes):
        raise Unknown("its number of heads or their size is not fixed")
    layouts = tuple(Layout(permuted(s, (0, 2, 1, 3)), (s[0], s[2], s[1] * s[3])) for s in shapes)
    attributes = {name: shapes[index][1] for name, index in counts.items()}
    candidate = Candidate(layouts, lambda: [itself(node, attributes=attributes)])

    def propose(port: int, layout: Layout) -> list[Candidate]:
        return [candidate] if layout.order == layouts[port].order else []

    return Rule(inputs, (0,), (propose,))


def _attention(node: Node, context: Context) -> Rule:
    if len(input_shape(node)) != 4:
        raise Unknown("reads tokens first already")
    if shape_of(node.input(1), 4)[1] != shape_of(node.input(2), 4)[1]:
        raise Unknown("its keys and values differ in their number of heads")
    dims = (*input_shape(node), *input_shape(node, 1))
    if node.proto and node.opset >= _NO_KERNEL_FROM and any(map(may_be_zero, dims)):
        raise Unknown("an operand may be empty, which onnxruntime then takes only at rank 4")
    return _tokens_first(node, (0, 1, 2), {"q_num_heads": 0, "kv_num_heads": 1})


def _rotary(node: Node, context: Context) -> Rule:
    if len(input_shape(node)) != 4:
        raise Unknown("reads tokens first already")
    if node.attribute("is_packed_batching"):
        raise Unknown("its sequences are packed")
    return _tokens_first(node, (0,), {"num_heads": 0})


def _mult_adds(node: Node) -> Dim:
    """Queries by keys, then scores by values: each element of Q and of Y meets every key."""
    keys = shape_of(node.input(1), 3)[-2]
    if past := node.input(4):
        keys += shape_of(past, 4)[-2]
    return keys * (numel(input_shape(node)) + numel(shape_of(node.output(0))))


def _packed_shape(node: Node, facts: Facts) -> Shape:
    """One weight projects the input to queries, keys and values."""
    widths = node.attribute("qkv_hidden_sizes") or [
        facts.quotient(shape_of(node.input(1), 2)[1], 3)
    ]
    return (*input_shape(node)[:-1], widths[-1])


def _multi_head_shape(node: Node, facts: Facts) -> Shape:
    queries = shape_of(node.input(0), 3)
    if len(queries) == 5:  # queries, keys and values are packed
        return (*queries[:2], queries[2] * queries[4])
    values = shape_of(node.input(2), 3) if node.input(2) else queries
    return (*queries[:2], values[1] * values[3] if len(values) == 4 else values[2])


def _grouped_shape(node: Node, facts: Facts) -> Shape:
    queries, heads = shape_of(node.input(0), 3), node.attribute("num_heads", 1)
    if node.input(1):
        return queries
    return (
        *queries[:2],
        facts.quotient(queries[2], heads + 2 * node.attribute("kv_num_heads", 0)) * heads,
    )


define(
    "Attention",
    Family(
        _HEADS_FIRST,
        _attention,
        lambda _: _HEADS_FIRST,
        attributes="""is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode
        right_window_size scale softcap softmax_precision""",
        tables=range(3, 7),  # the mask, the past and the lengths are the same at both ranks
        shape=_attention_shapes,
        mult_adds=_mult_adds,
        data=(0, 1, 2),
        declares=_declared,
        is_misinferred=_is_misinferred,
    ),
    types=lambda node: [type_of(node), type_of(node), type_of(node, 2), type_of(node)],
)
define(
    "RotaryEmbedding ms.RotaryEmbedding",
    Family(_HEADS_FIRST, _rotary, lambda _: _HEADS_FIRST, shape=same, data=(0,)),
    attributes="interleaved is_packed_batching num_heads rotary_embedding_dim scale",
    tables=range(1, 4),
)

_FUSED = Family("reads tokens first, and parts the heads itself", types=fixed_types(None))
define("ms.Attention", _FUSED, shape=_packed_shape, weights={1: "W", 2: "B"})
define(
    "ms.QAttention",
    _FUSED,
    shape=_packed_shape,
    weights={1: "W", 2: "B"},
    types=lambda node: [type_of(node, 2)],
)
define("ms.MultiHeadAttention", _FUSED, shape=_multi_head_shape)
define("ms.GroupQueryAttention", _FUSED, shape=_grouped_shape)

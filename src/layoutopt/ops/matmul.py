"""Matrix products."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

from onnx import TensorProto as Types

from layoutopt.ir.dims import Dim, Shape, broadcast, numel
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.names import Perm, inverse
from layoutopt.ir.operands import Unknown, input_shape, operand, shape_of
from layoutopt.ir.orders import EMPTY, Layout, transposed
from layoutopt.ops.matmul_forms import Suggestions
from layoutopt.ops.registry import (
    OPS,
    Family,
    define,
    fixed_types,
    is_constant,
    like,
    type_of,
    weight_index,
)
from layoutopt.rules.axiswise import (
    Arrangement,
    Form,
    aligned,
    axiswise,
    over_last_axis,
    own_layout,
    vector,
    whole,
)
from layoutopt.rules.labels import Kind, Operand
from layoutopt.rules.rule import Candidate, Context, In, Rule, edited, itself
from layoutopt.rules.shapes import broadcast_shapes, unknown_dims
from layoutopt.rules.windows import reindexing

_M, _K, _N = range(3)
_FLAGS = ("transBatchA", "transA"), ("transBatchB", "transB")


def _matmul_shape(node: Node, facts: Facts) -> Shape:
    a, b = (input_shape(node, index) for index in (0, weight_index(node)))
    if not a or not b:
        raise Unknown("an operand is a scalar")
    facts.equate(a[-1], b[-2] if len(b) > 1 else b[0])
    return (*broadcast_shapes([a[:-2], b[:-2]]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _matmul(node: Node, context: Context) -> Rule:
    """``b m k, b k n -> b m n``"""
    first, second = 0, weight_index(node)
    a, b = input_shape(node, first), input_shape(node, second)
    per_column = any(
        node.input(index) and numel(input_shape(node, index)) != 1 for index in OPS[node.op].vectors
    )
    if per_column and (len(a) < 2 or len(b) != 2):
        raise Unknown("its scales or zero points are per matrix")
    if min(len(a), len(b)) < 2:
        return _by_vector(node, context)
    batch = max(len(a), len(b)) - 2
    m, k, n = batch, batch + 1, batch + 2
    operands = [
        whole(node.input(first), [*range(batch + 2 - len(a), batch), m, k]),
        whole(node.input(second), [*range(batch + 2 - len(b), batch), k, n]),
        whole(node.output(0), [*range(batch), m, n]),
    ]
    suggestions = Suggestions(node, context, operands, m, k, n, per_column)
    return suggestions.rule((first, second))


def _by_vector(node: Node, context: Context) -> Rule:
    """``a b k, k -> a b`` or ``k, a k b -> a b``"""
    first, second = 0, weight_index(node)
    ends_in_vector = len(input_shape(node, second)) == 1
    index, other = (first, second) if ends_in_vector else (second, first)
    data, from_end = whole(node.input(index)), 1 if ends_in_vector else 2
    k = len(data.labels) - from_end
    if k < 0 or EMPTY in data.shape:
        raise Unknown("an operand is empty or a scalar")

    def lies(place: int) -> Callable[[Arrangement], bool]:
        return lambda a: a.position(k) == len(a.axes) - place

    forms = [Form(fits=lies(from_end))]
    if node.op == "MatMul":
        swapped = [itself(node, {0: In(1), 1: In(0)})]
        forms.append(Form(lambda _: swapped, lies(3 - from_end), rewrite="swap-matmul"))
    inputs = {index: data, other: vector(node.input(other), k)}
    result = [label for label in data.labels if label != k]
    return axiswise(node, context, *forms, inputs=inputs, result=result, kinds={k: Kind.ONE_AXIS})


def _by_rows(node: Node, context: Context) -> Rule:
    """``a b k -> a b n``, for onnxruntime's products by one quantized matrix."""
    if not (node.attribute("N") or len(input_shape(node, 1)) == 2):
        raise Unknown("its second factor is not one matrix")
    return over_last_axis(node, context)


def _packed_columns(node: Node) -> int:
    return int(node.attribute("N" if node.attribute("transB", 1) else "K", -1))


def _flagged(rank: int, swaps_batch: int, swaps_last: int) -> Perm:
    """The Transpose of a factor that a FusedMatMul's flags stand for."""
    perm = (*range(1, rank - 1), 0, rank - 1) if swaps_batch else tuple(range(rank))
    return (*perm[:-2], *perm[:-3:-1]) if swaps_last else perm


def _fused_perm(node: Node, index: int) -> Perm:
    return _flagged(len(shape_of(node.input(index), 2)), *map(node.attribute, _FLAGS[index]))


def _fused_shape(node: Node, facts: Facts) -> Shape:
    a, b = (tuple(input_shape(node, i)[axis] for axis in _fused_perm(node, i)) for i in (0, 1))
    return (*broadcast_shapes([a[:-2], b[:-2]]), a[-2], b[-1])


def _fused(node: Node, context: Context) -> Rule:
    """Each factor may be stored in any order that the flags can undo."""
    ranks = {len(input_shape(node, index)) for index in (0, 1)}
    if len(ranks) > 1 and (node.attribute("transBatchA") or node.attribute("transBatchB")):
        raise Unknown("the ranks of its operands do not fit")
    batch_flags = (0, 1) if len(ranks) == 1 and min(ranks) > 2 else (0,)
    options: tuple[dict[Layout, dict[str, int]], ...] = {}, {}
    for index, names in enumerate(_FLAGS):
        own, perm = own_layout(node.input(index)), _fused_perm(node, index)
        options[index][own] = {}
        for flags in () if is_constant(node.input(index)) else product(batch_flags, (0, 1)):
            stored = tuple(perm[axis] for axis in inverse(_flagged(len(perm), *flags)))
            options[index].setdefault(transposed(own.shape, stored), dict(zip(names, flags)))
    candidates = [
        Candidate((a, b), partial(edited, node, **options[0][a], **options[1][b]))
        for a, b in product(*options)
    ]
    return Rule((0, 1), (), (lambda port, layout: candidates[1:],))


def _matmul_mult_adds(node: Node) -> Dim:
    """``... m k, ... k n``, where a vector has no m or no n."""
    left, right = shape_of(node.input(0), 1), shape_of(node.input(weight_index(node)), 1)
    rows, columns = left[-2:-1], right[-1:] if len(right) > 1 else ()
    depth = broadcast(left[-1], right[-2:][0])
    return numel(broadcast_shapes([left[:-2], right[:-2]])) * numel((*rows, depth, *columns))


def _gemm_shape(node: Node, facts: Facts) -> Shape:
    a, b = operand(node, 0).shape, input_shape(node, weight_index(node))
    if a is None and node.opset < 29:
        a = unknown_dims(2)
    if not a or len(b) != 2:
        raise Unknown("its operands are not matrices")
    if node.attribute("transA", 0):
        a = (*a[:-2], *a[:-3:-1])
    inner, columns = b[::-1] if node.attribute("transB", 0) else b
    facts.equate(a[-1], inner)
    return (*a[:-1], columns)


def _gemm_factors(node: Node) -> list[Operand]:
    return [
        whole(node.input(0), [_K, _M] if node.attribute("transA") else [_M, _K]),
        whole(node.input(weight_index(node)), [_N, _K] if node.attribute("transB") else [_K, _N]),
    ]


def _gemm(node: Node, context: Context) -> Rule:
    """``m k, k n, m n -> m n``, with either factor perhaps transposed."""
    operands = _gemm_factors(node)
    if node.input(2):
        addend = aligned(node.input(2), 2)
        operands.append(addend._replace(labels=(_M, _N)[2 - len(addend.labels) :]))
    inputs = tuple(range(len(operands)))
    operands.append(whole(node.output(0), [_M, _N]))
    return Suggestions(node, context, operands, _M, _K, _N).rule(inputs)


def _quantized_gemm(node: Node, context: Context) -> Rule:
    """``m k, k n -> m n``, where only the indexes within ``k`` may be shuffled."""
    return Rule((0, 3), (), (reindexing(_gemm_factors(node), free=[_K]),))


def _gemm_mult_adds(node: Node) -> Dim:
    """Each row of the first operand meets the whole of the second."""
    rows = shape_of(node.input(0), 2)[1 if node.attribute("transA") else 0]
    return rows * numel(shape_of(node.input(weight_index(node)), 2))


_FACTORS = {0: "A", 1: "B"}
_MATMUL = Family(
    "needs its matrix axes last; its batch axes go in any order",
    _matmul,
    lambda _: "needs its matrix axes last",
    shape=_matmul_shape,
    mult_adds=_matmul_mult_adds,
    weights=_FACTORS,
)
define("MatMul", _MATMUL, ends_fusion=True)
define("MatMulInteger", _MATMUL, vectors=[3], types=fixed_types(Types.INT32), dynamic_kernel=True)
define("QLinearMatMul", _MATMUL, vectors=[4, 5], types=like(7), weights={0: "A", 3: "B"})
_FUSED = replace(_MATMUL, rule=_by_rows, tables=[1])
define("ms.DynamicQuantizeMatMul", _FUSED, vectors=[2, 3, 4], weights=_FACTORS | {4: "C"})
define(
    "ms.MatMulIntegerToFloat", _FUSED, vectors=[3, 5, 6], weights=_FACTORS | {6: "C"}, types=like(2)
)
define("ms.GemmFastGelu", _FUSED, vectors=[2], weights=_FACTORS | {2: "C"})
define(
    "ms.MatMulNBits ms.MatMulBnb4",
    _FUSED,
    attributes="""K N accuracy_level bits block_size quant_type training_mode transB
    weight_prepacked""",
    tables=[1, 2, 3],
    vectors=[4, 5],
    shape=lambda node, facts: (*input_shape(node)[:-1], _packed_columns(node)),
    mult_adds=lambda node: numel(input_shape(node)) * max(_packed_columns(node), 0),
    weights={1: "B", 5: "C"},
)
_BY_FLAGS = "reads its factors in the orders that its flags name, and writes rows first"
define(
    "ms.FusedMatMul",
    Family(_BY_FLAGS, _fused, lambda _: _BY_FLAGS, shape=_fused_shape),
    attributes="alpha transA transB transBatchA transBatchB",
)

_GEMM = Family(
    "reads either factor transposed, but writes rows first",
    attributes="alpha beta transA transB",
    shape=_gemm_shape,
    mult_adds=_gemm_mult_adds,
    weights=_FACTORS | {2: "C"},
)
define("Gemm", _GEMM, rule=_gemm, needs=lambda _: "needs plain matrices, and writes rows first")
define("ms.FusedGemm", _GEMM, layout="needs its matrix axes last")
define(
    "ms.QGemm",
    _GEMM,
    layout="keeps its axes, though its weights absorb a shuffle",
    rule=_quantized_gemm,
    vectors=[4, 5],
    tables=[6],
    types=lambda node: [type_of(node, 8) if node.input(8) else Types.FLOAT],
    weights={0: "A", 3: "B", 6: "C"},
)

"""Patterns that bring all of an attention layer into the Attention op, whose rank-3 form needs no
Transposes."""

from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import Shape, static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import axis_of, input_shape, operand, shape_of
from layoutopt.ops.constants import contents, has_contents, is_quantized, scalar
from layoutopt.patterns.matching import SAME_OPS, Replacement, Site, pattern, require
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Argument, Out, Recipe, Sizes, Step, itself
from layoutopt.rules.shapes import replaced

_COPIES = ("Cast", "Identity")
_SCALINGS = ("Div", "Mul")
_CONVERSIONS = (*_COPIES, "DequantizeLinear", "QuantizeLinear")
_ON_SCORES = (*_SCALINGS, *_CONVERSIONS, "Add", "Max", "Reshape", "Sub", "Tanh", "Where")


@pattern("MatMul", "attention", after="Cast Identity Softmax Where", since=23)
def _decomposed(node: Node, site: Site) -> Replacement | None:
    """``softmax(scale * q @ kᵀ + mask) @ v``"""
    weights, guarded = _behind_nan_guard(_behind_copies(operand(node, 0), site), site)
    if (softmax := site.writer(weights, "Softmax", shared=True)) is None:
        return None
    scores, mask = _behind_copies(operand(softmax, 0), site), None
    if addition := site.writer(scores, "Add"):
        scores, mask = sorted(addition.reads(), key=lambda each: not _is_product(each, _SCALINGS))
    scores, scale = _behind_scaling(scores, site)
    if (product := site.writer(scores, "MatMul")) is None:
        require(not _is_product(scores, _ON_SCORES), "its scores get more than a scale and a mask")
        return None
    (queries, first), (keys, second) = (_behind_scaling(each, site) for each in product.reads())
    values, scale = operand(node, 1), scale * (first * second)

    q, kt, v, p = (each.shape or () for each in (queries, keys, values, weights))
    require(not is_quantized(product) and not is_quantized(node), "it is quantized")
    require(values.dtype in (Types.FLOAT, Types.FLOAT16), "its type is not float32 or float16")
    require(len(q) == len(kt) == len(v) == len(p) == 4, "its operands do not all have four axes")
    require(axis_of(softmax, -1, 4) == 3, "its Softmax does not run along the last axis")
    require(site.is_private(weights, 1 + guarded), "the result of its Softmax is needed elsewhere")
    require(q[0] == kt[0] == v[0], "its keys or values may have another batch than its queries")
    require(q[1] == kt[1] == v[1], "its keys or values may have other heads than its queries")
    require(static((q[1], q[3], v[3])), "the number or the size of its heads is dynamic")
    require(1e-6 < scale < 1e6, "its scale is not between 1e-6 and 1e6")
    follows_search = static((*q, *kt)) is None and product in site.stripped.after_searches
    may_be_empty = follows_search or 0 in (*q, *kt, *v)
    require(not may_be_empty, "an operand may be empty, which onnxruntime's Attention refuses")
    if mask:  # It may be larger than the scores, but the op never broadcasts its operands to it.
        require(mask.dtype == Types.FLOAT, "its mask is not float32")
        require(len(mask.shape or ()) >= (1 if p[2] == q[2] else 2), "its mask has too few axes")
        require(p[0] == q[0], "its mask may have another batch than its queries")
        require(p[1] == q[1], "its mask may have other heads than its queries")
        require(p[3] == kt[3], "its mask may have another length than its keys")

    def recipe() -> Recipe:
        writer = StepWriter(node)
        inputs: list[Argument] = [queries, writer.add("Transpose", keys, perm=[0, 1, 3, 2]), values]
        if mask:
            if p[2] != q[2]:
                inputs[0] = writer.add("Expand", queries, Sizes((1, 1, shape_of(mask)[-2], 1)))
            inputs.append(_as_attention_mask(writer, mask, (q[2], kt[3]), keeps_nan=not guarded))
        writer.add("Attention", *inputs, scale=scale)
        return writer.recipe()

    return {node: recipe}


def _is_product(value: Value, past: tuple[str, ...]) -> bool:
    while (node := value.producer) and node.op in past:
        value = max(node.reads(), key=lambda each: (len(each.shape or ()), nominal_bytes(each)))
    return node is not None and node.op == "MatMul"


def _behind_copies(value: Value, site: Site) -> Value:
    while (node := value.producer) and node.op in _CONVERSIONS:
        is_copy = node.op in _COPIES and operand(node, 0).dtype == value.dtype
        may_pass = is_copy or site.overlooks("it changes type on the way to or from its Softmax")
        if not may_pass or not site.writer(value, node.op):
            break
        value = operand(node, 0)
    return value


def _behind_nan_guard(value: Value, site: Site) -> tuple[Value, bool]:
    """PyTorch gives a wholly masked row zeros: ``where(isnan(p), 0, p)``."""
    if where := site.writer(value, "Where"):
        test, fill, weights = where.reads()
        is_nan = site.writer(test, "IsNaN")
        is_guard = is_nan and is_nan.input(0) is weights and scalar(fill) == 0
        if is_guard and value.shape == weights.shape:
            return weights, True
    return value, False


def _behind_scaling(value: Value, site: Site) -> tuple[Value, float]:
    if (node := value.producer) and node.op in _SCALINGS and len(node.reads()) == 2:
        data, constant = node.reads()
        if node.op == "Mul" and not has_contents(constant):
            data, constant = constant, data
        factor = scalar(constant)
        if factor and data.shape == value.shape and site.writer(value, node.op):
            return data, factor if node.op == "Mul" else 1 / factor
    return value, 1.0


def _as_attention_mask(writer: StepWriter, mask: Value, size: Shape, keeps_nan: bool) -> Argument:
    """A mask under which the op treats a wholly masked row as the decomposition did.

    onnxruntime gives zeros for a row that is all -inf or all the lowest number. The decomposition
    gives NaN for the first, unless it guards against that, and a plain average for the second.
    """
    lowest = np.finfo(np.float32).min
    result: Argument = mask
    if not has_contents(mask) or (contents(mask).max(-1) <= lowest).any():
        is_lowest = writer.add("Equal", mask, np.array(lowest))
        result = writer.add("Where", is_lowest, np.array(np.nextafter(lowest, np.float32(0))), mask)
        if keeps_nan:
            highest = writer.add("ReduceMax", mask, np.array([-1], np.int64))
            result = writer.add("Add", result, writer.add("Sub", highest, highest))
    own = shape_of(mask)[-2:]
    if own != size:  # the op does not broadcast these two axes
        lacking = tuple(1 if has == dim else dim for has, dim in zip((1, *own)[-2:], size))
        result = writer.add("Expand", result, Sizes(lacking))
    return result


@pattern("Attention", SAME_OPS, after="Reshape", always_pays=True)
def _repeated_heads(node: Node, site: Site) -> Replacement | None:
    """The op repeats each key and value head for its group of query heads by itself."""
    keys, values = (_before_repeating(operand(node, index), site) for index in (1, 2))
    if not keys or not values or len(input_shape(node)) != 4:
        return None

    require(shape_of(keys)[1] == shape_of(values)[1], "it repeats its keys and values unequally")
    require(not node.input(4) and not any(node.outputs[1:3]), "its cache holds repeated heads")

    attributes = {"kv_num_heads": None, "q_num_heads": None}
    return {node: lambda: [itself(node, {1: keys, 2: values}, attributes)]}


def _before_repeating(value: Value, site: Site) -> Value | None:
    """``b h t d -> b h 1 t d -> b h g t d -> b (h g) t d``"""
    merging = site.writer(value, "Reshape")
    expand = merging and site.writer(merging.input(0), "Expand")
    widening = expand and site.writer(expand.input(0), "Reshape", "Unsqueeze")
    if not widening or not expand or len(shape_of(source := operand(widening, 0))) != 4:
        return None
    batch, heads, length, depth = shape_of(source)
    group = shape_of(expand.output(0), 3)[2]
    shapes = input_shape(expand), expand.outputs[0] and expand.outputs[0].shape, value.shape
    wanted = ((batch, heads, each, length, depth) for each in (1, group))
    fits = shapes == (*wanted, (batch, heads * group, length, depth)) and isinstance(group, int)
    return source if fits else None


@pattern("Attention", SAME_OPS, after="Concat", always_pays=True)
def _cache(node: Node, site: Site) -> Replacement | None:
    """The op appends the new keys and values to the past ones by itself."""
    keys, values = (_appending(node, index, site) for index in (1, 2))
    if not keys or not values or any(node.inputs[4:]) or any(node.outputs[1:3]):
        return None
    earlier = site.graph.nodes[: site.graph.nodes.index(node)]
    readers = [each for index in (1, 2) for each in site.readers[operand(node, index)]]
    sizes = {each: _measured(each, site) for each in readers if each in earlier}

    windowed = any(node.attribute(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    require(not node.attribute("is_causal"), "taking over its cache would shift its causal mask")
    require(not windowed, "taking over its cache would shift its window")
    agree = any(input_shape(keys, i)[2] == input_shape(values, i)[2] for i in (0, 1))
    require(agree, "its cache may hold more keys than values, or fewer")
    require(0 not in (*input_shape(keys), *input_shape(values)), "its cache is always empty")
    lengths = [input_shape(join, 1)[2] for join in (keys, values)]
    grows = input_shape(node)[2] in lengths or any(isinstance(n, int) and n for n in lengths)
    require(grows, "its cache may get no new keys, which onnxruntime refuses")
    require(all(sizes.values()), "its cache is read before it runs")

    known: Replacement = {each: partial(_written_out, dims) for each, dims in sizes.items()}
    dropped = {keys: Recipe, values: Recipe}
    return {node: partial(_with_cache, node, keys, values), **dropped, **known}


def _appending(node: Node, index: int, site: Site) -> Node | None:
    """The Concat of past and new tokens that gives an Attention this input, and no other."""
    joined = operand(node, index)
    join = site.writer(joined, "Concat", shared=True)
    if not join or len(join.inputs) != 2 or node.inputs.count(joined) > 1:
        return None
    ranks = {len(shape_of(each)) for each in (operand(node, 0), joined, *join.inputs)}
    return join if ranks == {4} and axis_of(join, 0, 4) == 2 else None


def _measured(reader: Node, site: Site) -> Shape:
    """The result of a Shape node, if that is known. Otherwise it is empty."""
    sizes = reader.output(0) if reader.op == "Shape" and site.may_change(reader) else None
    return tuple(sizes.data) if sizes and sizes.data is not None else ()


def _written_out(sizes: Shape) -> Recipe:
    return [Step("Identity", [Sizes(sizes)], [Out(0)])]


def _with_cache(node: Node, keys: Node, values: Node) -> Recipe:
    # A Concat lets an empty past have any batch, and the op does not.
    writer, inputs = StepWriter(node), dict[int, Argument]()
    for index, join in enumerate((keys, values), 1):
        past, new = join.reads()
        fitting = replaced(shape_of(new), 2, shape_of(past)[2])
        inputs |= {index: new, index + 3: writer.reshaped(past, past.shape, fitting)}
    step = itself(node, inputs)
    presents = (*filter(None, keys.outputs), *filter(None, values.outputs))
    return [*writer.steps, replace(step, outputs=[Out(0), *presents, *step.outputs[3:]])]

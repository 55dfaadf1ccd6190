"""Patterns that bring all of an attention layer into the Attention op, whose rank-3 form needs no
Transposes."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import Shape, static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import axis_of, input_shape, operand, shape_of
from layoutopt.patterns.matching import (
    SAME_OPS,
    Site,
    contents,
    has_contents,
    is_quantized,
    pattern,
    scalar,
)
from layoutopt.rules.choices import Argument, Out, Recipe, Sizes, Step, itself
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.shapes import replaced


@pattern("MatMul", "attention", after="Cast Identity Softmax Where", since=23)
def _decomposed(node: Node, site: Site) -> Recipe | None:
    """``softmax(scale * q @ kᵀ + mask) @ v``"""
    weights, values = node.inputs
    if not weights or not values or values.dtype not in (Types.FLOAT, Types.FLOAT16):
        return None
    weights, guarded = _behind_nan_guard(_behind_copies(weights, site), site)
    softmax = site.writer(weights, "Softmax", shared=guarded)
    if softmax is None or len(shape_of(weights)) != 4 or axis_of(softmax, -1, 4) != 3:
        return None
    scores, mask = _behind_copies(operand(softmax, 0), site), None
    if addition := site.writer(scores, "Add"):
        scores, mask = sorted(addition.reads(), key=lambda each: not _is_product(each))
    scores, scale = _behind_scaling(scores, site)
    if (product := site.writer(scores, "MatMul")) is None or is_quantized(product):
        return None
    (queries, first), (keys, second) = (_behind_scaling(each, site) for each in product.reads())
    q, kt, v = map(shape_of, (queries, keys, values))
    scale *= first * second
    if (
        not len(q) == len(kt) == len(v) == 4
        or not q[:2] == kt[:2] == v[:2]
        or not 1e-6 < scale < 1e6
    ):
        return None
    if static((q[1], q[3], v[3])) is None or 0 in (*q, *kt, *v) or is_quantized(node):
        return None
    if static((*q, *kt)) is None and product in site.stripped.after_searches:
        return None  # onnxruntime's Attention refuses an empty operand
    # A mask may be larger than the scores, but the op never broadcasts its operands to it.
    batch, heads, length, total = shape_of(weights)
    if mask and (mask.dtype != Types.FLOAT or (batch, heads, total) != (*q[:2], kt[3])):
        return None
    writer = StepWriter(node)
    inputs: list[Argument] = [queries, writer.add("Transpose", keys, perm=[0, 1, 3, 2]), values]
    if mask:
        if length != q[2]:
            inputs[0] = writer.add("Expand", queries, Sizes((1, 1, shape_of(mask, 2)[-2], 1)))
        inputs.append(_as_attention_mask(writer, mask, (q[2], kt[3]), keeps_nan=not guarded))
    writer.add("Attention", *inputs, scale=scale)
    return writer.recipe()


def _is_product(value: Value) -> bool:
    while (node := value.producer) and node.op in ("Div", "Mul"):
        value = max(node.reads(), key=lambda each: len(each.shape or ()))
    return node is not None and node.op == "MatMul"


def _behind_copies(value: Value, site: Site) -> Value:
    while (node := value.producer) and node.op in ("Cast", "Identity"):
        source = operand(node, 0)
        if source.dtype != value.dtype or not site.writer(value, node.op):
            break
        value = source
    return value


def _behind_nan_guard(value: Value, site: Site) -> tuple[Value, bool]:
    """PyTorch gives a wholly masked row zeros: ``where(isnan(p), 0, p)``."""
    if where := site.writer(value, "Where"):
        test, fill, weights = where.reads()
        is_nan = site.writer(test, "IsNaN")
        if (
            is_nan
            and is_nan.input(0) is weights
            and scalar(fill) == 0
            and value.shape == weights.shape
            and site.is_private(weights, 2)
        ):
            return weights, True
    return value, False


def _behind_scaling(value: Value, site: Site) -> tuple[Value, float]:
    node = value.producer
    if node and node.op in ("Div", "Mul") and any(map(scalar, node.reads())):
        found = site.with_constant(value, node.op)
        if found and (factor := scalar(found[1])) and found[0].shape == value.shape:
            return found[0], factor if node.op == "Mul" else 1 / factor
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
    own = shape_of(mask, 1)[-2:]
    if own != size:  # the op does not broadcast these two axes
        lacking = tuple(1 if has == dim else dim for has, dim in zip((1, *own)[-2:], size))
        result = writer.add("Expand", result, Sizes(lacking))
    return result


@pattern("Attention", SAME_OPS, after="Reshape", is_sure=True)
def _repeated_heads(node: Node, site: Site) -> Recipe | None:
    """The op repeats each key and value head for its group of query heads by itself."""
    keys, values = (_before_repeating(operand(node, index), site) for index in (1, 2))
    if not keys or not values or shape_of(keys)[1] != shape_of(values)[1]:
        return None
    if node.input(4) or any(node.outputs[1:3]) or len(input_shape(node)) != 4:
        return None
    return [itself(node, {1: keys, 2: values}, {"kv_num_heads": None, "q_num_heads": None})]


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


@pattern("Attention", SAME_OPS, after="Concat", is_sure=True)
def _cache(node: Node, site: Site) -> Recipe | None:
    """The op appends the new keys and values to the past ones by itself.

    A causal mask or a window would then be aligned differently, so such a layer stays as it is.
    """
    windowed = any(node.attribute(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    if any(node.inputs[4:]) or any(node.outputs[1:3]) or node.attribute("is_causal") or windowed:
        return None
    joins = [site.writer(node.input(index), "Concat", shared=True) for index in (1, 2)]
    keys, values = joins
    if not keys or not values or keys is values or len(input_shape(node)) != 4:
        return None
    earlier = site.graph.nodes[: site.graph.nodes.index(node)]
    for join in (keys, values):
        joined = join.outputs[0]
        if (
            len(join.inputs) != 2
            or not joined
            or len(shape_of(joined)) != 4
            or axis_of(join, 0, 4) != 2
        ):
            return None
        if node.inputs.count(joined) > 1:
            return None
        for reader in (each for each in site.readers[joined] if each in earlier):
            sizes = reader.output(0)
            if (
                reader.op != "Shape"
                or not site.may_change(reader)
                or not sizes
                or sizes.data is None
            ):
                return None
            site.others[reader] = [Step("Identity", [Sizes(tuple(sizes.data))], [Out(0)])]
        site.others[join] = []
    if all(input_shape(keys, index)[2] != input_shape(values, index)[2] for index in (0, 1)):
        return None  # only the sums of their lengths are sure to agree
    if 0 in (*input_shape(keys), *input_shape(values)):
        return None
    lengths = [input_shape(join, 1)[2] for join in (keys, values)]
    if input_shape(node)[2] not in lengths and not any(isinstance(n, int) and n for n in lengths):
        return None  # onnxruntime refuses a step without new keys
    # A Concat lets an empty past have any batch, and the op does not.
    writer, inputs = StepWriter(node), dict[int, Argument]()
    for index, join in enumerate((keys, values), 1):
        past, new = join.reads()
        fitting = replaced(shape_of(new), 2, shape_of(past)[2])
        inputs |= {index: new, index + 3: writer.reshaped(past, past.shape, fitting)}
    step = itself(node, inputs)
    presents = (*filter(None, keys.outputs), *filter(None, values.outputs))
    return [*writer.steps, replace(step, outputs=[Out(0), *presents, *step.outputs[3:]])]

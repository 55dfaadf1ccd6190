"""A batched product runs once for each of its heads, which then need no Transpose to part them."""

from functools import partial

import numpy as np

from layoutopt.ir.dims import static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import axis_of, input_shape, shape_of
from layoutopt.ops.constants import contents, has_contents, is_quantized
from layoutopt.ops.elementwise import is_elementwise
from layoutopt.ops.registry import OPS
from layoutopt.patterns.matching import Replacement, Site, pattern, require
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Argument, Recipe

_HEADS, _MOST_HEADS, _MOST_STEPS = -3, 16, 8


@pattern("MatMul", "slice-heads", since=11)
def _by_heads(node: Node, site: Site) -> Replacement | None:
    """``b h t d, b h d s -> b h t s``, with what follows it up to the next product."""
    batch, chain = shape_of(result := node.output(0), 3)[:-2], [node]
    if not isinstance(heads := batch[-1], int) or heads < 2 or len(input_shape(node, 1)) < 3:
        return None
    require(heads <= _MOST_HEADS, f"it has more than {_MOST_HEADS} heads")
    require(_can_slice(node), "it is quantized, or an operand's number of heads is not known")

    while result and site.is_private(result):
        reader = site.readers[result][0]
        if not site.may_change(reader) or not _can_slice(reader) or len(chain) == _MOST_STEPS:
            break
        if shape_of(reader.output(0))[:-2] != batch:
            break
        chain.append(reader)
        result = None if reader.op == "MatMul" else reader.output(0)
    site.taken.update(chain)
    own = {v for each in chain for v in each.reads() if has_contents(v) and site.is_private(v)}
    return {chain[-1]: partial(_for_each_head, chain, heads, own)}


def _can_slice(node: Node) -> bool:
    shapes = [shape_of(value) for value in node.reads()]
    if node.op == "Softmax":
        is_apart = (
            axis_of(node, -1 if node.opset >= 13 else 1, len(shapes[0])) >= len(shapes[0]) - 2
        )
    elif node.op == "MatMul":
        is_apart = min(map(len, shapes)) > 1
    else:
        is_apart = is_elementwise(node.op) and "." not in node.op and not OPS[node.op].wraps
    known = all(static(shape[_HEADS:-2]) is not None for shape in shapes)
    return is_apart and known and len(node.outputs) == 1 and not is_quantized(node)


def _for_each_head(chain: list[Node], heads: int, own: set[Value]) -> Recipe:
    writer, results = StepWriter(chain[-1]), []

    def part(value: Value | None, head: int) -> Argument:
        if not value or shape_of(value)[_HEADS:-2] != (heads,):
            return value
        if value not in own:
            return writer.add("Slice", value, *np.array([[head], [head + 1], [_HEADS]], np.int64))
        stored = contents(value)[..., head : head + 1, :, :]
        is_second = value is chain[0].input(1) and stored.ndim <= len(input_shape(chain[0]))
        is_matrix = is_second and {*stored.shape[:-2]} == {1}  # a GPU takes only such a weight
        return stored.reshape(stored.shape[-2:]) if is_matrix else stored

    for head in range(heads):
        made: dict[Value | None, Argument] = {}
        for node in chain:
            inputs = [made[value] if value in made else part(value, head) for value in node.inputs]
            made[node.output(0)] = writer.add(node.op, *inputs, **node.attributes())
        results.append(made[chain[-1].output(0)])
    writer.add("Concat", *results, axis=_HEADS)
    return writer.recipe()

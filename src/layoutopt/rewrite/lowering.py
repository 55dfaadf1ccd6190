"""Gives each kernel op the layout that a channels-last consumer will run it in.

Such a consumer puts a Transpose before and after each of these ops, and cancels those that meet
their inverse. So a Transpose in the file that lies right beside the op costs nothing, and the
planner is left with a graph in which the op reads and writes channels last.
"""

from layoutopt.ir.copying import copy_of
from layoutopt.ir.dtypes import MOVABLE_TYPES
from layoutopt.ir.model import Model, Node, Value
from layoutopt.ir.names import Namer, Perm, inverse, moved
from layoutopt.ir.operands import shape_of, transpose_perm
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.plan.limits import exceeds_rank
from layoutopt.target.model import Target


def kernel_nodes(model: Model, target: Target) -> set[Node]:
    """The nodes that the target turns to channels last."""
    if target.kernel_layout != "channels-last":
        return set()
    ops = set(target.kernel_ops)
    return {node for node in model.nodes() if node.op in ops and _is_image_op(node)}


def _is_image_op(node: Node) -> bool:
    data, result = node.input(0), node.output(0)
    if not data or not result or node.opaque or node.sealed or any(node.outputs[1:]):
        return False
    ranks = {len(value.shape or ()) for value in (data, result)}
    return ranks in ({3}, {4}, {5}) and data.dtype in MOVABLE_TYPES and not is_constant(data)


def channels_last_perm(rank: int) -> Perm:
    return (0, *range(2, rank), 1)


def lowered(model: Model, target: Target, namer: Namer, max_rank: int | None = None) -> Model:
    """A copy with two inverse Transposes on each side of each kernel op. The inner is cancelled.

    A quantized op above `max_rank` gets none. They would break the limit, and the Reshapes that
    mend that could land inside its group.
    """
    model = copy_of(model)
    kernels = kernel_nodes(model, target)
    kernels -= {node for node in kernels if exceeds_rank(node, max_rank) and _is_quantized(node)}
    for graph in model.scopes():
        graph.nodes = [
            each
            for node in graph.nodes
            for each in (_wrapped(node, namer) if node in kernels else [node])
        ]
    return model


def _is_quantized(node: Node) -> bool:
    writer = node.reads()[0].producer
    return writer is not None and OPS[writer.op].dequantizes


def _wrapped(node: Node, namer: Namer) -> list[Node]:
    data, result = node.reads()[0], next(filter(None, node.outputs))
    perm = channels_last_perm(len(shape_of(data)))

    def like(value: Value, order: Perm) -> Value:
        shape = tuple(shape_of(value)[axis] for axis in order)
        return Value(
            namer.fresh(moved(value.name, order)), None, value.dtype, shape, described=True
        )

    def transpose(read: Value, written: Value, order: Perm, cancelled: bool) -> Node:
        name, edits = namer.fresh(f"{written.name}/Transpose"), {"perm": list(order)}
        written.producer = Node("Transpose", name, [read], [written], node.opset, edits=edits)
        written.producer.cancelled = cancelled
        return written.producer

    same, back = tuple(range(len(perm))), inverse(perm)
    outer_in, inner_in, inner_out, outer_out = (
        like(data, perm),
        like(data, same),
        like(result, same),
        like(result, perm),
    )
    node.inputs[0], node.outputs[0], inner_out.producer = inner_in, inner_out, node
    return [
        transpose(data, outer_in, perm, cancelled=False),
        transpose(outer_in, inner_in, back, cancelled=True),
        node,
        transpose(inner_out, outer_out, perm, cancelled=True),
        transpose(outer_out, result, back, cancelled=False),
    ]


def cancelled_transposes(model: Model, target: Target) -> set[Node]:
    """The Transposes of a model that lie right beside a kernel op, as the target cancels them."""
    kernels, found = kernel_nodes(model, target), set[Node]()
    for node in model.nodes() if kernels else ():
        if node.op == "Transpose" and node.reads()[0].producer in kernels:
            perm = transpose_perm(node)
            found.update([node] * (perm == channels_last_perm(len(perm))))
        elif node in kernels and (before := node.reads()[0].producer) and before.op == "Transpose":
            perm = transpose_perm(before)
            found.update([before] * (inverse(perm) == channels_last_perm(len(perm))))
    return found

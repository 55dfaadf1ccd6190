"""Branches that pinned sizes rule out.

For `squeeze` on a dynamic axis, PyTorch writes an If that squeezes only a size of 1. Once that axis
is pinned at another size, onnxruntime refuses the model for a branch that it would never take.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from layoutopt.files.weights import ArrayWeight
from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ir.names import Namer
from layoutopt.ir.operands import taken_branch


def empty_dead_branches(model: Model) -> bool:
    """Empties each branch that is never taken and cannot run. Returns whether there was any."""
    namer = Namer(value.name for scope in model.scopes() for value in scope.values())
    found = False
    for node in model.nodes():
        taken = taken_branch(node) if node.op == "If" and not node.opaque else None
        if taken and all(value.dtype for value in taken.outputs):
            dead = [body for body in node.bodies if body is not taken and _fails(body)]
            node.bodies = tuple(_emptied(b, taken, namer) if b in dead else b for b in node.bodies)
            found = found or bool(dead)
    return found


def _fails(graph: Graph) -> bool:
    return graph.fails or any(_fails(body) for node in graph.nodes for body in node.bodies)


def _emptied(body: Graph, taken: Graph, namer: Namer) -> Graph:
    """Each result is a scalar 0 of its type. It is cast, as an old Constant holds only floats."""
    zero = Value(namer.fresh("zero"), ArrayWeight(np.zeros((), np.float32), TensorProto.FLOAT))
    nodes = [Node("Constant", "", [], [zero], body.opset, edits={"value": zero.weight})]
    zero.producer = nodes[0]
    outputs, types = [], []
    for like in taken.outputs:
        result = Value(namer.fresh("never"))
        result.producer = Node("Cast", "", [zero], [result], body.opset, edits={"to": like.dtype})
        nodes.append(result.producer)
        outputs.append(result)
        types.append(helper.make_tensor_value_info(result.name, like.dtype, None))
    return replace(
        body, outputs=outputs, output_types=types, nodes=nodes, initializers={}, captures=[]
    )

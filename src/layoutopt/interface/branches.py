"""Removes dead branches that do not fit their data, since they keep a model from loading.

For `squeeze` on a dynamic axis, PyTorch writes an If that squeezes only a size of 1. Once a pinned
dim or a folded shape shows another size, onnxruntime refuses the model for that branch.
"""

from copy import copy
from itertools import filterfalse

import onnx

from layoutopt.errors import OptionError
from layoutopt.ir.dims import static
from layoutopt.ir.model import Capture, Graph, Model, Node, Value
from layoutopt.ir.names import Namer
from layoutopt.ir.operands import taken_branch
from layoutopt.options import Options
from layoutopt.rewrite.builder import Builder
from layoutopt.rewrite.cleanup import sweep
from layoutopt.serde.sealing import annotated_names
from layoutopt.shapes.declared import ask_onnx
from layoutopt.shapes.infer import infer_shapes


def mend_bodies(model: Model, options: Options, narrowed: bool) -> tuple[bool, Node | None]:
    """Drops the dead branches if one of them may keep the model from loading.

    Returns whether it did so, and a node that still does not fit its data, if there is one. If the
    inputs were `narrowed`, such a node raises OptionError instead.
    """
    if not narrowed and not (model.has_bodies and _misfit(model, options)):
        return False, None
    inlined = (narrowed or not options.holds_nodes) and _inline_branches(model, options)
    node = _misfit(model, options)
    if narrowed and (node or model.graph.fails):
        raise OptionError(f"{node or 'the model'} cannot run at the sizes given")
    return inlined, node


def _misfit(model: Model, options: Options) -> Node | None:
    """Finds a node that onnx would refuse, once a runtime's optimizer has folded the shapes."""
    found: list[Node] = []
    infer_shapes(model, options, visit=lambda graph: found.extend(filterfalse(_fits, graph.nodes)))
    return next(iter(found), None)


def _fits(node: Node) -> bool:
    if node.op == "If" and node.opset < 11:  # until then, both branches must give one shape
        shapes = ([static(value.shape) for value in body.outputs] for body in node.bodies)
        return all(len({*pair} - {None}) <= 1 for pair in zip(*shapes))
    if node.bodies or node.opaque or not node.inputs or not onnx.defs.has(node.op, node.opset):
        return True
    return ask_onnx(node.rewired(node.inputs, [v and Value(v.name) for v in node.outputs]))


def _inline_branches(model: Model, options: Options) -> bool:
    """Replaces each If whose condition is known by its branch. Returns whether there was any."""
    taken = {n: taken_branch(n) for n in model.nodes() if n.op == "If" and not n.sealed}
    if not any(taken.values()):
        return False
    names = [value.name for graph in model.scopes() for value in graph.values()]
    namer = Namer([*names, *(node.name for node in model.nodes())])
    kept = options.keep | annotated_names(model)
    for graph in reversed([*model.scopes()]):  # a branch is done before it is inlined
        stores = isinstance(graph.proto, onnx.GraphProto) and model.proto.ir_version > 3
        builder, old = Builder(graph, namer, takes_initializers=stores), copy(graph)
        for node in graph.nodes:
            if body := taken.get(node):
                _inline(node, body, builder)
            else:
                builder.append(node)
        graph.nodes, graph.initializers = builder.nodes, builder.initializers
        for node in graph.nodes:
            for value in filter(None, node.outputs):
                value.producer = node
        sweep(graph, old, (value for value in graph.values() if value.name in kept))
    infer_shapes(model, options)
    _inline_branches(model, options)  # the shapes of an inlined branch can decide another If
    return True


def _inline(node: Node, body: Graph, builder: Builder) -> None:
    for value in body.values():  # another body may have the same names
        value.name = builder.namer.fresh(value.name)
    results = [(inner, result) for inner, result in zip(body.outputs, node.outputs) if result]
    outside = {inner: result for inner, result in results if inner.producer and not inner.weight}
    outside |= {inner: outer for outer, inner in body.captures}
    outside |= {v: builder.store(v.name, weight) for v, weight in body.initializers.items()}
    for each in body.nodes:
        each.name = each.name and builder.namer.fresh(each.name)
        for operands in (each.inputs, each.outputs):
            operands[:] = [value and outside.get(value, value) for value in operands]
        for nested in each.bodies:
            nested.captures = [Capture(outside.get(a, a), b) for a, b in nested.captures]
        builder.append(each)
    for inner, result in results:
        if outside.get(inner) is not result:
            builder.add("Identity", [outside.get(inner, inner)], result)

"""Where tensors cross between scopes. Every tensor of one crossing shares a layout."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product, repeat
from typing import NamedTuple

import networkx as nx

from layoutopt.ir.model import FunctionKey, Graph, Model, Node, Value
from layoutopt.ir.operands import Unknown, shape_of, wrap_axis
from layoutopt.plan.strip import Slot
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, whole
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Rule
from layoutopt.serde.importer import OLDEST_OPSET, standard_opset

Read = tuple[Slot, Value | None]


class ScopeLink(NamedTuple):
    """Tensors that are read on one side of a boundary and written on the other."""

    nodes: list[Node]
    """The If, Loop or Scan, or every call of the function."""
    reads: list[Read]
    writes: list[Value | None]
    scan_axis: int | None = None
    """The axis that a scanned tensor has only outside the body."""


def scope_links(model: Model) -> Iterator[ScopeLink]:
    calls: dict[FunctionKey, list[Node]] = defaultdict(list)
    for node in model.nodes():
        if node.callee:
            calls[node.callee].append(node)
        elif node.bodies and not node.opaque and node.op in ("If", "Loop", "Scan"):
            yield from _captures(node)
            yield from _branches(node) if node.op == "If" else _loop(node)
    owners = [model.proto, *model.proto.functions]
    if all(standard_opset(owner) >= OLDEST_OPSET for owner in owners):  # all can hold a Transpose
        for key, callers in calls.items():
            has_kernel = key[0].startswith(("ai.onnx", "com.microsoft")) or not key[0]
            if not has_kernel and not model.functions[key].sealed:
                yield from _function(model.functions[key], callers)


def crossings(model: Model) -> nx.DiGraph:
    """Leads from each tensor to those that stand for it on the other side of a scope's boundary."""
    links = (link for link in scope_links(model) if link.scan_axis is None)
    pairs = (pair for link in links for pair in product(dict(link.reads).values(), link.writes))
    return nx.from_edgelist(filter(all, pairs), nx.DiGraph)


def _input(node: Node, index: int) -> Read:
    return (node, index), node.input(index)


def _output(graph: Graph, index: int) -> Read:
    return (graph, index), graph.outputs[index] if index < len(graph.outputs) else None


def _captures(node: Node) -> Iterator[ScopeLink]:
    inners: dict[Value, list[Value]] = defaultdict(list)
    for outer, inner in node.captures:
        inners[outer].append(inner)
    for outer, group in inners.items():
        yield ScopeLink([node], [((inner, 0), outer) for inner in group], [*group])


def _branches(node: Node) -> Iterator[ScopeLink]:
    for index, value in enumerate(node.outputs):
        yield ScopeLink([node], [_output(body, index) for body in node.bodies], [value])


def _loop(node: Node) -> Iterator[ScopeLink]:
    if len(node.bodies) != 1 or len(node.bodies[0].inputs) != len(node.inputs):
        return
    if node.op == "Scan" and node.opset < 9:
        return
    body = node.bodies[0]
    first, skipped = (2, 1) if node.op == "Loop" else (0, 0)
    states = len(node.inputs) - first - node.attribute("num_scan_inputs", 0)
    for index in range(states):
        reads = [_input(node, first + index), _output(body, skipped + index)]
        yield ScopeLink([node], reads, [body.inputs[first + index], node.output(index)])
    axes = node.attribute("scan_input_axes") or repeat(0)
    for index, axis in zip(range(first + states, len(node.inputs)), axes):
        yield ScopeLink([node], [_input(node, index)], [body.inputs[index]], axis)
    axes = node.attribute("scan_output_axes") or repeat(0)
    for index, axis in zip(range(states, len(node.outputs)), axes):
        yield ScopeLink([node], [_output(body, skipped + index)], [node.outputs[index]], axis)


def _function(function: Graph, callers: list[Node]) -> Iterator[ScopeLink]:
    for index, formal in enumerate(function.inputs):
        yield ScopeLink(callers, [_input(node, index) for node in callers], [formal])
    for index in range(len(function.outputs)):
        yield ScopeLink(callers, [_output(function, index)], [n.output(index) for n in callers])


def link_rule(link: ScopeLink, context: Context) -> Rule:
    """``a b c -> a b c``. A scanned tensor has one more label outside, which stays in place."""
    values = [*(value for _, value in link.reads), *filter(None, link.writes)]
    ranks = [len(shape_of(value)) for value in values]
    rank = max(ranks)
    axis = None if link.scan_axis is None else wrap_axis(link.scan_axis, rank)
    if rank - min(ranks) != (axis is not None):
        raise Unknown("the ranks on its two sides do not fit")
    inside = [label for label in range(rank) if label != axis]
    operands = [whole(value, None if own == rank else inside) for value, own in zip(values, ranks)]
    sizes = [{dict(zip(*each[:2])).get(label) for each in operands} for label in range(rank)]
    kinds = {
        label: Kind.WHOLE
        for label, seen in enumerate(sizes)
        if len(seen) > 1 or not isinstance(next(iter(seen)), int)
    }

    def fits(arrangement: Arrangement) -> bool:
        return axis is None or arrangement.position(axis) == axis

    form = Form(fits=fits)
    return axiswise(
        None, context, form, inputs=dict(enumerate(operands)), kinds=kinds, same_rank=True
    )

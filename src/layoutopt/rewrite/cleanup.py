"""Drops what a rewrite made dead, and keeps names apart."""

from collections.abc import Iterable

from layoutopt.ir.model import Graph, Model, Value
from layoutopt.ir.names import Namer


def sweep(graph: Graph, old: Graph, kept: Iterable[Value]) -> None:
    """Removes from `graph` what nothing reads, unless nothing read it in `old` either."""
    idle = set(old.values()).difference(old.outputs)
    for node in old.nodes:
        idle.difference_update(node.reads() if node.bodies else node.inputs)
    live = {*graph.outputs, *graph.inputs, *kept}
    nodes = []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs) or idle.issuperset(filter(None, node.outputs)):
            nodes.append(node)
            live.update(node.reads())
    graph.nodes = nodes[::-1]
    graph.initializers = {v: w for v, w in graph.initializers.items() if v in live or v in idle}
    graph.captures = [capture for capture in graph.captures if capture.inner in live]


def separate_names(model: Model, namer: Namer) -> None:
    """Renames each tensor whose name is already visible where it is defined.

    That happens to copies of one node, and in a body when a tensor of the same name has moved
    ahead of it. If that body is sealed, it is the outer tensor that gives way.
    """
    for top in (model.graph, *model.functions.values()):
        if not top.sealed:
            _separate(top, {}, {value.name: value for value in top.outputs}, namer)


def _separate(
    graph: Graph, visible: dict[str, Value], claimed: dict[str, Value], namer: Namer
) -> None:
    added: list[str] = []

    def define(value: Value) -> None:
        outer = visible.get(value.name)
        if graph.sealed:
            if outer and outer.producer and value.producer and claimed.get(value.name) is not outer:
                outer.name = namer.fresh(outer.name)
            return
        if outer or claimed.get(value.name, value) is not value:
            value.name = namer.fresh(value.name)
        visible[value.name] = value
        added.append(value.name)

    for value in dict.fromkeys([*graph.inputs, *graph.initializers]):
        define(value)
    for node in graph.nodes:
        for body in node.bodies:
            _separate(body, visible, claimed if body.sealed else {}, namer)
        for value in filter(None, node.outputs):
            define(value)
    for name in added:
        del visible[name]

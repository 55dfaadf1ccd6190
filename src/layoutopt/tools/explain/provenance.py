"""Tells which Transposes of one version of a model are gone from another version.

A Transpose is identified by what it converts: a source tensor of the given model, and the layers
that read the result. A *source* is a model input or the result of a layer, and it stands for all
its transposed, reshaped and activated copies. The rewrite stage names each new tensor after the one
that it replaces, so the names lead back to the source in every version.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from networkx.utils import UnionFind

from layoutopt.ir.model import FunctionKey, Graph, Model, Node, Value
from layoutopt.ir.names import origin
from layoutopt.ops.registry import OPS, is_constant, is_view

SourceName = tuple[FunctionKey | None, str]
"""The function that holds a tensor of the given model, if any, and the tensor's name."""


class Provenance:
    """Maps each tensor of `model` to its source in the `given` model, or else in `model` itself."""

    def __init__(
        self, model: Model, given: "Provenance | None" = None, cancelled: Collection[Node] = ()
    ) -> None:
        self.model, self.given = model, given
        self.sources: dict[Value, SourceName] = {}
        self.by_name: dict[SourceName, SourceName] = {}
        self.readers: dict[Node, set[SourceName]] = {
            node: set()
            for node in model.nodes()
            if node.op == "Transpose" and node not in cancelled
        }
        """This holds each Transpose that runs, with what its readers write."""
        for function, graph in [(None, model.graph), *model.functions.items()]:
            self._trace(graph, function)

    def _trace(self, graph: Graph, function: FunctionKey | None) -> None:
        def note(value: Value, operand: Value | None = None) -> None:
            name, base = (function, value.name), (function, origin(value.name)[0])
            known = self.given and (self.given.by_name.get(name) or self.given.by_name.get(base))
            self.sources[value] = known or (self.sources[operand] if operand else name)
            self.by_name[name] = self.sources[value]
            self.by_name.setdefault(base, self.sources[value])

        for outer, inner in graph.captures:
            self.sources[inner] = self.sources[outer]
        for value in (*graph.inputs, *graph.initializers):
            note(value)
        for node in graph.nodes:
            for body in node.bodies:
                self._trace(body, function)
            # A tensor that is new inside a rewritten layer counts as a copy of its first operand.
            is_copy = self.given or _is_on_an_edge(node)
            for value in filter(None, node.outputs):
                note(value, node.input(0) if is_copy else None)
            if not _is_on_an_edge(node) and (result := node.output(0)):
                for transpose in self._transposes_before(node):
                    self.readers[transpose].add(self.sources[result])

    def _transposes_before(self, layer: Node) -> Iterator[Node]:
        for value in layer.reads():
            while (node := value.producer) and _is_on_an_edge(node):
                if node in self.readers:
                    yield node
                value = node.reads()[0]

    def source_of(self, transpose: Node) -> SourceName:
        return self.sources[transpose.reads()[0]]

    def conversion_of(self, transpose: Node) -> Hashable:
        return self.source_of(transpose), frozenset(self.readers[transpose])

    def layer_results(self) -> Iterator[tuple[Node, Value]]:
        layers = (node for node in self.model.nodes() if not _is_on_an_edge(node))
        return ((node, value) for node in layers for value in node.outputs if value)


class Exchange(NamedTuple):
    """Some Transposes of an old version, and those that a new version has in their place."""

    old: list[Node]
    new: list[Node]


def exchanges(old: Provenance, new: Provenance) -> list[Exchange]:
    """Accounts for every Transpose of two versions of a model. The shapes of `old` are inferred.

    A Transpose that converts the same source in both is exchanged for its twin. Any other has gone
    or come because the layers beside it changed layout, so those around one connected set of such
    layers are exchanged together. If an exchange has nothing `new`, its Transposes are simply gone.
    """
    gone, come, twins = dict.fromkeys(old.readers), dict.fromkeys(new.readers), []
    for identity in (Provenance.conversion_of, Provenance.source_of):
        waiting = defaultdict(list)
        for node in reversed(come):
            waiting[identity(new, node)].append(node)
        for node in list(gone):
            if alike := waiting[identity(old, node)]:
                twins.append(Exchange([node], [twin := alike.pop()]))
                del gone[node], come[twin]

    regions = UnionFind()
    unchanged = {(new.sources[value], value.name) for _, value in new.layer_results()}
    for layer, result in old.layer_results():
        if (old.sources[result], result.name) not in unchanged and not is_constant(result):
            operands = (value for value in layer.reads() if not is_constant(value))
            regions.union(*(old.sources[value] for value in (result, *operands)))
    by_region = defaultdict[SourceName, Exchange](lambda: Exchange([], []))
    for node in gone:
        by_region[regions[old.source_of(node)]].old.append(node)
    for node in come:
        by_region[regions[new.source_of(node)]].new.append(node)
    if any(len(each.new) > len(each.old) for each in by_region.values()):
        return [*twins, Exchange([*gone], [*come])]  # one region pays for the gains of the others
    return [*twins, *by_region.values()]


def _is_on_an_edge(node: Node) -> bool:
    return bool(node.input(0)) and (is_view(node.op) or OPS[node.op].activation)

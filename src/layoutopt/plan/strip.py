"""Dissolves Transposes, Reshapes and pass-through activations into the edges of the graph.

What is left is *sources*, each a tensor that some layer writes, and their *uses*. A use sees its
source through a view: an order of the source's elements. In `LayerGraph.layers`, a networkx
graph, a source's writer has an edge to each reader. The model is not edited.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import chain

import networkx as nx

from layoutopt.ir.counting import runs_of_scopes
from layoutopt.ir.dims import atoms_of, numel
from layoutopt.ir.dtypes import IMPOSSIBLE_BYTES, is_packed, nominal_bytes
from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ir.operands import Unknown, perm_of
from layoutopt.ir.orders import (
    EMPTY,
    UNCHANGED,
    Layout,
    Order,
    compose,
    dims_of,
    loops_by_axis,
    permuted,
)
from layoutopt.ops.blocks import BLOCK_OPS, block_order
from layoutopt.ops.registry import OPS
from layoutopt.options import Options
from layoutopt.serde.sealing import annotated_names
from layoutopt.util.lean_graphs import LeanDiGraph

DEFAULT_MAX_RANK = 6
"""Unless the model has a higher rank already, or the caller sets another limit."""

Reader = Node | Graph | Value
Slot = tuple[Reader, int]
"""A place that reads a tensor: a node's input, a scope's output, a capture (by its inner value),
or a tensor that must keep its name (with the index KEPT)."""
KEPT = -1


class EdgeOps(IntEnum):
    """The most that the input model does on an edge."""

    NOTHING = 0
    RESHAPE = 1
    TRANSPOSE = 2


@dataclass(eq=False, slots=True)
class Source:
    value: Value
    graph: Graph
    uses: list[Use] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    """The views and activations that dissolved into its edges, in running order."""
    transposes: int = 0
    rank: int = 0
    """The highest on its edges."""

    @property
    def writer(self) -> Node | Value:
        return self.value.producer or self.value


@dataclass(eq=False, slots=True)
class Alias:
    """What a value is in terms of its source."""

    source: Source
    stage: Value
    """The source's own value, or the output of the last activation on the way."""
    order: Order
    crossed: EdgeOps
    alone: bool
    """Nothing else reads the values on the way."""
    transposes: int = 0
    reshapes: int = 0
    rank: int = 0
    """The highest of any Transpose on the way, and of any tensor between its two ends."""


@dataclass(eq=False, slots=True)
class Use:
    reader: Reader
    position: int
    value: Value
    alias: Alias

    @property
    def slot(self) -> Slot:
        return self.reader, self.position

    @property
    def layout(self) -> Layout:
        """What it reads in the input model, relative to the source."""
        return Layout(self.alias.order, dims_of(self.value))

    @property
    def needs_name(self) -> bool:
        """Whether it is the source itself that is an output, or is kept."""
        is_named = isinstance(self.reader, Graph) or self.position == KEPT
        return is_named and self.value is self.alias.source.value


def reader_at(slot: Slot) -> Node | Slot:
    return slot[0] if isinstance(slot[0], Node) else slot


def is_known(value: Value) -> bool:
    """Whether a value's contents are known, so that it can be had in any layout for free."""
    data = value.data
    if data is None or not data.dtype.hasobject:
        return data is not None
    return not all(
        any(atom.signed and atom.kind == "symbol" for atom in atoms_of(dim)) for dim in data.flat
    )


class LayerGraph:
    """A model with its data movement dissolved. `frozen` nodes are left as they are."""

    def __init__(self, model: Model, options: Options, frozen: Collection[Node] = ()) -> None:
        self.model, self.options, self.frozen = model, options, frozen
        self.runs = runs_of_scopes(model)
        by_op: dict[str, list[Node]] = defaultdict(list)
        for node in model.nodes():
            by_op[node.op].append(node)
        moved = [len(v.shape or ()) for node in by_op["Transpose"] for v in node.inputs if v]
        self.max_rank = options.max_rank or max([DEFAULT_MAX_RANK, *moved])
        self.kernels = [node for op in by_op if OPS[op].channels_first for node in by_op[op]]
        ranks = [len(v.shape or ()) for node in self.kernels for v in node.outputs if v]
        self.usual_rank = 4 + (max(ranks, default=0) > 4)
        self.dequantizes = any(OPS[op].dequantizes for op in by_op)
        self.recurs = any(OPS[op].recurrent for op in by_op)
        self.minds_recurrences = self.recurs and options.target.forbids(
            "recurrent-transpose-merged"
        )
        self.keep = options.keep | annotated_names(model)
        self.aliases: dict[Value, Alias] = {}
        self._types_only: set[Slot] = set()
        self.unsettled: dict[Source, None] = {}
        """The sources that have a Transpose on an edge, or a rank past the limit."""
        self.foldable: list[Node] = []
        """The Transposes whose result is known."""
        self.shape_readers: set[Node] = set()
        """The Shape and Size nodes, which do not care about the layout of what they read."""
        for graph in model.scopes():
            self._scope(graph)

    @cached_property
    def layers(self) -> LeanDiGraph:
        """Its nodes are the layers, the values that no layer writes, and the slots that no layer
        reads, such as outputs. An edge stands for all the uses between its two ends."""
        graph = LeanDiGraph()
        for source in dict.fromkeys([alias.source for alias in self.aliases.values()]):
            for use in source.uses:
                graph.add_edge(source.writer, reader_at(use.slot))
        return graph

    @cached_property
    def after_searches(self) -> set[object]:
        """The ops such as NonZero, which may come up empty, and all that they lead to."""
        searches = [
            node for node in self.layers if isinstance(node, Node) and OPS[node.op].searches
        ]
        return {*chain.from_iterable(nx.bfs_layers(self.layers, searches))}

    def release(self) -> None:
        """Breaks the cycles between sources and uses, so that their memory is free at once."""
        for alias in self.aliases.values():
            alias.source.uses.clear()
        self.aliases.clear()
        if "layers" in vars(self):
            self.layers.clear()

    def is_used(self, slot: Slot) -> bool:
        """False where only the type or shape of an operand is read."""
        return slot not in self._types_only and slot[0] not in self.shape_readers

    def may_change(self, node: Node) -> bool:
        options = self.options
        if node.sealed or node.cancelled or node in self.frozen:
            return False
        if options.excluded_ops and not options.excluded_ops.isdisjoint(
            (node.op, node.op.rpartition(".")[2])
        ):
            return False
        selection = options.selection
        unlimited = not selection.include and not selection.exclude
        return unlimited or node.proto is None or selection.selects(node.label)

    def _scope(self, graph: Graph) -> None:
        reads: list[Value | None] = [*graph.outputs]
        for node in graph.nodes:
            if node.op in ("Shape", "Size") and self._reads_only_shape(node):
                self.shape_readers.add(node)
            else:
                reads += node.reads() if node.bodies else node.inputs
        kept = [v for v in graph.values() if v.name in self.keep] if self.keep else []
        readers = Counter([*reads, *kept])
        for value in (*graph.inputs, *graph.initializers, *(c.inner for c in graph.captures)):
            self._start(value, graph)
        for node in graph.nodes:
            if node.op == "Constant" and (constant := node.output(0)):
                self._start(constant, graph)
                continue
            if node in self.shape_readers or self._dissolve(node, readers):
                continue
            for index, read in enumerate(node.inputs):
                if index and node.op == "CastLike" and self.may_change(node):
                    self._types_only.add((node, index))
                elif read:
                    self._use(node, index, read)
            for outer, inner in node.captures if node.bodies else ():
                self._use(inner, 0, outer)
            for written in node.outputs:
                if written:
                    self._start(written, graph)
        for index, value in enumerate(graph.outputs):
            self._use(graph, index, value)
        for value in kept:
            self._use(value, KEPT, value)

    def _reads_only_shape(self, node: Node) -> bool:
        output = node.output(0)
        return bool(output and is_known(output)) and self.may_change(node)

    def _start(self, value: Value, graph: Graph) -> None:
        if value.shape is not None and (value.data is None or not is_known(value)):
            source = Source(value, graph)
            self.aliases[value] = Alias(source, value, UNCHANGED, EdgeOps.NOTHING, not value.weight)

    def _use(self, reader: Reader, position: int, value: Value) -> None:
        if alias := self.aliases.get(value):
            alias.source.uses.append(Use(reader, position, value, alias))

    def _dissolve(self, node: Node, readers: Counter[Value | None]) -> bool:
        """Makes `node` part of an edge, if it is a view or a pass-through activation."""
        op, family = node.op, OPS[node.op]
        moves = op == "Transpose" or op in BLOCK_OPS
        if (
            not (moves or family.reshapes or family.activation)
            or node.opaque
            or len(node.outputs) != 1
        ):
            return False
        read, written = node.input(0), node.outputs[0]
        if not read or not written or written.shape is None or not self.may_change(node):
            return False
        if is_known(written):
            self.foldable += [node] * (op == "Transpose")
            return False
        alias = self.aliases.get(read)
        if alias is None or self._marks_a_recurrence(node) or self._marks_an_unfold(node):
            return False
        source, stage, order, crossed = alias.source, alias.stage, alias.order, alias.crossed
        alone, rank = alias.alone and readers[read] == 1, alias.rank
        if family.activation:
            # With a second reader, running it in its input's layout may not be the best choice.
            if not alone or written.shape != read.shape:
                return False
            if any(each and each.shape not in ((), (1,)) for each in node.inputs[1:]):
                return False
            stage = written
        else:
            step = self._view(node, read, written)
            composed = None if step is None else compose(order, step)
            if composed is None or len(composed) > max(
                self.max_rank, DEFAULT_MAX_RANK, len(written.shape)
            ):
                return False
            if composed and loops_by_axis(Layout(composed, dims_of(written))) is None:
                return False  # its axes cut across those that moved, so no layout can pass
            regrouped = not composed and written.shape != source.value.shape
            if regrouped and is_packed(read.dtype) and not source.value.weight:
                return False
            order = composed
            crossed = max(crossed, EdgeOps.TRANSPOSE if moves else EdgeOps.RESHAPE)
        if op == "Transpose" or (read is not source.value and op != "Identity"):
            rank = max(rank, len(read.shape or ()))
        source.transposes += op == "Transpose"
        source.rank = max(source.rank, rank, len(written.shape))
        if op == "Transpose" or rank > (self.options.max_rank or rank):
            self.unsettled[source] = None
        transposes = alias.transposes + (op == "Transpose")
        reshapes = alias.reshapes + (family.reshapes and op != "Identity")
        source.nodes.append(node)
        self.aliases[written] = Alias(
            source, stage, order, crossed, alone, transposes, reshapes, rank
        )
        for index, argument in enumerate(node.inputs[1:], 1):
            if argument:
                self._use(node, index, argument)
        return True

    def _marks_a_recurrence(self, node: Node) -> bool:
        """Whether it is the Transpose or Reshape by which the target knows a recurrent layer."""
        if not self.minds_recurrences:
            return False
        for op in ("Reshape", "Transpose")[node.op != "Reshape" :]:
            if node.op != op or (writer := node.reads()[0].producer) is None:
                return False
            if op == "Transpose" and node.attribute("perm") != [0, 2, 1, 3]:
                return False
            node = writer
        return OPS[node.op].recurrent and node.attribute("direction") == "bidirectional"

    def _marks_an_unfold(self, node: Node) -> bool:
        """Whether it is the Transpose or Reshape after a Gather of rank 6. Qualcomm's provider
        lowers the rank of these three together, and of no Gather alone."""
        if node.op == "Reshape" and (before := node.reads()[0].producer):
            node = before
        if node.op != "Transpose" or len((read := node.reads()[0]).shape or ()) != 6:
            return False
        minds = self.options.target.forbids("high-rank-layer")
        return minds and read.producer is not None and read.producer.op == "Gather"

    def _view(self, node: Node, read: Value, written: Value) -> Order | None:
        """The order in which `node` writes what it reads, if that is proven."""
        before, after = dims_of(read), dims_of(written)
        if nominal_bytes(read) >= IMPOSSIBLE_BYTES:
            return None
        if node.op == "Transpose":
            try:
                perm = perm_of(node, len(before))
            except Unknown:
                return None
            fits = tuple(before[axis] for axis in perm) == after
            return permuted(before, perm) if fits else None
        if numel(before) != numel(after) or (EMPTY in before and node.op in ("Reshape", "Flatten")):
            return None
        if node.op in BLOCK_OPS:
            return block_order(node, before) if "depth-to-space" in self.options.rewrites else None
        return UNCHANGED

"""Dissolves Transposes, Reshapes and pass-through activations into the edges of the graph.

What is left is the layers, and the *sources* between them: the tensors that they write. Each *use*
of a source reads its elements in some order. `LayerGraph.graph` holds all this as a networkx graph.
The model is not edited.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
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
    natural,
    permuted,
)
from layoutopt.ops.blocks import BLOCK_OPS, block_order
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.options import Options
from layoutopt.serde.sealing import annotated_names
from layoutopt.target.execution import Execution, execution_of
from layoutopt.target.kernels import is_turned, turned
from layoutopt.target.workarounds import kept_nodes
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
    is_turned: bool = False
    """The consumer holds it channels last."""
    is_blocked: bool = False
    """If the consumer turns it, here or at a reader, it holds it in blocks."""

    @property
    def layout(self) -> Layout:
        """How it is held where it is written."""
        return self.held(natural(self.value), self.is_turned)

    def held(self, layout: Layout, is_turned: bool) -> Layout:
        return (turned(layout, self.is_blocked) if is_turned else None) or layout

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
    rank: int = 0
    """The highest of any Transpose on the way, and of any tensor between its two ends."""


@dataclass(eq=False, slots=True)
class Use:
    reader: Reader
    position: int
    value: Value
    alias: Alias
    is_turned: bool = False

    @property
    def held(self) -> Layout:
        """`layout`, as the consumer holds it."""
        return self.alias.source.held(self.layout, self.is_turned)

    def path(self) -> Iterator[Node]:
        """The nodes between it and its source, last first."""
        value: Value | None = self.value
        while value and value is not self.alias.source.value and (node := value.producer):
            yield node
            value = node.input(0)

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
        self.kept = dict(kept_nodes(model, options.target, options.max_rank))
        """The nodes that a workaround leaves as they are, each with the reason."""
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
        listed = (node for op in options.target.turned_ops for node in by_op.get(op, ()))
        self.turned = {node for node in listed if is_turned(node, options.target)}
        self.blocked = self.execution.blocked if options.target.is_blocked else set()
        self.sources: list[Source] = []
        self.keep = options.keep | annotated_names(model)
        self.aliases: dict[Value, Alias] = {}
        self._types_only: set[Slot] = set()
        self.seeds: dict[Source, None] = {}
        """The sources that have a Transpose on an edge, the consumer's own included, or a rank past
        the limit."""
        self.foldable: list[Node] = []
        """The Transposes whose result is known."""
        self.shape_readers: set[Node] = set()
        """The Shape and Size nodes, which do not care about the layout of what they read."""
        for graph in model.scopes():
            self._scope(graph)

    @cached_property
    def graph(self) -> LeanDiGraph:
        """The layer graph. An edge leads from each layer to the sources that it writes, and from
        each source to its readers: layers, or slots such as the outputs."""
        graph = LeanDiGraph()
        graph.add_edges_from((source.writer, source) for source in self.sources)
        graph.add_edges_from((s, reader_at(use.slot)) for s in self.sources for use in s.uses)
        return graph

    def layers_before(self, node: Node) -> Iterator[Node]:
        return _two_steps(self.graph.pred, node)

    def layers_after(self, node: Node) -> Iterator[Node]:
        return _two_steps(self.graph.succ, node)

    @cached_property
    def after_searches(self) -> set[object]:
        """The ops whose result may come up empty, and all that they lead to."""
        searches = [n for n in self.model.nodes() if OPS[n.op].searches and n in self.graph]
        return {*chain.from_iterable(nx.bfs_layers(self.graph, searches))} if searches else set()

    @cached_property
    def execution(self) -> Execution:
        """What the consumer executes for the model as it stands."""
        return execution_of(self.model, self.options.target)

    @cached_property
    def absorbed(self) -> set[Node]:
        moves = (move for move in self.execution.moves if move.is_absorbed)
        return {move.value.producer for move in moves if move.value.producer}

    def release(self) -> None:
        """Breaks the cycles between sources and uses, so that their memory is free at once."""
        for alias in self.aliases.values():
            alias.source.uses.clear()
        self.aliases.clear()
        self.sources.clear()
        if "graph" in vars(self):
            self.graph.clear()

    def is_used(self, slot: Slot) -> bool:
        """False where only the type or shape of an operand is read."""
        return slot not in self._types_only and slot[0] not in self.shape_readers

    def turns(self, slot: Slot) -> bool:
        """Whether the consumer turns what a slot reads."""
        reader, position = slot
        if isinstance(reader, Node) and reader in self.blocked:
            return not is_constant(reader.inputs[position])
        return position == 0 and reader in self.turned

    def may_change(self, node: Node) -> bool:
        options = self.options
        if node.sealed or node in self.frozen or node in self.kept:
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
            if OPS[node.op].measures and self._reads_only_shape(node):
                self.shape_readers.add(node)
            else:
                reads += node.reads() if node.bodies else node.inputs
        kept = [v for v in graph.values() if v.name in self.keep] if self.keep else []
        readers = Counter([*reads, *kept])
        for value in (*graph.inputs, *graph.initializers, *(c.inner for c in graph.captures)):
            self._start(value, graph)
        for node in graph.nodes:
            if not node.inputs and not node.bodies and (constant := node.output(0)):
                self._start(constant, graph)
                continue
            if node in self.shape_readers or self._dissolve(node, readers):
                continue
            for index, read in enumerate(node.inputs):
                if index in OPS[node.op].reads_type and self.may_change(node):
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
            turns = value.producer in self.turned or value.producer in self.blocked
            source = Source(
                value, graph, is_turned=turns, is_blocked=self.options.target.is_blocked
            )
            self.sources.append(source)
            self.aliases[value] = Alias(source, value, UNCHANGED, EdgeOps.NOTHING, not value.weight)

    def _use(self, reader: Reader, position: int, value: Value) -> None:
        if alias := self.aliases.get(value):
            use = Use(reader, position, value, alias, self.turns((reader, position)))
            alias.source.uses.append(use)
            if alias.source.is_turned != use.is_turned or (use.is_turned and alias.crossed):
                self.seeds[alias.source] = None

    def _dissolve(self, node: Node, readers: Counter[Value | None]) -> bool:
        """Makes `node` part of an edge, if it is a view or a pass-through activation."""
        op, family = node.op, OPS[node.op]
        moves = op == "Transpose" or op in BLOCK_OPS
        if (
            not (moves or family.reshapes or family.activation)
            or node.opaque
            or node in self.turned
            or len(node.outputs) != 1
        ):
            return False
        read, written = node.input(0), node.outputs[0]
        if not read or not written or written.shape is None or not self.may_change(node):
            return False
        if is_known(written):
            if op == "Transpose":
                self.foldable.append(node)
            return False
        alias = self.aliases.get(read)
        if alias is None:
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
            self.seeds[source] = None
        source.nodes.append(node)
        self.aliases[written] = Alias(source, stage, order, crossed, alone, rank)
        for index, argument in enumerate(node.inputs[1:], 1):
            if argument:
                self._use(node, index, argument)
        return True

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
        if node.op in BLOCK_OPS and "depth-to-space" in self.options.rewrites:
            mode, block = node.attribute("mode", "DCR"), node.attribute("blocksize")
            return block_order(node.op, mode, before, block)
        return None if node.op in BLOCK_OPS else UNCHANGED


def _two_steps(adjacency: Mapping[object, Iterable[object]], node: Node) -> Iterator[Node]:
    """The layers on the far side of a layer's sources."""
    beyond = (each for source in adjacency.get(node, ()) for each in adjacency[source])
    return (each for each in beyond if isinstance(each, Node))

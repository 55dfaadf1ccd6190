"""The in-memory model: values, the nodes between them, and the scopes that hold them.

Values are linked by identity; their names matter only to the importer and the exporter. Every
scope is closed: a body reads an outer value through one of its `captures`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import networkx as nx
import onnx

from layoutopt.files.folder import Folder
from layoutopt.files.weights import Array, Weight
from layoutopt.ir.attributes import NO_ATTRIBUTES, Attributes, attributes_of
from layoutopt.ir.dims import Dim, Shape

FunctionKey = tuple[str, str, str]
"""A model-local function's domain, name and overload."""

_outputs_of = attrgetter("outputs")


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor, or a sequence or optional (which has no dtype and no shape).

    `dtype`, `shape` and `data` are filled in by shape inference.
    """

    name: str
    weight: Weight | None = None
    """The contents of a Constant, or of an initializer that cannot be overridden."""
    dtype: int = 0
    """An ``onnx.TensorProto`` element type; 0 if unknown."""
    shape: Shape | None = None
    """None if not even the rank is known."""
    data: Array | None = None
    """The contents, if small and worked out. An array of objects holds symbolic dims."""
    producer: Node | None = None
    described: bool = False
    """Whether the pass made it, so that it gets a `value_info` entry if the model has any."""
    outer: Value | None = None
    """The value of an enclosing scope that it stands for in a body. Shape inference sets it."""

    def __repr__(self) -> str:
        return f"{self.name}{'' if self.shape is None else list(self.shape)}"


class Capture(NamedTuple):
    """A value of the enclosing scope, and what stands for it in a body."""

    outer: Value
    inner: Value


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One layer. An omitted optional input or output is None."""

    op: str
    """The op type, prefixed with ``domain.`` outside the standard domain."""
    name: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    opset: int
    """The version of the standard domain in this node's scope."""
    proto: onnx.NodeProto | None = None
    """Where its attributes and documentation come from; None for a node that the pass made."""
    edits: dict[str, Any] | None = None
    """Attributes that override those of `proto`. A value of None removes one."""
    bodies: tuple[Graph, ...] = ()
    """Its graph attributes, in the order of `proto`."""
    callee: FunctionKey | None = None
    opaque: bool = False
    """Its meaning is not known here: a newer op version, or attributes that a caller sets."""
    sealed: bool = False
    """It must stay as it is, and read and write its tensors under their names."""
    constrains_dims: bool = False
    """It would fail at other sizes, and shape inference learned a dim or a rank from that."""
    _stored: Attributes | None = None

    @property
    def stored(self) -> Attributes:
        """The attributes of `proto`."""
        if self._stored is None:
            self._stored = attributes_of(self.proto) if self.proto else NO_ATTRIBUTES
        return self._stored

    def attributes(self) -> dict[str, Any]:
        names = (*self.stored.protos, *(self.edits or ()))
        settings = {name: self.attribute(name) for name in names}
        return {name: setting for name, setting in settings.items() if setting is not None}

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value, with strings decoded."""
        if self.edits and name in self.edits:
            edited = self.edits[name]
            return default if edited is None else edited
        stored = self._stored or self.stored
        return stored.value(name) if name in stored.protos else default

    def rewired(self, inputs: list[Value | None], outputs: list[Value | None]) -> Node:
        """A copy with other operands. This is many times faster than ``dataclasses.replace``."""
        new = Node(self.op, self.name, inputs, outputs, self.opset, self.proto, self.edits)
        new.bodies, new.callee = self.bodies, self.callee
        new.opaque, new.sealed = self.opaque, self.sealed
        new._stored = self._stored
        return new

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def output(self, index: int) -> Value | None:
        return self.outputs[index] if index < len(self.outputs) else None

    def reads(self) -> list[Value]:
        """Its inputs, and the outer values that its bodies read."""
        values = [*filter(None, self.inputs)]
        if self.bodies:
            values += [capture.outer for capture in self.captures]
        return values

    @property
    def captures(self) -> list[Capture]:
        return [capture for body in self.bodies for capture in body.captures]

    @property
    def label(self) -> str:
        """Its name, or failing that the name of its first output."""
        return self.name or next((value.name for value in self.outputs if value), "")

    def __repr__(self) -> str:
        return f"{self.op} node {self.label!r}"


@dataclass(eq=False, slots=True, repr=False)
class Graph:
    """A scope: the main graph, a control-flow body or a function. `nodes` is in running order."""

    proto: onnx.GraphProto | onnx.FunctionProto
    opset: int
    inputs: list[Value]
    """What a caller feeds. In IR 3, initializers that are listed as inputs are not among them."""
    outputs: list[Value]
    input_types: list[onnx.ValueInfoProto]
    """The declaration of each input (and below, of each output); empty in a function."""
    output_types: list[onnx.ValueInfoProto]
    nodes: list[Node] = field(default_factory=list)
    initializers: dict[Value, Weight] = field(default_factory=dict)
    """Each initializer's contents, also of those that an input can override."""
    captures: list[Capture] = field(default_factory=list)
    sealed: bool = False
    """Nothing in it may change, not even a name."""
    fails: bool = False
    """Shape inference found a node that cannot run on the sizes that reach it."""

    def layers(self) -> nx.DiGraph:
        """The nodes as a networkx graph, with an edge from each producer to each of its readers."""
        layers, readers = nx.empty_graph(self.nodes, nx.DiGraph), readers_of(self.nodes)
        written = ((node, value) for node in self.nodes for value in node.outputs if value)
        layers.add_edges_from((node, each) for node, value in written for each in readers[value])
        return layers

    def scopes(self) -> Iterator[Graph]:
        """Yields this scope, and then every body within it."""
        yield self
        for body in reversed([body for node in self.nodes if node.bodies for body in node.bodies]):
            yield from body.scopes()

    def values(self) -> Iterator[Value]:
        """Every value that this scope defines. An overridable initializer comes twice."""
        written = chain.from_iterable(map(_outputs_of, self.nodes))
        return chain(self.inputs, self.initializers, filter(None, written))


@dataclass(eq=False, slots=True, repr=False)
class Model:
    """An imported model. `proto` is the input, which is referenced and never edited."""

    proto: onnx.ModelProto
    folder: Folder
    graph: Graph
    functions: dict[FunctionKey, Graph]
    """Callers come before the functions that they call."""
    has_bodies: bool = True
    """Whether any node may have a body. If not, finding the scopes needs no look at each node."""
    metadata: dict[str, str] = field(default_factory=dict)
    """Entries to set in ``metadata_props``."""
    typical: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each input, the shape at which bytes are counted."""
    symbols: dict[str | tuple[str, int], Dim] = field(default_factory=dict)
    """The unknowns that shape inference gave the inputs' dims, by name or by input and axis."""

    def scopes(self) -> Iterator[Graph]:
        """The main graph, every function, and every body within them."""
        tops = (self.graph, *self.functions.values())
        return chain.from_iterable(map(Graph.scopes, tops)) if self.has_bodies else iter(tops)

    def nodes(self) -> Iterator[Node]:
        return chain.from_iterable(graph.nodes for graph in self.scopes())


def readers_of(nodes: Iterable[Node]) -> defaultdict[Value, list[Node]]:
    """For each value, those of `nodes` that read it, in order."""
    readers = defaultdict(list)
    for node in nodes:
        for value in node.reads():
            readers[value].append(node)
    return readers

"""Builds each scope anew from the plan. Nodes and values that do not change are shared."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from layoutopt.files.weights import Array
from layoutopt.graph import families
from layoutopt.graph.blame import blame
from layoutopt.graph.dims import static
from layoutopt.graph.dtypes import nominal_bytes
from layoutopt.graph.ir import Capture, Graph, Model, Node, Value
from layoutopt.graph.names import Namer, moved
from layoutopt.orders import Layout, as_perm, dims_of, finest_move, real_dims
from layoutopt.plan.planner import Plan
from layoutopt.report import Renamed, Rewritten
from layoutopt.rewrite.builder import Builder, array_weight
from layoutopt.rewrite.cleanup import sweep
from layoutopt.rewrite.edges import Edges
from layoutopt.rewrite.reshapes import constant_target
from layoutopt.rewrite.sizes import SizeWriter, Unbuildable
from layoutopt.rules.model import Argument, In, Out, Recipe, Sizes
from layoutopt.strip import KEPT, Slot, Source, Stripped, is_known

_ALWAYS_FOLDED_BYTES = 256


@dataclass
class Rewrite:
    """A plan carried out. If `stuck` holds nodes, `model` is unusable: plan again without them."""

    model: Model
    renamed: dict[str, Renamed] = field(default_factory=dict)
    rewritten: list[Rewritten] = field(default_factory=list)
    stuck: set[Node] = field(default_factory=set)


def rewrite(stripped: Stripped, plan: Plan, namer: Namer) -> Rewrite:
    old = stripped.model
    result = Rewrite(old, rewritten=list(plan.rewritten))

    def scope(graph: Graph) -> Graph:
        return _Scope(graph, stripped, plan, namer, result).run()

    functions = {key: scope(function) for key, function in old.functions.items()}
    result.model = replace(old, graph=scope(old.graph), functions=functions)
    return result


class _Scope:
    def __init__(
        self, graph: Graph, stripped: Stripped, plan: Plan, namer: Namer, result: Rewrite
    ) -> None:
        self.graph, self.stripped, self.plan, self.result = graph, stripped, plan, result
        model = stripped.model
        takes_initializers = graph is model.graph or (
            isinstance(graph.proto, onnx.GraphProto) and model.proto.ir_version >= 4
        )
        self.builder = Builder(graph, namer, takes_initializers)
        self.sizes = SizeWriter(self.builder)
        self.kept = [v for v in graph.values() if v.name in stripped.keep] if stripped.keep else []
        self.named = {*graph.outputs, *self.kept}
        self.edges: dict[Source, Edges] = {}
        self.replaced: dict[Value, Value] = {}
        """Known values that are now had in another way."""
        self.stale: set[Value] = set()
        """Those, and the known values that are computed from them."""

    def run(self) -> Graph:
        graph, builder = self.graph, self.builder
        inputs = [self._incoming(value) for value in graph.inputs]
        inners = [self._incoming(capture.inner) for capture in graph.captures]
        for value in graph.initializers:
            if value.weight:
                self._weight(value)
        for node in graph.nodes:
            try:
                self._node(node)
            except Unbuildable:
                self._give_up(node)
            except Exception as error:
                raise blame(node, error) from error
        outputs = [self._outgoing((graph, i), value) for i, value in enumerate(graph.outputs)]
        kept = [self._outgoing((value, KEPT), value) for value in self.kept]
        for edges in self.edges.values():
            self.result.renamed |= {a.name: Renamed(b.name, perm) for a, b, perm in edges.gone()}
            self.result.rewritten += [*edges.rewritten, *edges.dissolved()]
        built = replace(
            graph,
            inputs=inputs,
            outputs=outputs,
            input_types=list(map(_retyped, graph.input_types, graph.inputs, inputs)),
            output_types=list(map(_retyped, graph.output_types, graph.outputs, outputs)),
            nodes=builder.nodes,
            initializers=builder.initializers,
            captures=[Capture(old.outer, inner) for old, inner in zip(graph.captures, inners)],
        )
        self.old_inners = dict(zip(inners, (capture.inner for capture in graph.captures)))
        sweep(built, graph, kept)
        return built

    def _edges(self, value: Value | None) -> Edges | None:
        """The edges that `value` lies on, if they are being laid anew."""
        alias = self.stripped.aliases.get(value) if value else None
        if alias is None or alias.source not in self.plan.rebuilt:
            return None
        if alias.source not in self.edges:
            self.edges[alias.source] = Edges(alias.source, self.stripped, self.sizes, self.named)
        return self.edges[alias.source]

    def _incoming(self, value: Value) -> Value:
        if edges := self._edges(value):
            if layout := self.plan.made.get(value):
                edges.originals = {k: v for k, v in edges.originals.items() if v not in self.named}
            value = edges.start(value, layout, fixed=True)
        self.builder.defined.add(value)
        self.sizes.note_input(value)
        return value

    def _weight(self, value: Value) -> None:
        if edges := self._edges(value):
            if layout := self.plan.made.get(value):
                edges.start_weight(layout)
            else:
                edges.start(value, fixed=True)

    def _outgoing(self, slot: Slot, value: Value) -> Value:
        """An output. It keeps its name unless its layout changes, and some node writes it."""
        try:
            held = self._read(slot, value)
        except Unbuildable:
            self._freeze_around(value)
            return value
        if held is value:
            return value
        if slot in self.plan.wanted or value in self.builder.defined:
            value = self.builder.value(moved(value.name, None), held.dtype, held.shape)
            if held not in self.named and any(
                held in n.outputs for n in reversed(self.builder.nodes)
            ):
                self.named.add(held)
                return held
        return self.builder.add("Identity", [held], value)

    def _read(self, slot: Slot, value: Value) -> Value:
        layout = self.plan.wanted.get(slot)
        if edges := self._edges(value):
            if slot not in self.stripped.uses:  # only its type is read
                return value if value in self.builder.defined else edges.held[edges.written]
            return edges.fetch(layout) if layout else edges.fetch(edges.layout_of(value), value)
        if layout is None:
            return self.replaced.get(value, value)
        assert value.data is not None
        data = _arranged(value.data, layout)
        if data.dtype == object:
            return self.sizes.tensor(data, value.dtype)
        return self.builder.constant(data, moved(value.name, as_perm(dims_of(value), layout)))

    def _write(self, value: Value | None) -> Value | None:
        edges = self._edges(value)
        return edges.start(value, self.plan.made.get(value)) if edges and value else value

    def _node(self, node: Node) -> None:
        first = node.outputs[0] if node.outputs else None
        edges = self._edges(first)
        if first and first.weight:
            self.builder.append(node)
            self._weight(first)
        elif first and edges and edges.source.value is not first:
            if node.op in families.ACTIVATIONS:  # other nodes on an edge are made on demand
                data = edges.held[edges.written]
                self._emit(node, [data, *self._inputs(node, 1)], [edges.start(first)])
        elif node in self.plan.recipes:
            self._cook(node, self.plan.recipes[node])
        elif not (first and first.data is not None and self._fold(node, first)):
            inputs, bodies = self._inputs(node), tuple(map(self._body, node.bodies))
            if node.op == "Reshape" and self.stale and node.input(1) in self.stale:
                inputs[1] = self._constant_target(node) or inputs[1]
            self._emit(node, inputs, list(map(self._write, node.outputs)), bodies)

    def _inputs(self, node: Node, start: int = 0) -> list[Value | None]:
        reads = enumerate(node.inputs[start:], start)
        return [value and self._read((node, index), value) for index, value in reads]

    def _emit(
        self,
        node: Node,
        inputs: list[Value | None],
        outputs: list[Value | None],
        bodies: tuple[Graph, ...] = (),
    ) -> None:
        if bodies or inputs != node.inputs or outputs != node.outputs:
            node = replace(node, inputs=inputs, outputs=outputs, bodies=bodies)
        self.builder.append(node)

    def _body(self, body: Graph) -> Graph:
        scope = _Scope(body, self.stripped, self.plan, self.builder.namer, self.result)
        built = scope.run()
        built.captures = [
            Capture(self._read((scope.old_inners[inner], 0), outer), inner)
            for outer, inner in built.captures
        ]
        return built

    def _cook(self, node: Node, recipe: Recipe) -> None:
        """Carries out a recipe. Its last step writes the node's outputs, and takes its name."""
        builder, written = self.builder, dict[str, Value]()
        subject = node.input(0) and self._read((node, 0), node.reads()[0])

        def read(argument: Argument) -> Value | None:
            if isinstance(argument, In):
                value = node.inputs[argument.position]
                return value and self._read((node, argument.position), value)
            if isinstance(argument, Sizes):
                return self.sizes.vector(argument.dims, subject)
            if isinstance(argument, np.ndarray):
                return builder.constant(argument, f"{node.label}/argument")
            return written[argument] if isinstance(argument, str) else None

        def write(result: Out | str) -> Value | None:
            if isinstance(result, Out):
                return self._write(node.outputs[result.position])
            return written.setdefault(result, builder.value(f"{node.label}/{result}"))

        for step in recipe:
            inputs, outputs = list(map(read, step.inputs)), list(map(write, step.outputs))
            if step.op is None:
                edits = {**(node.edits or {}), **step.attributes}
                builder.append(replace(node, inputs=inputs, outputs=outputs, edits=edits))
            else:
                assert outputs[0] is not None
                builder.add(step.op, inputs, outputs[0], step.attributes)
                if step is recipe[-1] and node.name:
                    builder.nodes[-1].name = node.name

    def _fold(self, node: Node, output: Value) -> bool:
        """Writes down a known result, where the node or what it reads is going away."""
        data, subject = output.data, None
        assert data is not None
        if node in self.stripped.measurers:
            edges = self._edges(measured := node.input(0))
            if edges is None or measured in self.builder.defined:
                return False
            subject = edges.held[edges.written]
        elif node not in self.plan.folded:
            stale = [value for value in node.reads() if value in self.stale] if self.stale else []
            if not stale or len(node.outputs) > 1 or not is_known(output):
                return False
            self.stale.add(output)
            if not self.stripped.may_change(node) or not self._is_simpler(node, output, stale):
                return False
        self.stale.add(output)
        if data.dtype == object and static(data.flat) is None:
            new = self.sizes.tensor(data, output.dtype, subject)
        else:
            array = data.astype(helper.tensor_dtype_to_np_dtype(output.dtype))
            name = self.builder.namer.fresh(output.name) if output in self.named else output.name
            new = self.builder.store(name, array_weight(array))
        self.replaced[output] = new
        return True

    def _is_simpler(self, node: Node, output: Value, stale: list[Value]) -> bool:
        """Whether writing a known result down anew beats computing it as the node does."""
        data = output.data
        assert data is not None
        if data.dtype != object or static(data.flat) is not None:
            return nominal_bytes(output) <= max(_ALWAYS_FOLDED_BYTES, *map(nominal_bytes, stale))
        if output.dtype != onnx.TensorProto.INT64:
            return False
        if data.ndim == 1 and self.sizes.existing(tuple(data)):
            return True
        picks = node.op in ("Gather", "Slice") and data.size == 1 and data.ndim <= 1
        return picks and self.sizes.is_at_hand(data.item())

    def _constant_target(self, reshape: Node) -> Value | None:
        before, after = (v.shape if v else None for v in (reshape.input(0), reshape.output(0)))
        if before is None or after is None or not self.stripped.may_change(reshape):
            return None
        target = constant_target(before, after)
        if target is None or (0 in target and reshape.attribute("allowzero", 0)):
            return None
        return self.builder.integers(target, "shape")

    def _give_up(self, node: Node) -> None:
        """Notes the nodes to leave alone next time, and carries on to find any others."""
        self.result.stuck.add(node)
        for value in node.reads():
            self._freeze_around(value)
        self.builder.defined.update(filter(None, map(self._write, node.outputs)))

    def _freeze_around(self, value: Value) -> None:
        if edges := self._edges(value):
            source = edges.source
            owners = [source.value.producer, *(use.slot[0] for use in source.uses)]
            self.result.stuck.update(source.nodes, (n for n in owners if isinstance(n, Node)))


def _arranged(data: Array, layout: Layout) -> Array:
    if layout.order and data.size:
        step = finest_move(layout.order)
        data = data.reshape(static(step.shape) or ()).transpose(step.perm)
    return data.reshape(static(real_dims(layout.shape)) or ())


def _retyped(info: onnx.ValueInfoProto, old: Value, new: Value) -> onnx.ValueInfoProto:
    """The declaration of a body's input or output, whose layout may have changed."""
    tensor = info.type.tensor_type
    if new is old or not tensor.HasField("shape"):
        return info
    dims = [dim if isinstance(dim, int) else None for dim in new.shape or ()]
    return helper.make_tensor_value_info(new.name, tensor.elem_type, dims, info.doc_string)

"""Builds each scope anew from the plan. The old model is not edited."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from layoutopt.ir.blame import blame
from layoutopt.ir.copying import copy_of
from layoutopt.ir.dims import static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Capture, Graph, Model, Node, Value
from layoutopt.ir.names import Namer, moved
from layoutopt.ops.registry import OPS
from layoutopt.plan.planner import Plan
from layoutopt.plan.strip import KEPT, LayerGraph, Slot, Source
from layoutopt.report import Renamed, Rewritten
from layoutopt.rewrite.biases import fold_biases
from layoutopt.rewrite.builder import Builder
from layoutopt.rewrite.cleanup import sweep
from layoutopt.rewrite.dim_writer import DimWriter, Unbuildable
from layoutopt.rewrite.known import KnownValues
from layoutopt.rewrite.quantized import (
    close_signed_groups,
    group_integer_reshapes,
    shield_quantized_gemms,
    skip_round_trips,
)
from layoutopt.rewrite.reshapes import reshape
from layoutopt.rewrite.wiring import Wiring, WiringSite
from layoutopt.rules.rule import Argument, In, Out, Recipe, Sizes, Step
from layoutopt.target.miscompiled import nodes_to_hold

_MOST_GROWTH, _SLACK_BYTES = 1.02, 1 << 15


@dataclass
class Rewrite:
    """A plan carried out. If `stuck` holds nodes, `model` is unusable: plan again without them."""

    model: Model
    renamed: dict[str, Renamed] = field(default_factory=dict)
    renamed_inside: dict[str, Renamed] = field(default_factory=dict)
    """Likewise for bodies and functions, whose names need not be unique in the model."""
    rewritten: list[Rewritten] = field(default_factory=list)
    traits: Counter[str] = field(default_factory=Counter)
    stuck: set[Node] = field(default_factory=set)
    grows_too_much: bool = False
    """The constants that it writes down would make the file more than a little larger."""


def rewrite(stripped: LayerGraph, plan: Plan, namer: Namer) -> Rewrite:
    """Releases `stripped` early, so that the new model can have its memory."""
    result = Rewrite(stripped.model, rewritten=list(plan.rewritten), traits=Counter(plan.traits))
    built = _built(stripped, plan, namer, result)
    stripped.release()
    if not result.stuck:
        before, after = _stored_bytes(stripped.model), _stored_bytes(built)
        result.grows_too_much = after > _MOST_GROWTH * before + _SLACK_BYTES
        result.model = copy_of(built)
        result.stuck = nodes_to_hold(stripped.model, result.model)
    return result


def _built(stripped: LayerGraph, plan: Plan, namer: Namer, result: Rewrite) -> Model:
    """The new model, which still shares with the old one what did not change."""
    old = stripped.model
    touched: set[object] = {*plan.recipes, *plan.folded, *(owner for owner, _ in plan.wanted)}
    touched |= {value for value, alias in stripped.aliases.items() if alias.source in plan.rebuilt}

    def scope(graph: Graph) -> Graph:
        return _Scope(graph, stripped, plan, touched, namer, result).run()

    functions = {key: scope(function) for key, function in old.functions.items()}
    return replace(old, graph=scope(old.graph), functions=functions)


def _stored_bytes(model: Model) -> int:
    return sum(nominal_bytes(v) for graph in model.scopes() for v in graph.values() if v.weight)


class _Scope:
    def __init__(
        self,
        graph: Graph,
        stripped: LayerGraph,
        plan: Plan,
        touched: set[object],
        namer: Namer,
        result: Rewrite,
    ) -> None:
        """`touched` holds the nodes that the plan names, and the values on its edges."""
        self.touched = touched
        self.graph, self.stripped, self.plan, self.result = graph, stripped, plan, result
        model = stripped.model
        takes_initializers = graph is model.graph or (
            isinstance(graph.proto, onnx.GraphProto) and model.proto.ir_version >= 4
        )
        self.builder = Builder(graph, namer, takes_initializers)
        self.sizes = DimWriter(self.builder)
        self.kept = [v for v in graph.values() if v.name in stripped.keep] if stripped.keep else []
        self.named = {*graph.outputs, *self.kept}
        self.edges: dict[Source, Wiring] = {}
        self.site = WiringSite(stripped, self.sizes, self.builder, self.named)
        self.known = KnownValues(self.sizes, self.named)
        self.steps_done: dict[object, Value] = {}
        """The results of recipes' inner steps, which another recipe may need as well."""
        self.inputs: list[Value] = []
        self.old_inners: dict[Value, Value] = {}
        """For each capture's inner value, the one that it replaces."""

    def run(self) -> Graph:
        graph, builder = self.graph, self.builder
        self.inputs = [self._incoming(value) for value in graph.inputs]
        inners = [self._incoming(capture.inner) for capture in graph.captures]
        for value in graph.initializers:
            if value.weight:
                self._weight(value)
        for node in graph.nodes:
            try:
                if self._is_touched(node):
                    self._node(node)
                else:
                    builder.append(node)
            except Unbuildable:
                self._give_up(node)
            except Exception as error:
                raise blame(node, error) from error
        outputs = [self._outgoing((graph, i), value) for i, value in enumerate(graph.outputs)]
        kept = [self._outgoing((value, KEPT), value) for value in self.kept]
        is_main = graph is self.stripped.model.graph
        renamed = self.result.renamed if is_main else self.result.renamed_inside
        self.site.originals.clear()
        for source in list(self.edges):
            edges = self.edges.pop(source)  # its memory serves for what is noted here
            for old, new, perm in edges.gone():
                renamed[old.name] = Renamed(new.name, perm)
            self.result.rewritten += edges.rewritten()
        self.result.traits.update(self.site.traits)
        built = replace(
            graph,
            inputs=self.inputs,
            outputs=outputs,
            input_types=list(map(_retyped, graph.input_types, graph.inputs, self.inputs)),
            output_types=list(map(_retyped, graph.output_types, graph.outputs, outputs)),
            nodes=builder.nodes,
            initializers=builder.initializers,
            captures=[Capture(old.outer, inner) for old, inner in zip(graph.captures, inners)],
        )
        self.old_inners = dict(zip(inners, (capture.inner for capture in graph.captures)))
        skip_round_trips(built, graph, self.stripped.may_change)
        if "shield-quantized-gemm" in self.stripped.options.target.workarounds:
            shield_quantized_gemms(built, graph, builder)
        if "group-integer-reshapes" in self.stripped.options.target.workarounds:
            group_integer_reshapes(built, builder)
        fold_biases(built, builder, self.named)
        sweep(built, graph, kept)
        if self.stripped.dequantizes and graph.opset >= 21:
            close_signed_groups(built, builder)
        return built

    def _is_touched(self, node: Node) -> bool:
        """False for most nodes, which neither the plan nor a replaced constant comes near."""
        if node in self.touched or node.bodies or node.sealed:
            return True
        operands = *node.inputs, *node.outputs
        return not (self.touched.isdisjoint(operands) and self.known.stale.isdisjoint(operands))

    def _edges(self, value: Value | None) -> Wiring | None:
        """The edges that `value` lies on, if they are being laid anew."""
        alias = self.stripped.aliases.get(value) if value else None
        if alias is None or alias.source not in self.plan.rebuilt:
            return None
        if (edges := self.edges.get(alias.source)) is None:
            is_turned = self.plan.turned.get(alias.source.value, alias.source.is_turned)
            edges = self.edges[alias.source] = Wiring(alias.source, self.site, is_turned)
        return edges

    def _incoming(self, value: Value) -> Value:
        if edges := self._edges(value):
            if layout := self.plan.made.get(value):
                edges.forget(self.named)  # some node must write each of those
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
        if value in self.known.replaced and slot not in self.plan.wanted:
            is_new = held.producer is None and self.builder.writes(held)
            if is_new and (held not in self.named or held.name == value.name):
                held.name, held.shape = value.name, value.shape
                self.named.add(held)
                return held
        if slot in self.plan.wanted or value in self.builder.defined:
            passed_on = value in self.graph.inputs and held in self.inputs
            if held not in self.named and (passed_on or self.builder.writes(held)):
                self.named.add(held)
                return held
            value = self.builder.value(moved(value.name, None), held.dtype, held.shape)
        return self.builder.add("Identity", [held], value)

    def _read(self, slot: Slot, value: Value) -> Value:
        layout = self.plan.wanted.get(slot)
        if edges := self._edges(value):
            if not self.stripped.is_used(slot):  # only its type is read
                return value if value in self.builder.defined else edges.held[edges.written]
            is_turned = self.plan.turned.get(slot, self.stripped.turns(slot))
            return edges.fetch(
                layout or edges.layout_of(value), None if layout else value, is_turned
            )
        return (
            self.known.arranged(value, layout) if layout else self.known.replaced.get(value, value)
        )

    def _write(self, value: Value | None) -> Value | None:
        edges = self._edges(value)
        return edges.start(value, self.plan.made.get(value)) if edges and value else value

    def _node(self, node: Node) -> None:
        first = node.outputs[0] if node.outputs else None
        edges = self._edges(first)
        if first and first.weight:
            self.builder.append(node)
            self._weight(first)
        elif node.sealed:
            self._keep_whole(node)
        elif first and edges and edges.source.value is not first:
            if OPS[node.op].activation:  # other nodes on an edge are made on demand
                data = edges.held[edges.written]
                self._emit(node, [data, *self._inputs(node, 1)], [edges.start(first)])
        elif node in self.plan.recipes:
            self._apply_recipe(node, self.plan.recipes[node])
        elif not (first and first.data is not None and self._fold(node, first)):
            inputs, bodies = self._inputs(node), tuple(map(self._body, node.bodies))
            target = self.known.target_of(node) if node.op == "Reshape" else None
            if target and self.stripped.may_change(node):
                inputs[1] = target
            self._emit(node, inputs, list(map(self._write, node.outputs)), bodies)

    def _keep_whole(self, node: Node) -> None:
        """Makes sure of the very tensors that a sealed node reads and writes."""
        slots: list[tuple[Slot, Value]] = [((node, i), v) for i, v in enumerate(node.inputs) if v]
        for slot, value in (*slots, *(((inner, 0), outer) for outer, inner in node.captures)):
            if value not in self.builder.defined:
                self._restore(slot, value)
        for value in filter(None, node.outputs):
            if edges := self._edges(value):
                edges.start(value, fixed=True)
        self.builder.append(node)

    def _restore(self, slot: Slot, value: Value) -> None:
        held = self._read(slot, value)
        if held is not value:
            if held.name == value.name:
                held.name = self.builder.namer.fresh(held.name)
            self.builder.add("Identity", [held], value)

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
            node = node.rewired(inputs, outputs)
            node.bodies = bodies
        self.builder.append(node)

    def _body(self, body: Graph) -> Graph:
        scope = _Scope(
            body, self.stripped, self.plan, self.touched, self.builder.namer, self.result
        )
        built = scope.run()
        built.captures = [
            Capture(self._read((scope.old_inners[inner], 0), outer), inner)
            for outer, inner in built.captures
        ]
        return built

    def _apply_recipe(self, node: Node, recipe: Recipe) -> None:
        """Its last step writes the node's outputs, and takes its name."""
        builder, written = self.builder, dict[str, Value]()
        # To measure a tensor that the recipe does not read would keep it alive.
        reads_data = any(
            isinstance(each, In) and not each.position for step in recipe for each in step.inputs
        )
        subject = node.input(0) and self._read((node, 0), node.reads()[0]) if reads_data else None

        def read(argument: Argument) -> Value | None:
            if isinstance(argument, In):
                value = node.inputs[argument.position]
                return value and self._read((node, argument.position), value)
            if isinstance(argument, Sizes):
                return self.sizes.vector(argument.dims, subject)
            if isinstance(argument, np.ndarray):
                return builder.constant(argument, f"{node.label}/argument")
            return written[argument] if isinstance(argument, str) else argument

        def write(result: Out | Value | str, step: Step) -> Value | None:
            if isinstance(result, Out):
                return self._write(node.outputs[result.position])
            if isinstance(result, Value):
                return result
            written[result] = builder.value(f"{node.label}/{result}", shape=step.shape)
            return written[result]

        for step in recipe:
            if _lacks_attributes(step.op or node.op, builder.opset, step.attributes):
                raise Unbuildable
            inputs = list(map(read, step.inputs))
            key = step.op, *inputs, repr(step.attributes), step.shape
            inner = step.outputs[0] if isinstance(step.outputs[0], str) and step.op else None
            if inner and key in self.steps_done:
                written[inner] = self.steps_done[key]
                continue
            outputs = [write(result, step) for result in step.outputs]
            data, first = inputs[0] if inputs else None, outputs[0]
            if step.op is None:
                builder.append(node.rewired(inputs, outputs))
                builder.nodes[-1].edits = {**(node.edits or {}), **step.attributes}
                continue
            assert first is not None
            if step.op == "Reshape" and len(inputs) == 1 and data:
                reshape(self.sizes, data, first)
            else:
                builder.add(step.op, inputs, first, **step.attributes)
            if inner:
                self.steps_done[key] = first
            elif step is recipe[-1] and node.name:
                builder.nodes[-1].name = node.name

    def _fold(self, node: Node, output: Value) -> bool:
        """Writes down a known result in place of `node`, if it or what it reads is going away."""
        if node in self.stripped.shape_readers:
            edges = self._edges(measured := node.input(0))
            if edges is None or measured in self.builder.defined:
                return False
            subject = edges.held[edges.written]
            if node.op == "Size" and static(subject.shape) is None:
                self._emit(node, [subject], node.outputs)
                return True
            self.known.replace(output, subject)
        elif node in self.plan.folded or (
            self.known.is_better_replaced(node, output) and self.stripped.may_change(node)
        ):
            self.known.replace(output)
        return output in self.known.replaced

    def _give_up(self, node: Node) -> None:
        """Notes the nodes to leave alone next time, and carries on to find any others."""
        self.result.stuck.add(node)
        for value in node.reads():
            self._freeze_around(value)
        self.builder.defined.update(filter(None, map(self._write, node.outputs)))

    def _freeze_around(self, value: Value) -> None:
        if edges := self._edges(value):
            source = edges.source
            owners = [source.value.producer, *(use.reader for use in source.uses)]
            self.result.stuck.update(source.nodes, (n for n in owners if isinstance(n, Node)))


def _lacks_attributes(op: str, opset: int, attributes: Mapping[str, object]) -> bool:
    """Whether these are not all attributes that a standard op has at this opset."""
    names = [name for name, setting in attributes.items() if setting is not None]
    if not names or not onnx.defs.has(op, opset):
        return False
    return not onnx.defs.get_schema(op, opset).attributes.keys() >= set(names)


def _retyped(info: onnx.ValueInfoProto, old: Value, new: Value) -> onnx.ValueInfoProto:
    """The declaration of a body's input or output, whose layout may have changed."""
    tensor = info.type.tensor_type
    if (new.name, new.shape) == (old.name, old.shape) or not tensor.HasField("shape"):
        return info
    # A Loop that makes no trip takes the shape of a scan output from its declaration alone.
    pairs = zip(old.shape or (), tensor.shape.dim)
    declared = {dim: given.dim_value for dim, given in pairs if given.dim_value > 0}
    dims = [dim if isinstance(dim, int) else declared.get(dim) for dim in new.shape or ()]
    return helper.make_tensor_value_info(new.name, tensor.elem_type, dims, info.doc_string)

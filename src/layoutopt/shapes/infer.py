"""Walks every scope in running order, through branches, loops and function calls."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import onnx

from layoutopt.ir.blame import blame
from layoutopt.ir.counting import nominal_trips
from layoutopt.ir.dims import Dim, Shape, bounded, next_serial, symbol
from layoutopt.ir.dtypes import INDEX_TYPES
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import FunctionKey, Graph, Model, Node, Value
from layoutopt.ir.names import origin
from layoutopt.ir.operands import (
    Mismatch,
    Unknown,
    input_shape,
    taken_branch,
    unchanged_states,
    wrap_axis,
)
from layoutopt.ops.custom import described
from layoutopt.ops.registry import OPS, UNKNOWN, Family
from layoutopt.options import Options
from layoutopt.rules.shapes import unknown_dims
from layoutopt.shapes import crossing, values
from layoutopt.shapes.crossing import Type
from layoutopt.shapes.declared import ask_onnx, read_inputs
from layoutopt.shapes.ranks import Ranks

Visit = Callable[[Graph], None]
"""Is called with each scope once it is inferred. A function comes once for each kind of call."""

_NO_TYPE: Type = (0, None)

_SCALARS: dict[str, Type] = {
    "value_float": (onnx.TensorProto.FLOAT, ()),
    "value_int": (onnx.TensorProto.INT64, ()),
}
"""What a Constant is known to be, even if a function's caller sets it."""

_MAX_PASSED_BYTES = 1024
"""A constant up to this size is known inside the bodies that it is passed to. A larger one gets a
layout like any other tensor, so that it is not stored twice."""

_MAX_RANK = 128
"""A higher rank counts as unknown, since each Gather of a tensor by itself doubles it."""

_MAX_PASSES = 3
_VISITS_PER_NODE = 20
"""Loops and calls visit a body more than once. Past this average, their outputs go unknown."""


def infer_shapes(
    model: Model,
    options: Options | None = None,
    *,
    visit: Visit | None = None,
    largest_constant: int = values.MAX_COMPUTED_BYTES,
) -> None:
    """Sets `dtype`, `shape` and `data` on every value, as far as they can be proven.

    Only the graph inputs' declared types are believed: `value_info` is often stale. No
    constant of more bytes than `largest_constant` has its contents worked out.
    """
    options = options or Options()
    model.symbols = {}  # what was proven of the old ones may rest on nodes that are gone
    for _ in range(_MAX_PASSES):
        inference = _Inference(model, options, visit, values.FoldingBudget(largest_constant))
        read_inputs(model, options.distinct_dims)
        for value in model.graph.inputs:
            value.data = values.unknown_data(value)
        facts = inference.scope(model.graph)
        if not any(atom.never_zero for atom in facts.doubted):  # else a later node ruled a 0 out
            break
    calls: dict[FunctionKey | None, list[Node]] = defaultdict(list)
    for node in model.nodes() if model.functions else ():
        calls[node.callee].append(node)
    for key, function in model.functions.items():  # its callers have been inferred by now
        sites = [[_type(node.input(i)) for i in range(len(function.inputs))] for node in calls[key]]
        inference.enter(function, crossing.common_types(sites))


class _Inference:
    def __init__(
        self, model: Model, options: Options, visit: Visit | None, budget: values.FoldingBudget
    ) -> None:
        self.model, self.visit, self.budget = model, visit, budget
        self.custom = described(options.elementwise, options.rules)
        self.visits_left = 10_000 + _VISITS_PER_NODE * sum(len(g.nodes) for g in model.scopes())
        self.called: dict[tuple[FunctionKey, tuple[Type, ...]], tuple[list[Type], int]] = {}

    def scope(self, graph: Graph) -> Facts:
        """Infers a scope whose inputs and captures have their types."""
        self.visits_left -= len(graph.nodes)
        is_main = graph is self.model.graph
        facts = Facts(always_runs=is_main)
        ranks, needed = Ranks(graph), _needed(graph)
        for value in graph.initializers:
            if value.weight:
                values.set_stored(value, self.budget)
        for value in (*graph.inputs, *(inner for _, inner in graph.captures)):
            ranks.fill(value, is_model_input=is_main)
        for node in graph.nodes:
            if node.op == "Constant" and (constant := node.output(0)) and constant.weight:
                values.set_stored(constant, self.budget)
                if constant.data is not None:
                    continue
            if known := len(facts.bound):
                for value in node.reads():
                    facts.apply(value)
            try:
                self._node(node, facts if node in needed else Facts(), graph)
            except Exception as error:
                raise blame(node, error) from error
            node.constrains_dims = len(facts.bound) > known or node in ranks.witnesses
            for output in node.outputs:
                if output and output.data is None:
                    if output.shape and len(output.shape) > _MAX_RANK:
                        output.shape = None
                    if output.shape is None:
                        ranks.fill(output)
                    if output.dtype in INDEX_TYPES:
                        output.data = values.unknown_data(output)
        graph.fails = facts.contradicted
        if facts.bound:
            for value in (*graph.values(), *(inner for _, inner in graph.captures)):
                facts.apply(value)
        if self.visit:
            self.visit(graph)
        return facts

    def enter(self, body: Graph, types: Sequence[Type], node: Node | None = None) -> list[Type]:
        """Infers a body or function for the given input types, and returns its outputs' types."""
        for index, value in enumerate(body.inputs):
            value.dtype, value.shape = types[index] if index < len(types) else _NO_TYPE
            value.data = values.unknown_data(value)
        for outer, inner in body.captures:
            _pass(outer, inner)
            inner.outer = outer.outer or outer
        if node and node.op == "Loop" and not node.opaque:
            for state, initial in unchanged_states(node, body).items():
                _pass(initial, state)
        self.scope(body)
        return list(map(_type, body.outputs))

    def _node(self, node: Node, facts: Facts, graph: Graph) -> None:
        if node.op == "Constant" and (constant := node.output(0)) and constant.weight:
            return
        for value in node.outputs:
            if value:
                value.dtype, value.shape, value.data = 0, None, None
        family = self.custom.get(node.op) or (UNKNOWN if node.opaque else OPS[node.op])
        if node.bodies:
            _assign(node, self._control_flow(node))
        elif node.callee:
            _assign(node, self._call(node, node.callee))
        elif family.shape:
            _apply(family, node, facts)
            if family.evaluate:
                values.evaluate(node, family.evaluate, self.budget)
            elif node.op in self.custom and graph.proto.value_info:
                _take_declared_types(node, graph)
        elif node.op == "Constant" and node.opaque:
            _assign(node, [_SCALARS.get(name, _NO_TYPE) for name in node.stored.protos])
        elif not node.opaque and "." not in node.op:
            ask_onnx(node)

    def _call(self, node: Node, key: FunctionKey) -> list[Type]:
        signature = key, tuple(map(_type, node.inputs))
        if signature not in self.called:
            if self.visits_left < 0:
                return []
            mark = next_serial()
            self.called[signature] = self.enter(self.model.functions[key], signature[1]), mark
        return crossing.escaped(*self.called[signature])

    def _control_flow(self, node: Node) -> list[Type]:
        if not node.opaque and self.visits_left > 0:
            if node.op == "If":
                mark = next_serial()
                branches = [self.enter(body, [], node) for body in node.bodies]
                if taken := taken_branch(node):
                    for result, inner in zip(node.outputs, taken.outputs):
                        if result:
                            _pass(inner, result)
                    return branches[node.bodies.index(taken)]
                return crossing.escaped(crossing.common_types(branches), mark)
            if node.op == "Loop":
                dtypes = onnx.TensorProto.INT64, onnx.TensorProto.BOOL
                fixed = list(map(crossing.counter_type, dtypes, node.bodies[0].input_types))
                states, scanned = self._iterate(node, fixed, node.inputs[2:], [])
                trips = symbol(nominal=nominal_trips(node))
                if not _runs_at_least_once(node):
                    infos = node.bodies[0].output_types[1 + len(states) :]
                    scanned = list(map(crossing.if_never_scanned, scanned, infos))
                return states + [crossing.stacked(each, 0, trips) for each in scanned]
            if node.op == "Scan" and node.opset >= 9:
                with suppress(Unknown):
                    return self._scan(node)
        for body in node.bodies:
            self.enter(body, [], node)
        return []

    def _scan(self, node: Node) -> list[Type]:
        first = len(node.inputs) - node.attribute("num_scan_inputs", 0)
        axes = node.attribute("scan_input_axes") or [0] * (len(node.inputs) - first)
        slices: list[Type] = []
        length: Dim = 1
        for index, axis in enumerate(axes, first):
            shape = input_shape(node, index)
            axis = wrap_axis(axis, len(shape))
            length = shape[axis]
            slices.append((_type(node.inputs[index])[0], shape[:axis] + shape[axis + 1 :]))
        states, scanned = self._iterate(node, [], node.inputs[:first], slices)
        axes = node.attribute("scan_output_axes") or [0] * len(scanned)
        return states + [crossing.stacked(*pair, length) for pair in zip(scanned, axes)]

    def _iterate(
        self, node: Node, before: list[Type], initial: list[Value | None], after: list[Type]
    ) -> tuple[list[Type], list[Type]]:
        """Returns the types of a loop's carried state, and of what one trip scans out.

        The body's inputs are `before`, then the state that starts as `initial`, and then `after`.

        A dim of the state stays known only if a trip gives it back unchanged. Each pass makes
        another dim unknown or is the last, so this ends.
        """
        body, states = node.bodies[0], list(map(_type, initial))
        mark, first = next_serial(), 1 if node.op == "Loop" else 0  # past a Loop's condition
        while True:
            results = self.enter(body, [*before, *states, *after], node)[first:]
            entered = list(map(_type, body.inputs[len(before) :]))
            widened = [crossing.widened(*types, mark) for types in zip(states, entered, results)]
            if widened == states:
                scanned = results[len(states) :]
                return crossing.escaped(states, mark), crossing.escaped(scanned, mark)
            states = widened if self.visits_left > 0 else [_NO_TYPE] * len(states)
            if len(widened) != len(initial):  # the body does not fit the node
                self.enter(body, [], node)
                return [], []


def _needed(graph: Graph) -> set[Node | None]:
    """The nodes that lead to an output. A runtime may skip the rest, so they prove nothing."""
    nodes = {value.producer for value in graph.outputs}
    for node in reversed(graph.nodes):
        if node in nodes:
            for value in node.reads() if node.bodies else node.inputs:
                if value:
                    nodes.add(value.producer)
    return nodes


def _runs_at_least_once(loop: Node) -> bool:
    given = [value.data for value in loop.inputs[:2] if value]
    return all(data is not None and data.dtype != object and (data > 0).all() for data in given)


def _take_declared_types(node: Node, graph: Graph) -> None:
    """Takes a custom op's types from `value_info`, since the op may change the element type."""
    infos = (*graph.proto.value_info, *graph.output_types)
    for value in filter(None, node.outputs):
        names = value.name, origin(value.name)[0]
        value.dtype = next((i.type.tensor_type.elem_type for i in infos if i.name in names), 0)


def _apply(family: Family, node: Node, facts: Facts) -> None:
    assert family.shape is not None
    try:
        result = family.shape(node, facts)
        shapes: Sequence[Shape | None] = result if isinstance(result, list) else [result]
        for shape in shapes:
            for dim in shape or ():
                if type(dim) is int and dim < 0:
                    raise Unknown("a size is negative")
    except Unknown as reason:
        facts.contradicted |= isinstance(reason, Mismatch)
        first = _type(node.input(0))[1] if family.keeps_rank else None
        shapes = [first and unknown_dims(len(first)) for _ in node.outputs]
    for value, shape in zip(node.outputs, shapes):
        if value:
            shape = shape and tuple(map(bounded, shape))
            value.shape = shape and facts.resolve_shape(shape) if facts.bound else shape
    for value, dtype in zip(node.outputs, family.types(node)):
        if value:
            value.dtype = dtype


def _assign(node: Node, types: list[Type]) -> None:
    for value, (dtype, shape) in zip(node.outputs, types):
        if value:
            value.dtype, value.shape = dtype, shape


def _type(value: Value | None) -> Type:
    return (value.dtype, value.shape) if value else _NO_TYPE


def _pass(outer: Value, inner: Value) -> None:
    inner.dtype, inner.shape = outer.dtype, outer.shape
    small = outer.data is not None and outer.data.nbytes <= _MAX_PASSED_BYTES
    inner.data = outer.data if small else None

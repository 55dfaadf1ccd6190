"""`summary`: what each layer of a model holds and costs."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import overload

import onnx.inliner

from layoutopt.errors import ModelError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.inputs import (
    InputShapes,
    make_initializers_constant,
    pin_input_shapes,
    requested_shapes,
)
from layoutopt.interface.record import perms_between
from layoutopt.interface.sizes import assume_typical_sizes
from layoutopt.ir.counting import rests_on_nominal_sizes, transposes
from layoutopt.ir.dims import Dim, Shape, divide, numel, static
from layoutopt.ir.model import Graph, Model, Value
from layoutopt.ir.operands import Unknown
from layoutopt.ops.norms import RUNNING_STATISTICS
from layoutopt.ops.registry import OPS, UNKNOWN
from layoutopt.options import Names, Options, listed
from layoutopt.report_builder import measure
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.summary.formulas import DimFormatter
from layoutopt.tools.summary.result import Layer, LayerWeight, Summary, SummaryPair, Totals
from layoutopt.tools.summary.tracing import Traced, data_inputs, trace
from layoutopt.util.selection import Selection


@overload
def summary(
    model: ModelSource,
    *,
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    include: Names = (),
    exclude: Names = (),
) -> Summary: ...


@overload
def summary(
    model: ModelSource,
    other: ModelSource,
    *,
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    include: Names = (),
    exclude: Names = (),
) -> SummaryPair: ...


def summary(
    model: ModelSource,
    other: ModelSource | None = None,
    *,
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    include: Names = (),
    exclude: Names = (),
) -> Summary | SummaryPair:
    """Each layer's shapes, parameters and mult-adds; with `other`, both models by op type.

    `input_shape` and `dim` pin dynamic dims, in the layout of `model`. `include` and `exclude`
    choose layers by their own names or their outputs'. No model is run or changed. Raises
    ModelError for a model that cannot be read, and OptionError for a shape that does not fit it.
    """
    selection = Selection(listed(include), listed(exclude))
    first = load(model, lazy=True)
    shapes = requested_shapes(first.proto.graph.input, input_shape, dim)
    before = _summarize(first, shapes, selection)
    if other is None:
        return before
    second = load(other, lazy=True)
    moved = {
        name: [shapes[name][axis] for axis in perm]
        for name, perm in perms_between(first.proto, second.proto).items()
        if name in shapes and len(shapes[name]) == len(perm)
    }
    after = _summarize(second, {**shapes, **moved}, selection)
    return SummaryPair(before, after, tuple(w for w in before.warnings if w in after.warnings))


def _summarize(loaded: Loaded, shapes: InputShapes, selection: Selection) -> Summary:
    model = import_model(loaded)
    pin_input_shapes(model, shapes)
    assume_typical_sizes(model)
    infer_shapes(model, Options(distinct_dims=False))
    counts, nominal = measure(model), rests_on_nominal_sizes(model)
    moved = (value for node, _ in transposes(model) for value in node.outputs if value)
    sized = all(value.shape is not None for value in moved)
    if model.functions or not model.graph.initializers.keys().isdisjoint(model.graph.inputs):
        model = _inlined(loaded, shapes)
    traced = trace(model.graph)
    names = {item: _names(item) for item in traced}
    counter = _LayerCounter(model.graph, traced)
    rows = [counter.row(item) for item in traced if selection.selects(*names[item])]
    by_op = defaultdict(list)
    for row in rows:
        by_op[row[0].op].append(row)
    unmatched = selection.unmatched(name for known in names.values() for name in known)
    return Summary(
        layers=tuple(layer for layer, _ in rows),
        totals=counter.totals(rows),
        ops={op: counter.totals(by_op[op]) for op in sorted(by_op)},
        transposes=counts.transposes,
        bytes_transposed=counts.bytes_transposed if sized else None,
        nominal_sizes=nominal,
        warnings=tuple(f"the pattern {pattern!r} matches no layer" for pattern in unmatched),
    )


def _inlined(loaded: Loaded, shapes: InputShapes) -> Model:
    """The model with each call replaced by its layers, and each default input by its value."""
    if loaded.proto.functions:
        try:
            loaded = Loaded(onnx.inliner.inline_local_functions(loaded.proto), loaded.folder)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise ModelError(f"the model's functions cannot be expanded: {error}") from error
    model = import_model(loaded)
    pin_input_shapes(model, shapes)
    make_initializers_constant(model)
    infer_shapes(model, Options(distinct_dims=False))
    return model


def _names(item: Traced) -> list[str]:
    outputs = [value.name for value in item.node.outputs if value]
    return [item.node.label, *outputs, *([item.parent.label] if item.parent else [])]


class _LayerCounter:
    """Makes the rows in order. A weight counts in the first row that applies it."""

    def __init__(self, graph: Graph, traced: list[Traced]) -> None:
        self.formatter = DimFormatter(graph)
        self.batch = next((value.shape[0] for value in graph.inputs if value.shape), 1)
        self.users = Counter(w for item in traced for w in {use.weight for use in item.uses})
        self.counted: set[Value] = set()

    def row(self, item: Traced) -> tuple[Layer, Dim | None]:
        """Returns the row of a layer, and its mult-adds as a dim that can be added up."""
        weights, parameters, statistics = [], 0, 0
        for use in item.uses:
            size, shared = math.prod(use.shape), self.users[use.weight] > 1
            weights.append(LayerWeight(use.weight.name, use.role, use.shape, size, shared))
            if use.weight not in self.counted:
                self.counted.add(use.weight)
                if use.role in RUNNING_STATISTICS:
                    statistics += size
                else:
                    parameters += size
        node, work = item.node, _mult_adds(item)
        output = next(filter(None, node.outputs), Value(""))
        neurons = self._neurons(item, output.shape)
        layer = Layer(
            name=node.label,
            op=node.op,
            parent=item.parent.label if item.parent else None,
            kernel_shape=self.formatter.shape(_kernel_shape(item)),
            output_shape=self.formatter.shape(output.shape),
            neurons=_number(neurons),
            parameters=parameters,
            running_statistics=statistics,
            mult_adds=_number(work),
            shared=any(weight.shared for weight in weights),
            weights=tuple(weights),
            formulas=self._formulas(neurons=neurons, mult_adds=work),
        )
        return layer, work

    def totals(self, rows: list[tuple[Layer, Dim | None]]) -> Totals:
        known = [work for _, work in rows if work is not None]
        work = sum(known) if len(known) == len(rows) else None
        return Totals(
            layers=len(rows),
            parameters=sum(layer.parameters for layer, _ in rows),
            running_statistics=sum(layer.running_statistics for layer, _ in rows),
            mult_adds=_number(work),
            formulas=self._formulas(mult_adds=work),
        )

    def _neurons(self, item: Traced, shape: Shape | None) -> Dim | None:
        """Counts the output's elements for one batch element, wherever the batch axis lies."""
        if shape is None:
            return None
        node = item.node
        if not item.active and static(shape) is not None:
            return numel(shape)
        if OPS[node.op].recurrent and not node.attribute("layout") and len(shape) > 2:
            return numel(shape[:-2]) * shape[-1]
        quotient = divide(numel(shape), self.batch)
        return numel(shape[1:]) if quotient is None else quotient

    def _formulas(self, **figures: Dim | None) -> dict[str, str]:
        formulas = {key: self.formatter.dim(figure) for key, figure in figures.items()}
        return {key: text for key, text in formulas.items() if isinstance(text, str)}


def _mult_adds(item: Traced) -> Dim | None:
    """Counts the mult-adds over all runs. The count is None if the op or a shape is unknown."""
    node, family = item.node, OPS[item.node.op]
    if item.runs == 0:
        return 0
    if node.opaque or (family is UNKNOWN and "." in node.op):
        return None
    try:
        once = family.mult_adds(node) if family.mult_adds else 0
    except Unknown:
        return None
    if once == 0:
        return 0
    return None if once is None or item.runs is None else once * item.runs


def _kernel_shape(item: Traced) -> Shape | None:
    """Returns the shape of the layer's main weight, or else the window of a pool."""
    kernels = [value for value, role in data_inputs(item.node) if role == "W"]
    if weights := kernels or [use.operand for use in item.uses]:
        return weights[0].shape
    window = item.node.attribute("kernel_shape")
    return tuple(window) if isinstance(window, list) else None


def _number(figure: Dim | None) -> int | None:
    return figure if isinstance(figure, int) else None

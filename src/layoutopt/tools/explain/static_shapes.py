"""Finds sizes for a model's dynamic dims, with which to try ``--input-shape``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice, zip_longest

import onnx

from layoutopt.errors import ModelError
from layoutopt.files.load import Loaded
from layoutopt.interface.declarations import declared_shape, with_shape
from layoutopt.interface.inputs import pin_input_shapes
from layoutopt.ir import families
from layoutopt.ir.dims import numel, static
from layoutopt.ir.model import Node
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.runtime.input_shapes import Shapes, candidate_shapes

_MAX_TRIES = 24


def fixed_shapes(original: Loaded, given: Mapping[str, Sequence[int]]) -> Shapes:
    """A shape for each input that is still dynamic. Empty if the graph fits none of those tried."""
    model = import_model(original)
    graph = model.graph
    declared = graph.input_types
    dynamic = [
        (value, info)
        for value, info in zip(graph.inputs, declared)
        if info.name not in given and value not in graph.initializers and _is_dynamic(info)
    ]
    if any(declared_shape(info) is None for _, info in dynamic):
        infer_shapes(model)  # a Transpose may tell the rank
    ranked = [
        info if declared_shape(info) else with_shape(info, (None,) * len(value.shape or ()))
        for value, info in dynamic
        if declared_shape(info) or value.shape
    ]
    if not ranked:
        return {}
    pinned = [info for info in declared if info.name in given]
    for shapes in islice(candidate_shapes([*pinned, *ranked], given), _MAX_TRIES):
        if _can_run(original, shapes):
            return {info.name: shapes[info.name] for info in ranked}
    return {}


def _is_dynamic(info: onnx.ValueInfoProto) -> bool:
    shape = declared_shape(info)
    fixed = shape is not None and all(isinstance(dim, int) for dim in shape)
    return info.type.HasField("tensor_type") and not fixed


def _can_run(original: Loaded, shapes: Shapes) -> bool:
    model = import_model(original)
    pin_input_shapes(model, shapes)
    try:
        infer_shapes(model)
    except ModelError:
        return False
    return all(map(_fits, model.graph.nodes))


def _fits(node: Node) -> bool:
    """False if the node is sure to fail on the sizes that reach it."""
    shapes = [static(value.shape) if value else None for value in node.inputs]
    known = [shape for shape in shapes if shape is not None]
    if node.op in families.BROADCASTING:
        axes = zip_longest(*map(reversed, known), fillvalue=1)
        return all(len({*sizes} - {1}) <= 1 for sizes in axes)
    if node.op == "Concat" and known:
        return sum(len({*sizes}) > 1 for sizes in zip(*filter(numel, known))) <= 1
    if len(shapes) < 2 or shapes[0] is None or shapes[1] is None:
        return True
    first, second = shapes[0], shapes[1]
    if node.op == "Conv":
        return first[1:2] == tuple(size * node.attribute("group", 1) for size in second[1:2])
    if node.op == "MatMul":
        return first[-1:] == second[-2:][:1]
    if node.op == "Reshape" and (output := node.output(0)):
        result = static(output.shape)
        return result is None or numel(first) == numel(result)
    return True

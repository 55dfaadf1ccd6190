"""Finds sizes for a model's dynamic dims, with which to try ``--input-shape``."""

from collections.abc import Mapping, Sequence
from itertools import islice

import onnx

from layoutopt.errors import ModelError
from layoutopt.files.load import Loaded
from layoutopt.interface.declarations import declared_shape, with_shape
from layoutopt.interface.inputs import pin_input_shapes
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
    return not model.graph.fails

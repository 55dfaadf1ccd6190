"""Finds sizes for a model's dynamic dims, with which to try ``--input-shape``."""

from collections.abc import Iterator
from itertools import islice

import onnx

from layoutopt.errors import ModelError
from layoutopt.interface.declarations import declared_shape, with_shape
from layoutopt.interface.inputs import pin_input_shapes, pinned
from layoutopt.ir.copying import copy_of
from layoutopt.ir.model import Model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.runtime.input_shapes import Decoder, Shapes, candidate_shapes

_MAX_TRIES = 24


def fixed_shapes(model: Model) -> Iterator[dict[str, int] | Shapes]:
    """Yields sizes for the dims that are still dynamic, at which shape inference finds no fault.

    The sizes go by dim name if every dim has one and there are several inputs. For a decoder, a
    second set follows, with one new token. The shapes of `model` must have been inferred.
    """
    graph = model.graph
    fed = [
        (v, info) for v, info in zip(graph.inputs, graph.input_types) if v not in graph.initializers
    ]
    ranked = [
        info if declared_shape(info) else with_shape(info, (None,) * len(value.shape or ()))
        for value, info in fed
        if declared_shape(info) or value.shape
    ]
    dynamic = {info.name: declared_shape(info) or () for info in ranked if _is_dynamic(info)}
    decoder = Decoder.of(ranked)
    length = dynamic.get(decoder.tokens, (0, 0))[1] if decoder else None
    for dims in ({}, {length: 1}) if isinstance(length, str) else ({},) if dynamic else ():
        tried = islice(candidate_shapes(pinned(ranked, None, dims), {}), _MAX_TRIES)
        if shapes := next((each for each in tried if _can_run(model, each)), None):
            pairs = {
                pair
                for name, own in dynamic.items()
                for pair in zip(own, shapes[name])
                if not isinstance(pair[0], int)
            }
            by_name = {dim: size for dim, size in sorted(pairs, key=str) if isinstance(dim, str)}
            yield (
                by_name
                if len(by_name) == len(pairs) and len(dynamic) > 2
                else {name: shapes[name] for name in dynamic}
            )


def _is_dynamic(info: onnx.ValueInfoProto) -> bool:
    shape = declared_shape(info)
    fixed = shape is not None and all(isinstance(dim, int) for dim in shape)
    return info.type.HasField("tensor_type") and not fixed


def _can_run(given: Model, shapes: Shapes) -> bool:
    model = copy_of(given)
    pin_input_shapes(model, shapes)
    try:
        infer_shapes(model)
    except ModelError:
        return False
    return not model.graph.fails

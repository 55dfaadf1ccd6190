"""Seeded random inputs of the kind that a model expects: images, token ids, masks, lengths."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper

from layoutopt.errors import RunError
from layoutopt.files.weights import Array
from layoutopt.ir.model import Graph, Node, readers_of
from layoutopt.ops.registry import OPS

Feeds = dict[str, Array]
Span = tuple[float, float]

SIGNED: Span = (-1.0, 1.0)

_MASK = re.compile(r"mask", re.IGNORECASE)
_LENGTH = re.compile(r"(?<![a-z])(seq)?len(s|gths?)?(?![a-z])", re.IGNORECASE)


def required_inputs(graph: Graph) -> list[onnx.ValueInfoProto]:
    """The declarations of the inputs that a caller must feed, having no initializer."""
    pairs = zip(graph.inputs, graph.input_types)
    return [info for value, info in pairs if value not in graph.initializers]


def random_feeds(
    graph: Graph,
    shapes: Mapping[str, tuple[int, ...]],
    seed: int = 0,
    span: Span = SIGNED,
    integers: range = range(8),
) -> Feeds:
    """An array for each required input, in the shape that `shapes` gives it.

    Floats lie in `span`, and indices within the table that they index. Masks and lengths are known
    by their names. Bytes take any value, and other integers lie in `integers`. Raises RunError
    for an input that is not a tensor of numbers.
    """
    rng = np.random.default_rng(seed)
    rows = _table_rows(graph)
    feeds = {}
    for info in required_inputs(graph):
        array: ArrayLike
        name, shape, dtype = info.name, shapes[info.name], input_dtype(info)
        integral = dtype.kind in "iu"
        if _MASK.search(name) and len(shape) == 2 and len(shapes) > 1:
            array = _mask(shape)
        elif dtype.kind == "b":
            array = (
                rng.random(shape) < 0.5 if math.prod(shape) > 1 else np.full(shape, seed % 2 == 0)
            )
        elif name in rows:
            array = rng.integers(0, rows[name], shape)
        elif integral and _LENGTH.search(name) and len(shape) <= 1:
            array = np.full(shape, _sequence_length(shapes))
        elif integral and dtype.itemsize == 1:
            array = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        elif integral:  # a scalar is mostly a count, for which 0 would skip the work
            array = (
                rng.integers(integers.start, integers.stop, shape)
                if shape
                else integers[len(integers) // 2]
            )
        elif len(shape) <= 1 and len(shapes) > 1:
            array = rng.uniform(0.5, 1.5, shape)  # beside other inputs, mostly a scale or a rate
        else:
            array = textured(rng, shape, span)
        feeds[name] = np.asarray(array).astype(dtype)
    return feeds


def input_dtype(info: onnx.ValueInfoProto) -> np.dtype[Any]:
    """The numpy type of an input. Raises RunError unless it is a tensor of numbers."""
    element = info.type.tensor_type.elem_type
    if element == onnx.TensorProto.STRING or element not in helper.get_all_tensor_dtypes():
        raise RunError(f"no random values can be made for the input {info.name!r}: not numbers")
    return np.dtype(helper.tensor_dtype_to_np_dtype(element))


def textured(rng: np.random.Generator, shape: tuple[int, ...], span: Span) -> Array:
    """Noise within `span`, with stripes along every axis.

    Plain noise averages out in a pooling network, which then gives much the same answer for
    every input and for every order of its axes.
    """
    unit = np.asarray(rng.random(shape, np.float32))
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in axes:
        stripes = rng.integers(0, 2, shape[axis]) / len(axes)
        unit += stripes.reshape(-1, *[1] * (len(shape) - axis - 1))
    low, high = span
    return low + (high - low) * unit / (2 if axes else 1)


def _mask(shape: tuple[int, ...]) -> Array:
    """Ones, then a little padding."""
    length = shape[-1]
    return np.broadcast_to(np.arange(length) < length - length // 6, shape)


def _sequence_length(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """A length that no sequence exceeds, whichever of the first two axes is time."""
    return min((max(shape[:2]) for shape in shapes.values() if len(shape) > 1), default=1)


def _table_rows(graph: Graph) -> dict[str, int]:
    """For each input that holds indices into constant tables, the rows of the shortest."""
    readers = readers_of(graph.nodes)
    rows = {}
    for source in graph.inputs:
        found, pending, seen = [], [source], {source}
        while pending:
            value = pending.pop()
            for node in readers[value]:
                if node.op == "Gather" and node.input(1) is value:
                    found.append(_gathered_size(graph, node))
                elif OPS[node.op].copies and (out := node.output(0)) and out not in seen:
                    seen.add(out)
                    pending.append(out)
        if sizes := [size for size in found if size]:
            rows[source.name] = min(sizes)
    return rows


def _gathered_size(graph: Graph, gather: Node) -> int | None:
    table = gather.input(0)
    while table and table.producer and table.producer.op in ("Cast", "DequantizeLinear"):
        table = table.producer.input(0)
    weight = table and (table.weight or graph.initializers.get(table))
    axis = gather.attribute("axis", 0)
    return weight.shape[axis] if weight and -len(weight.shape) <= axis < len(weight.shape) else None

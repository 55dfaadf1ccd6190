"""Measures how far rounding alone moves a model's results, by running a copy with added noise.

Changing the inputs would not do: they may be integers, and a quantizer swallows a small change.
So the copy moves every float tensor that depends on the inputs, by about a rounding error.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto as Types

from layoutopt.errors import RunError
from layoutopt.files.load import Loaded
from layoutopt.ir.model import Graph, Value
from layoutopt.ops.registry import OPS
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.runtime.subject import Subject, Tensors

_SHARES: dict[int, float] = {
    Types.DOUBLE: 1e-5,
    Types.FLOAT: 1e-5,
    Types.FLOAT16: 2**-11,
    Types.BFLOAT16: 2**-8,
}
"""How far an element moves at most, as a share of itself. For float32 that is what a long sum may
be off by, so a value near a quantizer's step crosses it more often here than in a right model."""

_PITCH = "layoutopt_pitch"


class Shaken:
    """A copy of `original` with noise in its float tensors, made when it is first run."""

    def __init__(self, original: Subject, least: float = 0) -> None:
        """`least` is the smallest share by which elements move, for a runtime that is coarser."""
        self.original, self.least = original, least

    @cached_property
    def _copy(self) -> Subject:
        copy = _shaken(self.original.loaded, self.least)
        return Subject(copy, "a copy", timeout=self.original.timeout)

    def runs(self, feeds: Tensors, expose: Sequence[str] = ()) -> Iterator[Tensors]:
        """Yields results for `feeds`, each with different noise, until the copy fails to run."""
        rng = np.random.default_rng(0)
        with suppress(RunError):  # without a measure, only the least tolerance is allowed
            while True:
                pitch = np.array(rng.uniform(1e4, 1e5), np.float32)
                yield self._copy.run(feeds | {_PITCH: pitch}, expose)


def _shaken(loaded: Loaded, least: float) -> Loaded:
    copy = Loaded(deepcopy(loaded.proto), loaded.folder)
    model = import_model(copy)
    infer_shapes(model)
    copy.proto.graph.input.append(onnx.helper.make_tensor_value_info(_PITCH, Types.FLOAT, []))
    exact: set[Value] = set()  # weights, sizes, and what follows from them alone
    names: dict[Value, str] = {}
    scopes: dict[Graph, list[onnx.NodeProto]] = {}
    for graph in replace(model, functions={}).scopes():
        exact.update(graph.initializers, (b for a, b in graph.captures if a in exact))
        nodes = scopes[graph] = []
        for node in graph.nodes:
            assert node.proto is not None
            if node.op in ("Shape", "Size") or exact.issuperset(node.reads()):
                exact.update(filter(None, node.outputs))
            elif not OPS[node.op].copies:
                for place, value in enumerate(node.inputs):
                    if value and value not in exact and value.dtype in _SHARES:
                        if value not in names:
                            names[value] = f"layoutopt_shaken{len(names)}"
                            nodes += _shake(value, names[value], least)
                        node.proto.input[place] = names[value]
            nodes.append(node.proto)
    for graph, nodes in reversed(scopes.items()):  # a node's bodies are copied with it
        del graph.proto.node[:]
        graph.proto.node.extend(nodes)
    return copy


def _shake(value: Value, name: str, least: float) -> list[onnx.NodeProto]:
    """Adds ``x * share * sin(pitch * (x - floor(x)))`` to x, so whole numbers stay exact."""
    text = f"""shake () => () {{
        _x = Cast <to = 1> (source)  _finite = Clip(_x)  _whole = Floor(_finite)
        _part = Sub(_finite, _whole)  _angle = Mul(_part, {_PITCH})  _noise = Sin(_angle)
        _share = Constant <value = float {{{max(_SHARES[value.dtype], least)}}}> ()
        _most = Mul(_finite, _share)  _step = Mul(_most, _noise)  _sum = Add(_x, _step)
        {name} = Cast <to = {value.dtype}> (_sum) }}"""
    nodes = list(onnx.parser.parse_graph(re.sub(r"\b_", f"{name}_", text)).node)
    nodes[0].input[0] = value.name
    return nodes

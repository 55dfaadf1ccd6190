"""A model with its keywords and input sizes, and the text form that fixtures have."""

import json
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto as Types
from onnx import helper, numpy_helper

from layoutopt import AxisRule
from layoutopt.target.loader import load_target
from layoutopt.target.model import Refusal

REGRESSIONS = Path(__file__).parents[2] / "fixtures" / "regressions"

MAX_SPELLED = 256
"""A fixture leaves a larger initializer empty, and `noise` fills it in again."""


def noise(name, dtype, shape):
    """Small numbers that depend on the name alone. Floats are eighths, so most sums are exact."""
    rng, dtype = np.random.default_rng(zlib.crc32(name.encode())), np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.integers(-16, 17, shape) / 8, dtype)
    low, high = {"b": (0, 2), "i": (-5, 6)}.get(dtype.kind, (0, 10))
    numbers = np.asarray(rng.integers(low, high, shape))
    return numbers.astype(str).astype(object) if dtype.kind == "O" else numbers.astype(dtype)


@dataclass
class Case:
    model: onnx.ModelProto
    keywords: dict = field(default_factory=dict)
    """For `optimize`, as JSON holds them."""
    trials: list = field(default_factory=lambda: [{}])
    """For each run, the shape of every input whose declaration leaves it open."""
    values: dict = field(default_factory=dict)
    """The contents of the inputs for which noise will not do: axes, indices, scales."""
    optimizer: bool = True
    """False if onnxruntime's optimizer crashes on the original."""

    def arguments(self):
        rules = {op: AxisRule(**rule) for op, rule in self.keywords.get("rules", {}).items()}
        return {**self.keywords, "rules": rules, "target": _target(self.keywords.get("target"))}

    def feeds(self, trial):
        graph, feeds = self.model.graph, {}
        baked = {tensor.name for tensor in graph.initializer if self.model.ir_version < 4}
        for info in graph.input:
            if info.name not in baked:
                tensor = info.type.tensor_type
                dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
                shape = trial.get(info.name, [dim.dim_value for dim in tensor.shape.dim])
                if info.name in self.values:
                    feeds[info.name] = np.array(self.values[info.name], dtype).reshape(shape)
                else:
                    feeds[info.name] = noise(f"fed {info.name}", dtype, shape)
        return feeds

    def to_text(self, remark):
        """ONNX's text form, under a remark and a line of JSON."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        for tensor in _initializers(model.graph):
            array = numpy_helper.to_array(tensor)
            if array.size > MAX_SPELLED and np.array_equal(array, _filling(tensor)):
                tensor.ClearField("raw_data")
        nibbles = [tensor.name for tensor in _tensors(model) if tensor.data_type == Types.INT4]
        _retype(model, nibbles, Types.INT8)  # the text form has no 4-bit numbers
        header = {"keywords": self.keywords, "trials": self.trials, "values": self.values}
        header = {k: v for k, v in (header | {"int4": nibbles}).items() if v and v != [{}]}
        text = onnx.printer.to_text(model).replace("= }", "= {}")  # as it prints empty strings
        return f"# {remark}\n# {json.dumps(header)}\n{text}\n"

    @classmethod
    def from_text(cls, text):
        _, header, body = text.split("\n", 2)
        model = onnx.parser.parse_model(body)
        for tensor in _initializers(model.graph):
            if np.prod(tensor.dims) > MAX_SPELLED > tensor.ByteSize():
                tensor.CopyFrom(numpy_helper.from_array(_filling(tensor), tensor.name))
        header = json.loads(header.removeprefix("# "))
        _retype(model, header.pop("int4", []), Types.INT4)
        return cls(model, **header)


def _tensors(model):
    yield from _initializers(model.graph)
    yield from (
        each.t for node in all_nodes(model) for each in node.attribute if each.HasField("t")
    )


def _retype(model, names, dtype):
    for tensor in _tensors(model):
        if tensor.name in names:
            array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(dtype))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _target(given):
    """A user's target is given as its base and the keys that differ."""
    if not isinstance(given, dict):
        return given
    keys = {key: tuple(item) if isinstance(item, list) else item for key, item in given.items()}
    base = load_target(keys.pop("base"))
    refuses = [Refusal(op, axes=tuple(axes)) for op, axes in keys.pop("axes", {}).items()]
    refuses += map(Refusal, keys.pop("cpu_ops", ()))
    return replace(base, name="own", refuses=(*base.refuses, *refuses), **keys)


def _filling(tensor):
    return noise(tensor.name, helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims))


def _initializers(graph):
    yield from graph.initializer
    for node in graph.node:
        for body in bodies(node):
            yield from _initializers(body)


def bodies(node):
    return [each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH]


def all_nodes(model):
    pending = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            yield node
            pending += bodies(node)


def reads(node):
    """The names that a node or anything in its bodies reads."""
    names = [*filter(None, node.input)]
    for body in bodies(node):
        names += [name for inner in body.node for name in reads(inner)]
        names += [info.name for info in body.output]
    return names


def retain(entries, wanted):
    """Filters a repeated protobuf field in place."""
    for index in reversed(range(len(entries))):
        if not wanted(entries[index]):
            del entries[index]


def prune(graph):
    """Drops the nodes, initializers and value_info that no output needs. Returns the live names."""
    live = {info.name for info in graph.output}

    def needed(node):
        if live.isdisjoint(node.output):
            return False
        live.update(reads(node), node.output)
        return True

    retain(graph.node, needed)
    retain(graph.initializer, lambda tensor: tensor.name in live)
    retain(graph.value_info, lambda info: info.name in live)
    return live


def prune_model(model):
    live = prune(model.graph)
    retain(model.graph.input, lambda info: info.name in live)
    for _ in list(model.functions):  # each pass may orphan a callee
        called = {node.op_type for node in all_nodes(model)}
        retain(model.functions, lambda function, called=called: function.name in called)

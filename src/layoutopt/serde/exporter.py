"""Converts the IR back to ONNX, and keeps all that the pass did not touch as it was."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any, TypeVar

import onnx
from onnx import helper

from layoutopt.files.draft import Draft, PendingTensor
from layoutopt.files.load import Loaded
from layoutopt.files.weights import ArrayWeight, SparseWeight, StoredWeight, Weight
from layoutopt.ir.dims import Dim, lone_atom
from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ops.registry import OPS
from layoutopt.serde.importer import graph_attributes

_Message = TypeVar("_Message", onnx.ModelProto, onnx.GraphProto, onnx.FunctionProto)
_Initializers = list[onnx.TensorProto | PendingTensor]
_REBUILT = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")


def draft_unchanged(loaded: Loaded) -> Draft:
    """Returns a draft of the model exactly as it was read."""
    proto = loaded.proto
    shell = _copy(proto, without=("graph",))
    shell.graph.CopyFrom(_copy(proto.graph, without=("node", "initializer")))
    return Draft(shell, list(proto.graph.node), list(proto.graph.initializer), loaded.folder)


def export_model(model: Model) -> Draft:
    """Returns a draft of the model. Shapes must have been inferred, to keep `value_info` true."""
    exporter = _Exporter(lists_initializers=model.proto.ir_version < 4)
    shell = _copy(model.proto, without=("graph", "functions"))
    initializers = exporter.declare(model.graph, shell.graph)
    ends = {info.name: info for info in (*shell.graph.output, *shell.graph.input)}
    for info in shell.graph.value_info:  # an entry may repeat a declaration that has changed
        if info.name in ends:
            info.type.CopyFrom(ends[info.name].type)
    shell.graph.value_info.extend(_call_results(model, shell.graph))
    for proto in model.proto.functions:
        graph = model.functions[proto.domain, proto.name, proto.overload]
        shell.functions.add().CopyFrom(exporter.function(graph) if graph.proto is proto else proto)
    entries = {entry.key: entry for entry in shell.metadata_props}
    for key, text in model.metadata.items():
        (entries.get(key) or shell.metadata_props.add(key=key)).value = text
    nodes = [exporter.node(node) for node in model.graph.nodes]
    return Draft(shell, nodes, initializers, model.folder)


def export_node(node: Node) -> onnx.NodeProto:
    """Converts one node. The result may be the input's own proto, so do not edit it."""
    return _Exporter(lists_initializers=False).node(node)


def dim_name(dim: Dim) -> str | None:
    """The name that a graph input gives to a symbolic dim."""
    atom = lone_atom(dim)
    return atom.name if atom else None


class _Exporter:
    def __init__(self, lists_initializers: bool) -> None:
        self.lists_initializers = lists_initializers
        self.made = onnx.GraphProto().node
        """New nodes live in this one message. A message for each would take a kilobyte more."""

    def declare(self, graph: Graph, out: onnx.GraphProto) -> _Initializers:
        """Fills in `out` except for its nodes and dense initializers, and returns the latter."""
        assert isinstance(graph.proto, onnx.GraphProto)
        out.CopyFrom(_copy(graph.proto, without=_REBUILT))
        out.input.extend(map(_named, graph.input_types, graph.inputs))
        out.output.extend(map(_named, graph.output_types, graph.outputs))
        out.value_info.extend(_value_info(graph))
        initializers: _Initializers = []
        pads = {node.input(1) for node in graph.nodes if node.op == "Pad"}
        for value, weight in graph.initializers.items():
            if value in pads and isinstance(weight, ArrayWeight):
                # rknn-toolkit2 2.5.0 edits these in place, and crashes if they are raw bytes.
                numbers = weight.read().ravel().tolist()
                initializers.append(
                    helper.make_tensor(value.name, weight.dtype, weight.shape, numbers)
                )
            elif isinstance(weight, SparseWeight):
                out.sparse_initializer.append(weight.tensor)
                out.sparse_initializer[-1].values.name = value.name
            else:
                initializers.append(_tensor(value.name, weight))
        if self.lists_initializers:
            _list_initializers(graph, out)
        return initializers

    def function(self, graph: Graph) -> onnx.FunctionProto:
        assert isinstance(graph.proto, onnx.FunctionProto)
        out = _copy(graph.proto, without=_REBUILT)
        out.input.extend(value.name for value in graph.inputs)
        out.output.extend(value.name for value in graph.outputs)
        out.node.extend(map(self.node, graph.nodes))
        out.value_info.extend(_value_info(graph))
        return out

    def node(self, node: Node) -> onnx.NodeProto:
        inputs = [value.name if value else "" for value in node.inputs]
        outputs = [value.name if value else "" for value in node.outputs]
        source = node.proto
        proto: onnx.NodeProto
        if source is None:
            proto = self.made.add(op_type=node.op, name=node.name or None)
        elif (
            node.edits
            or node.bodies
            or (source.input[:], source.output[:], source.name) != (inputs, outputs, node.name)
        ):
            proto = onnx.NodeProto() if node.bodies else self.made.add()
            proto.CopyFrom(source)
        else:
            return source
        if proto.name != node.name:
            proto.name = node.name
        proto.input[:], proto.output[:] = inputs, outputs
        for name, setting in (node.edits or {}).items():
            _set_attribute(proto, name, setting)
        if not node.bodies:
            return proto
        for capture in node.captures:
            capture.inner.name = capture.outer.name
        for body, out in zip(node.bodies, graph_attributes(proto)):
            stored = self.declare(body, out)
            pairs = *zip(out.input, body.inputs), *zip(out.output, body.outputs)
            for info, value in () if body.sealed else pairs:
                if contradicts(info, value):
                    info.type.tensor_type.ClearField("shape")
            out.initializer.extend(t.build() if isinstance(t, PendingTensor) else t for t in stored)
            out.node.extend(map(_Exporter(self.lists_initializers).node, body.nodes))
        made: onnx.NodeProto = self.made.add()
        made.CopyFrom(proto)  # the copy does not keep the memory of the replaced bodies
        return made


def _copy(message: _Message, without: Collection[str]) -> _Message:
    """Copies a protobuf message, except for the fields that are named in `without`."""
    kept = {
        each.name: content for each, content in message.ListFields() if each.name not in without
    }
    return type(message)(**kept)


def _named(info: onnx.ValueInfoProto, value: Value) -> onnx.ValueInfoProto:
    if info.name != value.name:
        info = deepcopy(info)
        info.name = value.name
    return info


def _tensor(name: str, weight: Weight) -> onnx.TensorProto | PendingTensor:
    if isinstance(weight, StoredWeight) and weight.tensor.name == name:
        return weight.tensor
    return PendingTensor(name, weight)


def _set_attribute(proto: onnx.NodeProto, name: str, setting: Any) -> None:
    index = next((i for i, old in enumerate(proto.attribute) if old.name == name), None)
    if setting is None:
        if index is not None:
            del proto.attribute[index]
        return
    if isinstance(setting, Weight):
        setting = PendingTensor("", setting).build()
    kind = onnx.AttributeProto.INTS if isinstance(setting, list) and not setting else None
    slot = proto.attribute.add() if index is None else proto.attribute[index]
    slot.CopyFrom(helper.make_attribute(name, setting, attr_type=kind))


def _list_initializers(graph: Graph, out: onnx.GraphProto) -> None:
    """Lists each initializer as an input, as IR version 3 requires. Old ones keep their place."""
    assert isinstance(graph.proto, onnx.GraphProto)
    listed = {info.name: info for info in graph.proto.input}
    place = {name: index for index, name in enumerate(listed)}
    infos = [deepcopy(info) for info in out.input]
    for value, weight in graph.initializers.items():
        made = helper.make_tensor_value_info(value.name, weight.dtype, weight.shape)
        infos.append(listed.get(value.name, made))
    if all(value.name in place for value in graph.inputs):
        infos.sort(key=lambda info: place.get(info.name, len(place)))
    del out.input[:]
    out.input.extend(infos)


def _value_info(graph: Graph) -> list[onnx.ValueInfoProto]:
    """Keeps the old entries that are still true, and adds some for tensors that replace others."""
    inputs = (node.input(index) for node in graph.nodes for index in OPS[node.op].declares(node))
    needed = {value.name for value in inputs if value and value.producer}
    if not graph.proto.value_info and not needed:
        return []
    values = {value.name: value for value in graph.values()}
    named = {dim_name(dim) for value in graph.inputs for dim in value.shape or ()}
    entries = [
        info
        for info in graph.proto.value_info
        if info.name in values and info.name not in needed
        if not contradicts(info, values[info.name], named)
    ]
    listed = {info.name for info in (*entries, *graph.input_types, *graph.output_types)}
    listed.update(value.name for value in (*graph.inputs, *graph.outputs))
    for value in values.values():
        wanted = value.name in needed or (value.described and graph.proto.value_info)
        if wanted and value.name not in listed and value.dtype and value.shape is not None:
            dims = [dim if isinstance(dim, int) else dim_name(dim) for dim in value.shape]
            entries.append(helper.make_tensor_value_info(value.name, value.dtype, dims))
    return entries


def _call_results(model: Model, out: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Declares the results of calls, whose types onnx cannot infer if a function has custom ops."""
    inside = (node for function in model.functions.values() for node in function.nodes)
    if not any("." in node.op and not node.callee for node in inside):
        return []
    listed = {info.name for info in (*out.value_info, *out.output)}
    return [
        helper.make_tensor_value_info(value.name, value.dtype, [None] * len(value.shape))
        for node in model.graph.nodes
        if node.callee
        for value in node.outputs
        if value and value.dtype and value.shape is not None and value.name not in listed
    ]


def contradicts(
    info: onnx.ValueInfoProto, value: Value, named: Collection[str | None] | None = None
) -> bool:
    """Tells whether the declaration `info` disagrees with what was inferred for `value`.

    `named` holds the names of the inputs' dims, and any other name in `info` is ignored. Without
    `named`, sizes of 0 or less are ignored too, since exporters write them for unknown dims.
    """
    declared = info.type.tensor_type
    if value.dtype and declared.elem_type not in (0, value.dtype):
        return True
    if value.shape is None or not declared.HasField("shape"):
        return False

    def differs(old: onnx.TensorShapeProto.Dimension, dim: Dim) -> bool:
        if named and (name := dim_name(dim)):
            return old.dim_value > 0 or (old.dim_param in named and old.dim_param != name)
        claims = old.dim_value > 0 if named is None else old.HasField("dim_value")
        return claims and isinstance(dim, int) and old.dim_value != dim

    dims = declared.shape.dim
    return len(dims) != len(value.shape) or any(map(differs, dims, value.shape))

"""Converts the IR back to ONNX, and keeps all that the pass did not touch as it was."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from layoutopt.files.folder import Folder
from layoutopt.files.load import Loaded
from layoutopt.files.stubs import copy_without, tensor_of
from layoutopt.files.weights import ArrayWeight, SparseWeight, Weight
from layoutopt.ir.dims import Dim, lone_atom
from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ops.registry import OPS
from layoutopt.serde.importer import graph_attributes

_REBUILT = ("node", "initializer", "sparse_initializer", "input", "output", "value_info")


def export_model(model: Model) -> Loaded:
    """Converts a model whose shapes are inferred. Its large weights become stubs."""
    folder = replace(model.folder, held=[*model.folder.held])
    exporter = _Exporter(folder, lists_initializers=model.proto.ir_version < 4)
    out = copy_without(model.proto, ("graph", "functions"))
    exporter.graph(model.graph, out.graph, external=bool(folder.data_files))
    ends = {info.name: info for info in (*out.graph.output, *out.graph.input)}
    for info in out.graph.value_info:  # an entry may repeat a declaration that has changed
        if info.name in ends:
            info.type.CopyFrom(ends[info.name].type)
    out.graph.value_info.extend(_call_results(model, out.graph))
    for proto in model.proto.functions:
        graph = model.functions[proto.domain, proto.name, proto.overload]
        out.functions.add().CopyFrom(exporter.function(graph) if graph.proto is proto else proto)
    entries = {entry.key: entry for entry in out.metadata_props}
    for key, text in model.metadata.items():
        (entries.get(key) or out.metadata_props.add(key=key)).value = text
    return Loaded(out, folder)


def export_node(node: Node) -> onnx.NodeProto:
    """Converts one node, with stubs for new large tensors. Do not edit the result."""
    return _Exporter(Folder(), lists_initializers=False).node(node)


def dim_name(dim: Dim) -> str | None:
    """The name that a graph input gives to a symbolic dim."""
    atom = lone_atom(dim)
    return atom.name if atom else None


class _Exporter:
    def __init__(self, folder: Folder, lists_initializers: bool) -> None:
        """`folder` is given the data of the stubs that are made."""
        self.folder, self.lists_initializers = folder, lists_initializers

    def graph(self, graph: Graph, out: onnx.GraphProto, external: bool = False) -> None:
        """Fills in `out`. With `external`, its large new initializers are bound for a data file."""
        assert isinstance(graph.proto, onnx.GraphProto)
        out.CopyFrom(copy_without(graph.proto, _REBUILT))
        out.input.extend(map(_named, graph.input_types, graph.inputs))
        out.output.extend(map(_named, graph.output_types, graph.outputs))
        out.value_info.extend(_value_info(graph))
        pads = {node.input(1) for node in graph.nodes if node.op == "Pad"}
        for value, weight in graph.initializers.items():
            if value in pads and isinstance(weight, ArrayWeight):
                # rknn-toolkit2 2.5.0 edits these in place, and crashes if they are raw bytes.
                numbers = weight.read().ravel().tolist()
                out.initializer.append(
                    helper.make_tensor(value.name, weight.dtype, weight.shape, numbers)
                )
            elif isinstance(weight, SparseWeight):
                out.sparse_initializer.append(weight.tensor)
                out.sparse_initializer[-1].values.name = value.name
            else:
                out.initializer.add().CopyFrom(tensor_of(weight, value.name, self.folder, external))
        if self.lists_initializers:
            _list_initializers(graph, out)
        for node in graph.nodes:
            out.node.add().CopyFrom(self.node(node))

    def function(self, graph: Graph) -> onnx.FunctionProto:
        assert isinstance(graph.proto, onnx.FunctionProto)
        out = copy_without(graph.proto, _REBUILT)
        out.input.extend(value.name for value in graph.inputs)
        out.output.extend(value.name for value in graph.outputs)
        out.node.extend(map(self.node, graph.nodes))
        out.value_info.extend(_value_info(graph))
        return out

    def node(self, node: Node) -> onnx.NodeProto:
        """Returns the input's own proto if the node is unchanged."""
        inputs = [value.name if value else "" for value in node.inputs]
        outputs = [value.name if value else "" for value in node.outputs]
        source, is_edited = node.proto, node.edits or node.bodies
        wiring = source and (source.input[:], source.output[:], source.name)
        if source and not is_edited and wiring == (inputs, outputs, node.name):
            return source
        proto = deepcopy(source) if source else onnx.NodeProto(op_type=node.op)
        if proto.name != node.name:
            proto.name = node.name
        proto.input[:], proto.output[:] = inputs, outputs
        for name, setting in (node.edits or {}).items():
            is_weight = isinstance(setting, Weight)
            _set_attribute(
                proto, name, tensor_of(setting, "", self.folder) if is_weight else setting
            )
        for capture in node.captures:
            capture.inner.name = capture.outer.name
        for body, out in zip(node.bodies, graph_attributes(proto)):
            self.graph(body, out)
            pairs = *zip(out.input, body.inputs), *zip(out.output, body.outputs)
            for info, value in () if body.sealed else pairs:
                if contradicts(info, value):
                    info.type.tensor_type.ClearField("shape")
        return proto


def _named(info: onnx.ValueInfoProto, value: Value) -> onnx.ValueInfoProto:
    if info.name != value.name:
        info = deepcopy(info)
        info.name = value.name
    return info


def _set_attribute(proto: onnx.NodeProto, name: str, setting: Any) -> None:
    index = next((i for i, old in enumerate(proto.attribute) if old.name == name), None)
    if setting is None:
        if index is not None:
            del proto.attribute[index]
        return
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

"""``--opset``: raises a model's opset, so that newer ops can be used."""

import onnx.version_converter
from onnx import helper

from layoutopt.errors import OptionError
from layoutopt.files.load import Loaded
from layoutopt.files.walk import contents
from layoutopt.ir.model import Node
from layoutopt.ir.names import Namer
from layoutopt.ir.operands import operand
from layoutopt.serde.importer import graph_attributes, import_model, standard_opset
from layoutopt.shapes.infer import infer_shapes

_FLATTENING = ("Hardmax", "LogSoftmax", "Softmax")
_WITHOUT_KERNELS = (
    *("GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike"),
    *("RandomUniform", "RandomUniformLike", "RoiAlign"),
)
"""onnxruntime 1.32 runs these only below opset 22."""


def with_opset(loaded: Loaded, opset: int) -> Loaded:
    """Raises OptionError if the model cannot be converted."""
    own, newest = standard_opset(loaded.proto), onnx.defs.onnx_opset_version()
    if type(opset) is not int or not own <= opset <= newest:
        raise OptionError(
            f"the opset must lie between the model's, {own}, and {newest}, not {opset!r}"
        )
    if opset == own:
        return loaded
    if loaded.proto.functions or loaded.proto.graph.sparse_initializer:
        raise OptionError("onnx cannot raise the opset of a model with functions or sparse weights")
    source = _prepared(loaded, own, opset)
    try:
        raised = onnx.version_converter.convert_version(source, opset)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        cause = str(error).strip().splitlines()[-1].rpartition("failed: ")[2]
        raise OptionError(f"onnx cannot raise the model to opset {opset}: {cause}") from error
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    if (
        raised.ir_version < 4 <= needed
    ):  # from then on, an initializer among the inputs is a default
        stored = {tensor.name for tensor in raised.graph.initializer}
        fed = [info for info in raised.graph.input if info.name not in stored]
        raised.graph.ClearField("input")
        raised.graph.input.extend(fed)
    raised.ir_version = max(raised.ir_version, needed)
    for field in ("output", "value_info", "quantization_annotation"):  # the converter edits these
        raised.graph.ClearField(field)
        getattr(raised.graph, field).extend(getattr(loaded.proto.graph, field))
    declared = {info.name: info for info in loaded.proto.graph.input}
    for info in raised.graph.input:  # one that is an output too has taken the output's type
        info.CopyFrom(declared.get(info.name, info))
    _separate_new_names(raised, source)
    if own < 13 < opset:
        _allow_empty_softmax(Loaded(raised, loaded.folder))
    return Loaded(raised, loaded.folder)


def _prepared(loaded: Loaded, own: int, opset: int) -> onnx.ModelProto:
    """A copy for the converter. Raises OptionError for a node that would come out broken."""
    proto = onnx.ModelProto()
    proto.CopyFrom(loaded.proto)
    model = import_model(Loaded(proto, loaded.folder))
    if own < 13:
        infer_shapes(model)
    for node in model.nodes():
        if own < 13 <= opset and node.op in _FLATTENING:
            _name_last_axis(node)
        elif own < 22 <= opset and node.op in _WITHOUT_KERNELS:
            raise OptionError(
                f"onnxruntime cannot run {node.op} {node.label!r} from opset 22 on, "
                "so the opset can rise to 21 at most"
            )
        elif own < 11 <= opset and node.op == "Resize" and _may_round_up(node):
            raise OptionError(f"from opset 11 on, Resize {node.label!r} would pick other pixels")
    return proto


def _name_last_axis(node: Node) -> None:
    """Wherever onnx cannot infer the rank, its converter wraps a Softmax whose axis is not -1 in a
    Flatten and a Reshape. These hide an attention layer from the planner and from runtimes."""
    shape = operand(node, 0).shape
    for attribute in node.proto.attribute if node.proto and shape else ():
        if attribute.name == "axis" and attribute.i == len(shape or ()) - 1:
            attribute.i = -1


def _separate_new_names(raised: onnx.ModelProto, source: onnx.ModelProto) -> None:
    """The converter numbers its new tensors afresh in each body, so they may hide outer ones."""
    if not any(map(graph_attributes, raised.graph.node)):
        return
    graphs = (each for each in contents(source) if isinstance(each, onnx.GraphProto))
    old = {name for graph in graphs for name in _defined(graph)}
    namer = Namer(old)

    def separate(graph: onnx.GraphProto, outer: dict[str, str]) -> None:
        new = outer | {name: namer.fresh(name) for name in _defined(graph) if name not in old}
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [new.get(name, name) for name in names]
            for body in graph_attributes(node):
                separate(body, new)
        for each in (*graph.initializer, *graph.input, *graph.output, *graph.value_info):
            each.name = new.get(each.name, each.name)

    separate(raised.graph, {})


def _defined(graph: onnx.GraphProto) -> list[str]:
    written = (name for node in graph.node for name in node.output if name)
    return [*written, *(tensor.name for tensor in graph.initializer)]


def _allow_empty_softmax(raised: Loaded) -> None:
    """The Reshape that the converter puts after a flattened Softmax would misread a size of 0."""
    for node in import_model(raised).nodes():
        data = node.input(0) if node.op == "Reshape" and not node.name else None
        is_new = data and data.name == f"{node.label}_intermediate"
        if is_new and node.proto and node.attribute("allowzero") is None:
            node.proto.attribute.append(helper.make_attribute("allowzero", 1))


def _may_round_up(resize: Node) -> bool:
    """At opset 10, onnxruntime rounds up where it shrinks. The converted node rounds down."""
    if resize.attribute("mode", "nearest") != "nearest":
        return False
    scales = operand(resize, 1).data
    return scales is None or any(0 < scale < 1 and 1 / scale % 1 for scale in scales.tolist())

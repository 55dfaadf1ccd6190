"""``--opset``: raises a model's opset, so that newer ops can be used."""

import onnx.version_converter
from onnx import helper

from layoutopt.errors import OptionError
from layoutopt.files.load import Loaded
from layoutopt.serde.importer import import_model, standard_opset
from layoutopt.shapes.infer import infer_shapes

_FLATTENING = ("Hardmax", "LogSoftmax", "Softmax")
_ONE_AXIS_SINCE = 13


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
    source = _with_last_axes(loaded) if own < _ONE_AXIS_SINCE <= opset else loaded.proto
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
    for field in ("output", "value_info"):  # the converter fills in what it inferred
        raised.graph.ClearField(field)
        getattr(raised.graph, field).extend(getattr(loaded.proto.graph, field))
    return Loaded(raised, loaded.folder)


def _with_last_axes(loaded: Loaded) -> onnx.ModelProto:
    """A copy in which an old Softmax over the last axis says -1.

    Otherwise, wherever onnx cannot infer the rank, its converter wraps the op in a Flatten and a
    Reshape, which hide an attention layer from the planner and from runtimes.
    """
    proto = onnx.ModelProto()
    proto.CopyFrom(loaded.proto)
    model = import_model(Loaded(proto, loaded.folder))
    infer_shapes(model)
    for node in model.nodes():
        if node.op in _FLATTENING and node.proto and (data := node.input(0)) and data.shape:
            for attribute in node.proto.attribute:
                if attribute.name == "axis" and attribute.i == len(data.shape) - 1:
                    attribute.i = -1
    return proto

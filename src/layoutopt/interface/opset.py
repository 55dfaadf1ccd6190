"""``--opset``: raises a model's opset, so that newer ops can be used."""

import onnx.version_converter
from onnx import helper

from layoutopt.errors import OptionError
from layoutopt.files.load import Loaded
from layoutopt.serde.importer import standard_opset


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
    try:
        raised = onnx.version_converter.convert_version(loaded.proto, opset)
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

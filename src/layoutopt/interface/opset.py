"""``--opset``: raises a model's opset, so that newer ops can be used.

onnx's version converter sees one node at a time. Given a whole model, it drops functions and
metadata, and hides outer names in bodies. What is said of onnxruntime holds for its release 1.32.
"""

from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache

import onnx
from onnx import TensorProto, helper
from onnx.version_converter import ConvertError, convert_version

from layoutopt.errors import OptionError
from layoutopt.files.load import Loaded
from layoutopt.ir.dims import static
from layoutopt.ir.model import Node, Value, readers_of
from layoutopt.ir.names import Namer
from layoutopt.ir.operands import operand
from layoutopt.serde.importer import OLDEST_OPSET, import_model, standard_opset
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.miscompiled import PASSES_CODES

NEWEST_LOADED = 28  # onnxruntime refuses any model of a later opset
WITHOUT_KERNEL_FROM = {
    **dict.fromkeys(["Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"], 22),
    **dict.fromkeys(["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"], 22),
    **dict.fromkeys(["Attention", "Swish"], 25),  # spelled out, Attention differs on a masked row
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "ReduceLogSum", "ReduceLogSumExp"], 28),
    **dict.fromkeys(["Optional", "OptionalGetElement", "OptionalHasElement"], 28),
}
_ACTIVATIONS = {"Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Selu"}
_ACTIVATIONS |= {"Softplus", "Softsign", "ThresholdedRelu"}


def with_opset(loaded: Loaded, opset: int) -> Loaded:
    """Converts a copy of the model to `opset`, if needed. Raises OptionError if it cannot."""
    own = standard_opset(loaded.proto)
    top = max(own, min(onnx.defs.onnx_opset_version(), NEWEST_LOADED))
    if type(opset) is not int or not own <= opset <= top:
        raise OptionError(
            f"the opset must lie between the model's, {own}, and {top}, not {opset!r}"
        )
    if opset == own:
        return loaded
    proto = deepcopy(loaded.proto)
    if own < OLDEST_OPSET:  # only onnx knows the shapes that such old ops need
        proto = _convert.__wrapped__(proto.SerializeToString(), min(opset, OLDEST_OPSET))
    model = import_model(Loaded(proto, loaded.folder))
    infer_shapes(model)
    namer = Namer(value.name for graph in model.scopes() for value in graph.values())
    for graph in reversed([*model.scopes()]):  # a body is copied with the node that holds it
        users = {v: {n.op for n in nodes} for v, nodes in readers_of(graph.nodes).items()}
        users |= {value: {"output"} for value in graph.outputs}
        for node in graph.nodes:
            for first, why in _limits(node, users, opset):
                if node.opset < first <= opset:
                    raise OptionError(f"{node} cannot be raised to opset {first}: {why}")
        nodes = [new for node in graph.nodes for new in _converted(node, opset, namer)]
        graph.proto.ClearField("node")
        graph.proto.node.extend(nodes)
        if isinstance(graph.proto, onnx.GraphProto) and opset > 8:
            graph.proto.ClearField("input")  # from IR 4 on, a listed initializer is a mere default
            graph.proto.input.extend(graph.input_types)
    for owner in (proto, *proto.functions):
        for entry in owner.opset_import:
            if entry.domain in ("", "ai.onnx") and entry.version == standard_opset(owner):
                entry.version = max(entry.version, opset)
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    proto.ir_version = max(proto.ir_version, needed)
    return Loaded(proto, loaded.folder)


def _limits(node: Node, users: dict[Value, set[str]], opset: int) -> Iterator[tuple[int, str]]:
    """Yields each opset that would break `node` without an error from the converter, and why."""
    op, data = node.op, node.input(0) or Value("")
    if op in WITHOUT_KERNEL_FROM:
        yield WITHOUT_KERNEL_FROM[op], "onnxruntime has no kernel for it from there on"
    elif op in _ACTIVATIONS and data.dtype == TensorProto.DOUBLE:
        yield 19, "onnxruntime cannot run it on float64 from there on"
    elif op == "Scan":
        yield 9, "it would lose its batch axis"
    elif op == "GroupNormalization":
        yield 21, "it would need a scale for each channel, not for each group"
    elif op == "Dropout" and node.output(1) in users:
        yield 10 if node.opset < 10 else 12, "its mask would have another type or other values"
    elif op in ("Clip", "Pad") and data.dtype != TensorProto.FLOAT:
        yield 11, "onnx converts it only for float32"
    elif op == "Resize" and node.opset == 10 and node.attribute("mode", "nearest") == "nearest":
        scales = operand(node, 1).data
        if scales is None or any(0 < scale < 1 and 1 / scale % 1 for scale in scales.tolist()):
            yield 11, "it would pick other pixels, as onnxruntime rounds up where it shrinks"
    elif op in ("Hardmax", "LogSoftmax", "Softmax") and opset == 13:
        axis, shape = node.attribute("axis", 1), data.shape or ()
        dims = shape[1:] if axis > 0 else shape  # the converter's Reshape misreads a 0 in these
        if axis not in (-1, len(shape) - 1) and not (shape and static(dims) and all(dims)):
            yield 13, "it would fail on an empty tensor, as it does not from opset 14 on"
    elif op in PASSES_CODES and op != "Identity":
        source, after = data.producer, users.get(node.output(0) or data)
        codes = source.input(0) if source and source.op == "DequantizeLinear" else None
        if codes and codes.dtype == TensorProto.INT8 and after != {"QuantizeLinear"}:
            yield 21, "onnxruntime's optimizer fails where it reads int8 data and gives floats"


def _converted(node: Node, opset: int, namer: Namer) -> list[onnx.NodeProto]:
    """Returns the nodes that replace `node` at `opset`. One of them is its own proto, edited."""
    own = node.proto
    assert own is not None
    if node.bodies or "." in node.op or node.op.startswith("Constant") or node.opset >= opset:
        return [own]
    if node.opaque:
        raise OptionError(f"onnx cannot raise {node}, which is unknown or depends on its caller")
    raised = _convert(_alone(node).SerializeToString(), opset).graph
    stored = [helper.make_node("Constant", [], [t.name], value=t) for t in raised.initializer]
    steps = [*stored, *map(deepcopy, raised.node)]
    main = next((step for step in steps if step.name == "main"), steps[-1])
    names = {f"in{index}": name for index, name in enumerate(own.input)}
    names |= {"": "", **dict(zip(steps[-1].output, own.output))}
    for step in steps:
        names |= {new: namer.fresh(node.label) for new in step.output if new not in names}
        step.input[:], step.output[:] = map(names.get, step.input), map(names.get, step.output)
    if steps[-1] is not main and opset > 13:  # the Reshape after a flattened Softmax
        steps[-1].attribute.append(helper.make_attribute("allowzero", 1))
    own.op_type = node.op if node.op == "Hardmax" else main.op_type
    own.input[:], own.output[:] = main.input, main.output
    attributes = {each.name: each for each in main.attribute}
    if main.op_type == "Resize" and node.opset < 11 <= opset:  # onnx 1.19 forgets these
        old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        attributes |= {name: helper.make_attribute(name, text) for name, text in old.items()}
    docs = {each.name: each.doc_string or None for each in own.attribute}
    own.ClearField("attribute")
    for each in attributes.values():
        own.attribute.add(doc_string=docs.get(each.name)).MergeFrom(each)
    return [own if step is main else step for step in steps]


def _alone(node: Node) -> onnx.ModelProto:
    """Wraps `node` in a model without its names or sizes, so that equal layers share a result."""
    inputs = [f"in{index}" if value else "" for index, value in enumerate(node.inputs)]
    outputs = [f"out{index}" if value else "" for index, value in enumerate(node.outputs)]
    while inputs and not inputs[-1]:  # the converter would take these for given
        inputs.pop()
    op = "Softmax" if node.op == "Hardmax" else node.op  # onnx 1.19 forgets to flatten a Hardmax
    main = helper.make_node(op, inputs, outputs, "main")
    main.attribute.extend(node.stored.protos.values())
    graph = helper.make_graph([main], "alone", [], [])
    for name, value in zip(inputs, node.inputs):
        if value:
            dims = None if value.shape is None else [None] * len(value.shape)
            graph.input.append(helper.make_tensor_value_info(name, value.dtype, dims))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", node.opset)])


@lru_cache(maxsize=256)
def _convert(model: bytes, opset: int) -> onnx.ModelProto:
    try:
        return convert_version(onnx.load_from_string(model), opset)
    except (RuntimeError, ConvertError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).strip().splitlines()[-1].rpartition("failed: ")[2]
        raise OptionError(f"onnx cannot raise the model to opset {opset}: {cause}") from error

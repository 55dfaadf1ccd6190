"""Between symbolic dims and ONNX's own types: graph inputs, and ``onnx.shape_inference``."""

import math
import re
from collections import defaultdict

import onnx
from onnx import helper, numpy_helper

from layoutopt.ir.dims import NOMINAL_SIZE, Dim, symbol
from layoutopt.ir.model import Model, Node
from layoutopt.serde.exporter import dim_name, export_node

_REAL_NAME = re.compile(r"(?!(?:none|null|unk|unknown|dynamic|dyn|any|_+)$).*[^\W\d].*", re.I)
_MAX_ARGUMENT = 64
_ONE_TOKEN = math.nextafter(1, 2)
"""The planner takes a dim that counts as 1 for a batch. A decoder's step is longer in a prompt."""


def read_inputs(model: Model, distinct_dims: bool) -> None:
    """Takes the inputs' types from their declarations.

    Runtimes do not hold dims that share a name to one size, and exporters reuse names freely. So
    with `distinct_dims`, every dynamic dim is an unknown of its own.
    """
    graph, symbols = model.graph, model.symbols
    listed = [[dim.dim_param for dim in i.type.tensor_type.shape.dim] for i in graph.input_types]
    doubtful = {name for names in listed for name in names if names.count(name) > 1}
    for value, info in zip(graph.inputs, graph.input_types):
        tensor = info.type.tensor_type
        value.dtype, value.shape, value.data = tensor.elem_type, None, None
        if not tensor.HasField("shape"):
            continue
        dims: list[Dim] = []
        typical = model.typical.get(info.name)
        for axis, dim in enumerate(tensor.shape.dim):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                dims.append(dim.dim_value)
                continue
            name = dim.dim_param
            real = isinstance(name, str) and name not in doubtful and _REAL_NAME.match(name)
            size = typical[axis] if typical else NOMINAL_SIZE if axis else 1
            unknown = symbol(name if real else None, max(size, _ONE_TOKEN if axis else 1))
            key = name if real and not distinct_dims else (info.name, axis)
            dims.append(symbols.setdefault(key, unknown))
        value.shape = tuple(dims)


def ask_onnx(node: Node) -> bool:
    """Infers a standard op's outputs with onnx, if it can. False if onnx refuses the operands."""
    names: dict[Dim, str] = {}
    types, data = {}, {}
    for value in filter(None, node.inputs):
        if not value.dtype:
            return True
        dims = [
            dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}")
            for dim in value.shape or ()
        ]
        shape = None if value.shape is None else dims
        types[value.name] = helper.make_tensor_type_proto(value.dtype, shape)
        known = value.data
        if known is not None and known.dtype != object and known.size <= _MAX_ARGUMENT:
            data[value.name] = numpy_helper.from_array(known, value.name)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op, node.opset),
            export_node(node),
            {"": onnx.TypeProto(), **types},
            data,
            opset_imports=[helper.make_opsetid("", node.opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as why:
        return not isinstance(why, onnx.shape_inference.InferenceError)
    symbols = {name: dim for dim, name in names.items()}
    for value in filter(None, node.outputs):
        tensor = inferred.get(value.name, onnx.TypeProto()).tensor_type
        value.dtype = tensor.elem_type
        if tensor.HasField("shape"):
            value.shape = tuple(
                dim.dim_value if dim.dim_value > 0 else symbols.get(dim.dim_param) or symbol()
                for dim in tensor.shape.dim
            )
    return True


def shared_names(model: Model) -> list[str]:
    """The names that several inputs give to dims which are not proven equal."""
    dims: dict[str | None, set[Dim]] = defaultdict(set)
    for value in model.graph.inputs:
        for axis, dim in enumerate(value.shape or ()):
            dims[dim_name(model.symbols.get((value.name, axis), 0))].add(dim)
    return [name for name, found in dims.items() if name and len(found) > 1]

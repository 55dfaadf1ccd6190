"""The models that the tools look at, and words for their parts."""

import onnx

from layoutopt.files.draft import Draft, PendingTensor
from layoutopt.files.load import Loaded
from layoutopt.files.weights import StoredWeight
from layoutopt.interface.declarations import DeclaredShape
from layoutopt.ir.dims import Shape
from layoutopt.ir.model import Graph, Model, Value
from layoutopt.serde.exporter import dim_name
from layoutopt.serde.importer import import_model


def import_draft(draft: Draft) -> Model:
    """The layer graph of the model that `draft` would write. No initializer is copied."""
    weights = {
        tensor.name: tensor.weight
        if isinstance(tensor, PendingTensor)
        else StoredWeight(tensor, draft.folder)
        for tensor in draft.initializers
    }
    proto = onnx.ModelProto()
    proto.CopyFrom(draft.shell)
    proto.graph.node.extend(draft.nodes)
    for name, weight in weights.items():
        proto.graph.initializer.add(name=name, data_type=weight.dtype, dims=weight.shape)
    model = import_model(Loaded(proto, draft.folder))
    for value in model.graph.initializers:
        if value.name in weights:
            model.graph.initializers[value] = weights[value.name]
            value.weight = value.weight and weights[value.name]
    return model


def scope_titles(model: Model) -> dict[Graph, str]:
    """What to call each body and function."""
    titles = {graph: f"function {key[0]}.{key[1]}" for key, graph in model.functions.items()}
    for node in model.nodes():
        if node.bodies and node.proto:
            names = [a.name for a in node.proto.attribute if a.type == onnx.AttributeProto.GRAPH]
            names += ["body"] * (len(node.bodies) - len(names))
            titles |= {
                body: f"the {name} of {node.op} {node.label!r}"
                for body, name in zip(node.bodies, names)
            }
    return titles


def shown_dims(shape: Shape) -> DeclaredShape:
    """With None for each dim that has neither a size nor a name."""
    return tuple(dim if isinstance(dim, int) else dim_name(dim) for dim in shape)


def shown_shape(value: Value | None) -> DeclaredShape | None:
    return None if value is None or value.shape is None else shown_dims(value.shape)

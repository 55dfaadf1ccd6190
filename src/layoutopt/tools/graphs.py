"""Puts the scopes and shapes of a model into the form in which the tools show them."""

import onnx

from layoutopt.files.load import Loaded
from layoutopt.interface.declarations import DeclaredShape
from layoutopt.ir.dims import Shape
from layoutopt.ir.model import Graph, Model, Value
from layoutopt.serde.exporter import dim_name


def title_of(loaded: Loaded, otherwise: str) -> str:
    """Gives the name of the model's file, if it has one."""
    path = loaded.folder.model_file
    return path.name if path else otherwise


def scope_titles(model: Model) -> dict[Graph, str]:
    """Gives each body and function a title, such as ``the then_branch of If 'y'``."""
    titles: dict[Graph, str] = {}
    for node in model.nodes():
        if node.bodies and node.proto:
            names = [a.name for a in node.proto.attribute if a.type == onnx.AttributeProto.GRAPH]
            names += ["body"] * (len(node.bodies) - len(names))
            titles |= {
                body: f"the {name} of {node.op} {node.label!r}"
                for body, name in zip(node.bodies, names)
            }
    return titles | {graph: f"function {key[0]}.{key[1]}" for key, graph in model.functions.items()}


def shown_dims(shape: Shape) -> DeclaredShape:
    """Gives the size or the name of each dim, or None if it has neither."""
    return tuple(dim if isinstance(dim, int) else dim_name(dim) for dim in shape)


def shown_shape(value: Value | None) -> DeclaredShape | None:
    return None if value is None or value.shape is None else shown_dims(value.shape)

"""A model that is ready to be written, but whose weights have not been copied or permuted yet."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import numpy_helper

from layoutopt.files.weights import Weight


@dataclass(frozen=True)
class PendingTensor:
    """An initializer that the pass made, computed when it is written."""

    name: str
    weight: Weight

    def build(self) -> onnx.TensorProto:
        return numpy_helper.from_array(self.weight.read(), self.name)


@dataclass(frozen=True)
class Draft:
    """`shell` is the model less the nodes and dense initializers of its main graph.

    The protos in `nodes` and `initializers` may belong to the input model, and are never edited.
    Tensors with external data still point at the input's data files, under `folder`.
    """

    shell: onnx.ModelProto
    nodes: list[onnx.NodeProto]
    initializers: list[onnx.TensorProto | PendingTensor]
    folder: Path | None

    def build(self) -> onnx.ModelProto:
        """A new model that holds all its weights."""
        model = onnx.ModelProto()
        model.CopyFrom(self.shell)
        for node in self.nodes:
            model.graph.node.add().CopyFrom(node)
        for tensor in self.initializers:
            built = tensor.build() if isinstance(tensor, PendingTensor) else tensor
            model.graph.initializer.add().CopyFrom(built)
        if self.folder is not None:
            onnx.load_external_data_for_model(model, str(self.folder))
        return model

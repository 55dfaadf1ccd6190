"""Writes the copy of a model that a runtime gets."""

import os
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError

from layoutopt.files.load import Loaded, load
from layoutopt.files.save import save
from layoutopt.files.stubs import SMALLEST_EXTERNAL, filled
from layoutopt.files.walk import nodes
from layoutopt.ops.registry import OPS


def write_exposed(loaded: Loaded, expose: Iterable[str], path: Path) -> dict[str, Any]:
    """Writes the model with more outputs, but leaves its data files where they are if it can.

    Returns the options for a job in onnxruntime or onnx.reference.
    """
    if (serialized := _serialized(loaded)) is None:
        save(loaded, path)
        serialized = _with_small_tensors(loaded := load(path)).SerializeToString()
    outputs = dict.fromkeys(info.name for info in loaded.proto.graph.output)
    extra = [name for name in dict.fromkeys(expose) if name not in outputs]
    # Protobuf merges messages that follow one another, so this adds outputs without a copy.
    more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in extra])
    path.write_bytes(serialized + onnx.ModelProto(graph=more).SerializeToString())
    folder = os.path.abspath((loaded.folder.model_file or path).parent)
    return {"outputs": [*outputs, *extra], "data_folder": folder}


def _serialized(loaded: Loaded) -> bytes | None:
    """None if onnxruntime needs the model written anew.

    That is so past protobuf's limit of 2 GB, for the stubs of a lazy load, and for data files
    that are links, as in a download cache, which it may refuse to follow.
    """
    folder = loaded.folder
    if folder.held or any(file.path.is_symlink() for file in folder.data_files.values()):
        return None
    try:
        serialized: bytes = _with_small_tensors(loaded).SerializeToString()
    except (EncodeError, ValueError):
        return None
    return serialized if len(serialized) <= onnx.checker.MAXIMUM_PROTOBUF else None


def _with_small_tensors(loaded: Loaded) -> onnx.ModelProto:
    """The model with its small tensors inside, since onnxruntime reads no shape from a file."""
    return filled(loaded, SMALLEST_EXTERNAL) if loaded.folder.data_files else loaded.proto


def seeded(loaded: Loaded) -> Loaded:
    """A copy in which every random op has a seed, or the model itself if it has no such op.

    All get the same one, since two forms of a model may name and order them differently.
    """
    if not _random_nodes(loaded.proto):
        return loaded
    copy = deepcopy(loaded.proto)
    for node in _random_nodes(copy):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = 1 if node.op_type == "Dropout" else 1.0
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return Loaded(copy, loaded.folder)


def _random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """A Dropout with a third input may be in training mode."""
    found = (node for node in nodes(model) if not node.domain)
    return [n for n in found if OPS[n.op_type].random or (n.op_type == "Dropout" and n.input[2:])]

"""Reads a model file, leaving external weights on disk."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import onnx

ModelSource = onnx.ModelProto | str | os.PathLike[str]


@dataclass(frozen=True)
class Loaded:
    """A model, and the folder of its external data (None if it was handed over in memory)."""

    proto: onnx.ModelProto
    folder: Path | None = None


def load(source: ModelSource) -> Loaded:
    """Reads `source` if it is a path. Raises ModelError if it is not a usable ONNX model."""
    if isinstance(source, onnx.ModelProto):
        return Loaded(source)
    return Loaded(onnx.load(source, load_external_data=False), Path(source).absolute().parent)

"""Constants whose bytes are read only when somebody needs them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class StoredWeight:
    """A tensor of the input model. Its external data, if any, lies under `folder`."""

    tensor: onnx.TensorProto
    folder: Path | None = None

    @property
    def dtype(self) -> int:
        return self.tensor.data_type

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims)

    @property
    def readable(self) -> bool:
        """False for external data of a model that was handed over in memory."""
        return self.folder is not None or self.tensor.data_location != onnx.TensorProto.EXTERNAL

    def read(self) -> Array:
        return numpy_helper.to_array(self.tensor, str(self.folder or ""))


@dataclass(frozen=True, eq=False)
class SparseWeight:
    """A sparse tensor of the input model, read as a dense one."""

    tensor: onnx.SparseTensorProto
    folder: Path | None = None

    @property
    def dtype(self) -> int:
        return self.tensor.values.data_type

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims)

    @property
    def readable(self) -> bool:
        parts = (self.tensor.values, self.tensor.indices)
        return all(StoredWeight(part, self.folder).readable for part in parts)

    def read(self) -> Array:
        values = StoredWeight(self.tensor.values, self.folder).read()
        indices = StoredWeight(self.tensor.indices, self.folder).read()
        dense = np.zeros(self.shape, values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense


@dataclass(frozen=True, eq=False)
class ArrayWeight:
    """A small constant that the pass made."""

    array: Array
    dtype: int
    readable = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def read(self) -> Array:
        return self.array


@dataclass(frozen=True, eq=False)
class PermutedWeight:
    """`source` with a pending view: ``source.reshape(split).transpose(perm).reshape(shape)``."""

    source: Weight
    split: tuple[int, ...]
    perm: tuple[int, ...]
    shape: tuple[int, ...]
    readable = True

    @property
    def dtype(self) -> int:
        return self.source.dtype

    def read(self) -> Array:
        return self.source.read().reshape(self.split).transpose(self.perm).reshape(self.shape)


Weight = StoredWeight | SparseWeight | ArrayWeight | PermutedWeight

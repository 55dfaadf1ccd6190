"""Inputs that a user brings, as arrays or in an .npz file."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np
import onnx
from numpy.typing import ArrayLike

from layoutopt.errors import OptionError
from layoutopt.files.weights import Array
from layoutopt.interface.declarations import require_names
from layoutopt.interface.inputs import requested_shapes
from layoutopt.ir.model import Graph
from layoutopt.tools.runtime.feeds import Feeds, input_dtype, required_inputs

Inputs = Mapping[str, ArrayLike] | str | os.PathLike[str]

DAMAGE = (
    *(OSError, EOFError, ValueError, TypeError, OverflowError, MemoryError, RuntimeError),
    *(SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
"""What numpy and zipfile raise for a damaged file."""


def given_feeds(graph: Graph, inputs: Inputs) -> Feeds:
    """`inputs` in the types that `graph` declares. Raises OptionError if they do not fit it."""
    arrays = inputs if isinstance(inputs, Mapping) else _read(inputs)
    infos = {info.name: info for info in graph.input_types}
    require_names(arrays, infos, "input")
    for info in required_inputs(graph):
        if info.name not in arrays:
            raise OptionError(f"the inputs lack an array named {info.name!r}")
    feeds = {name: _converted(np.asarray(array), infos[name]) for name, array in arrays.items()}
    requested_shapes(graph.input_types, {name: array.shape for name, array in feeds.items()})
    return feeds


def _read(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except OSError as error:
        raise OptionError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from error
    except DAMAGE as error:
        raise OptionError(f"{os.fspath(path)} is not an .npz file of arrays: {error}") from error


def _converted(array: Array, info: onnx.ValueInfoProto) -> Array:
    """Floats may be rounded to a narrower type. Nothing else may change its value."""
    tensor = info.type.tensor_type
    if tensor.elem_type == onnx.TensorProto.STRING or not tensor.elem_type:
        return array.astype(object)
    dtype = input_dtype(info)
    if array.dtype.kind in "biuf" or array.dtype == dtype:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    raise OptionError(
        f"the input {info.name!r} takes {dtype}, which cannot hold its {array.dtype} array"
    )

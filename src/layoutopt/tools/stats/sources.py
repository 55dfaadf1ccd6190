"""Where batches come from: array files, folders of them, streams and iterables."""

import os
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from layoutopt.errors import LayoutoptError, OptionError
from layoutopt.files.folder import Folder
from layoutopt.files.weights import Array, StoredWeight
from layoutopt.tools.runtime.given import DAMAGE
from layoutopt.tools.stats.batches import Batch, SourceError, as_batch, named
from layoutopt.tools.stats.stream import is_url, receive

Source = str | os.PathLike[str] | Iterable[Any]

_TEST_TENSOR = re.compile(r"(input|output)_[0-9]+\.pb")


def is_stream(source: Source) -> bool:
    return any(map(is_url, _places(source)))


def read_batches(source: Source, timeout: float) -> Generator[Batch, None, None]:
    """The batches of a path or URL, a list of them, or an iterable; each is read when asked for."""
    places = _places(source)
    if is_stream(source):
        if not all(map(is_url, places)):
            raise OptionError("streams and files cannot be read together")
        yield from receive(list(map(str, places)), timeout)
    elif places:
        paths = [path for place in places for path in _batch_paths(Path(place))]
        yield from map(_read, paths)
    elif isinstance(source, Mapping) or hasattr(source, "__array__"):
        yield as_batch(source)
    else:
        yield from map(as_batch, source)  # type: ignore[arg-type]  # a path is among `places`


def _places(source: Source) -> Sequence[str | os.PathLike[str]]:
    """Lists the paths and URLs in `source`. There are none if it holds the data itself."""
    listed = source if isinstance(source, list | tuple) else [source]
    places = [place for place in listed if isinstance(place, str | os.PathLike)]
    return places if len(places) == len(listed) else []


def _batch_paths(path: Path) -> list[Path]:
    """Lists the batches at `path`: itself if it is a file or test data set, or else its entries."""
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        if _test_tensors(path):
            return [path]
        found = sorted(filter(_is_batch, path.iterdir()), key=_numeric_order)
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from None
    if not found:
        raise SourceError(f"{path} holds no .npy or .npz files and no test_data_set_* folders")
    return found


def _is_batch(path: Path) -> bool:
    if path.is_dir():
        return path.name.startswith("test_data_set_") and bool(_test_tensors(path))
    return path.suffix.lower() in (".npy", ".npz") and not path.name.startswith(".")


def _test_tensors(folder: Path) -> list[Path]:
    """Lists the input files of a test data set, and then its output files."""
    found = (path for path in folder.iterdir() if _TEST_TENSOR.fullmatch(path.name))
    return sorted(found, key=_numeric_order)


def _numeric_order(path: Path) -> list[str | int]:
    """Sorts ``batch_2`` before ``batch_10``."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _read(path: Path) -> Batch:
    if path.is_dir():
        return named(map(_read_tensor, _test_tensors(path)))
    try:
        return _read_numpy(path)
    except DAMAGE as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        if "pickle" in str(cause) or "Python objects" in str(cause):
            cause = "it holds pickled objects, which are never loaded"
        raise SourceError(f"cannot read {path}: {cause}") from None


def _read_numpy(path: Path) -> Batch:
    with path.open("rb") as file:
        magic = file.read(len(np.lib.format.MAGIC_PREFIX))
        if magic == np.lib.format.MAGIC_PREFIX:
            return as_batch(np.load(path, mmap_mode="r", allow_pickle=False))
        if not magic.startswith(b"PK"):
            hint = "; a model goes after --model" if path.suffix.lower() == ".onnx" else ""
            raise ValueError(f"it is not an .npy or .npz file{hint}")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            return as_batch(dict(archive))


def _read_tensor(path: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return tensor.name or path.stem, StoredWeight(tensor, Folder(path)).read()
    except (OSError, DecodeError, LayoutoptError, KeyError, TypeError, ValueError) as error:
        raise SourceError(f"cannot read {path} as an ONNX tensor: {error}") from None

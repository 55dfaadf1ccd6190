"""Finds the data of tensors that do not hold it themselves: external tensors, and stubs."""

import os
import stat
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from onnx import TensorProto

from layoutopt.errors import ModelError
from layoutopt.files.payload import CHUNK, Payload, raw_size
from layoutopt.files.wire import mark, stub_index

LFS_POINTER = b"version https://git-lfs."
_EXTERNAL = TensorProto.EXTERNAL  # looked up once, since it is needed for every tensor


class DataFile:
    """A file of external data. It is open only while read, since a model may have thousands."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pinned: int | None = None
        try:
            self.status = path.stat()
        except FileNotFoundError:
            raise ModelError(f"the data file {path} is missing") from None
        except OSError as error:
            raise ModelError(f"cannot read the data file {path}: {error.strerror}") from error
        if not stat.S_ISREG(self.status.st_mode):
            raise ModelError(f"the data file {path} is not a regular file")
        self._spans: dict[tuple[int, int], Payload] = {}
        if b"".join(self._read(0, min(self.status.st_size, len(LFS_POINTER)))) == LFS_POINTER:
            raise ModelError(f"the data file {path} is a Git LFS pointer; run 'git lfs pull'")

    def span(self, offset: int, size: int) -> Payload:
        """Returns a part of the file. Tensors that share their bytes get the same object."""
        if (offset, size) not in self._spans:
            chunks = partial(self._read, offset, size)
            self._spans[offset, size] = Payload(size, chunks, external=True)
        return self._spans[offset, size]

    def pin(self) -> None:
        """Keeps the file open, so that it can still be read once it has lost its name."""
        if self._pinned is None:
            self._pinned = os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            weakref.finalize(self, os.close, self._pinned)

    def _read(self, offset: int, size: int) -> Iterator[bytes]:
        changed = ModelError(f"the data file {self.path} has changed since the model was read")
        try:
            with open(self._pinned or self.path, "rb", closefd=not self._pinned) as file:
                if _version(os.fstat(file.fileno())) != _version(self.status):
                    raise changed
                for start in range(offset, offset + size, CHUNK):
                    wanted = min(CHUNK, offset + size - start)
                    file.seek(start)
                    chunk = file.read(wanted)
                    if len(chunk) < wanted:
                        raise changed
                    yield chunk
        except OSError as error:
            raise ModelError(f"cannot read the data file {self.path}: {error.strerror}") from error


@dataclass
class Folder:
    """The folder that a model was read from, with all that is needed to find its tensors' data."""

    model_file: Path | None = None
    """The model's own path, or None if it came from memory or from a stream."""
    held: list[Payload] = field(default_factory=list)
    """The data of the model's stubs, by index."""
    data_files: dict[str, DataFile] = field(default_factory=dict)
    """The data files that the model uses, by location."""
    others: Collection[str] = ()
    """The real paths of the files that other models of the same run read or write."""

    def hold(self, tensor: TensorProto, payload: Payload) -> TensorProto:
        """Makes `tensor`, which has no data, a stub for `payload`."""
        self.held.append(payload)
        return mark(tensor, len(self.held) - 1)

    def reaches(self, tensor: TensorProto) -> bool:
        """External data is out of reach if the model was not read from a path."""
        return self.model_file is not None or not is_external(tensor)

    def locate(self, tensor: TensorProto) -> Payload | None:
        """Finds the data of an external tensor or a stub. Other tensors give None."""
        if is_external(tensor):
            return self._external_data(tensor)
        index = stub_index(tensor)
        if index is not None and index >= len(self.held):
            raise ModelError(f"{describe(tensor)} has no data")
        return None if index is None else self.held[index]

    def data_file_at(self, path: Path) -> DataFile | None:
        """Finds the model's data file that `path` leads to, even by a link or another name."""
        if not self.data_files or not path.exists():
            return None
        status = path.stat()
        files = self.data_files.values()
        return next((file for file in files if os.path.samestat(file.status, status)), None)

    def pin(self, path: Path) -> None:
        """If `path` is a data file of the model, keeps it readable after `path` is removed."""
        if file := self.data_file_at(path):
            file.pin()

    def _external_data(self, tensor: TensorProto) -> Payload:
        if self.model_file is None:
            raise ModelError(
                f"the data of {describe(tensor)} is in a file that was not loaded with the "
                "model; pass the model's path instead of the model"
            )
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location")
        if not location or not isinstance(location, str) or "\0" in location:
            raise ModelError(f"{describe(tensor)} is external, but names no usable data file")
        if location not in self.data_files:
            self.data_files[location] = DataFile(_within(self.model_file.parent, location))
        file = self.data_files[location]
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0)
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0:
            raise ModelError(f"{describe(tensor)} has an invalid offset or length in {file.path}")
        needed = raw_size(tensor.data_type, tensor.dims)
        length = length or (max(file.status.st_size - offset, 0) if needed is None else needed)
        if offset + length > file.status.st_size:
            raise ModelError(
                f"the data file {file.path} is too short: it has {file.status.st_size:,} bytes, "
                f"and {describe(tensor)} ends at {offset + length:,}"
            )
        return file.span(offset, length)


def is_external(tensor: TensorProto) -> bool:
    return bool(tensor.data_location == _EXTERNAL)


def describe(tensor: TensorProto) -> str:
    return f"the tensor {tensor.name!r}" if tensor.name else "a constant"


def _within(folder: Path, location: str) -> Path:
    """Refuses a location that leaves `folder` as written. Links, as in a cache, are allowed."""
    relative = Path(os.path.normpath(location))
    if relative.anchor or ".." in relative.parts:
        raise ModelError(f"the data path {location!r} leaves the model's folder")
    return folder / relative


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns

"""Writes a model whole or not at all, streaming its weights from where they lie."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import EncodeError

from layoutopt.errors import ModelError
from layoutopt.files import atomic, formats, sidecar, wire
from layoutopt.files.folder import Folder
from layoutopt.files.load import Loaded
from layoutopt.files.payload import Payload
from layoutopt.files.stubs import SMALLEST_EXTERNAL, Detached, outline

MAX_MODEL_BYTES = (1 << 31) - 1
"""The largest message that protobuf can parse. A larger model gets a data file."""

_FRAMING = 128  # the most that one tensor's tags and lengths, or its location, can add


def save(loaded: Loaded, path: str | os.PathLike[str]) -> Path | None:
    """Writes to `path`, or to stdout for ``"-"``, in the form that the extension names.

    Tensors that were external go to a data file beside it, and so do all large ones of a model
    past 2 GB. Returns the path of that file, if any. Raises ModelError if it cannot write.
    """
    check_destination(path, loaded.folder)
    model, detached = outline(loaded)
    with atomic.writing("standard output" if path == "-" else path):
        if path != "-" and not atomic.is_stream(Path(path)):
            return _save_file(model, detached, Path(path), loaded)
        if not _fits(model, detached, loaded):
            raise ModelError("a model past 2 GB needs a data file, so it cannot go to a stream")
        with nullcontext(sys.stdout.buffer) if path == "-" else open(path, "wb") as stream:
            _write(model, _marked(detached), loaded, None, stream)
            stream.flush()
        return None


def check_destination(path: str | os.PathLike[str], folder: Folder) -> None:
    """Raises ModelError if a model that was read from `folder` is not to be written to `path`."""
    if path == "-":
        if sys.stdout.isatty():
            raise ModelError("standard output is a terminal; redirect it, or name a file with -o")
        return
    atomic.check_writable(path)
    if folder.data_file_at(Path(path)):
        raise ModelError(f"cannot write {path}: it is a data file of the input")


def _save_file(
    model: onnx.ModelProto, detached: Detached, path: Path, loaded: Loaded
) -> Path | None:
    external, inline = _divide(model, detached, loaded)
    write_model = partial(_write, model, _marked(inline), loaded, formats.form_for(path))
    original = loaded.folder.model_file
    in_place = bool(original and original.exists() and path.exists() and path.samefile(original))
    # A link is followed, unless that would overwrite a cached input or leave the data file behind.
    target = path if in_place or external else Path(os.path.realpath(path))
    output = sidecar.Output(target, loaded.folder, in_place)
    atomic.remove_abandoned(target)
    data_path = None
    if external:
        if target.name.encode(errors="ignore").decode() != target.name:
            raise ModelError(f"cannot write {path}: the name of its data file would not be UTF-8")
        data_path = sidecar.save_with_data(output, external, write_model)
    else:
        with output.stage() as staged:
            write_model(staged.file)
            staged.publish()
    sidecar.remove_unused_data(output, data_path)
    return data_path


def _divide(
    model: onnx.ModelProto, detached: Detached, loaded: Loaded
) -> tuple[Detached, Detached]:
    """Divides the tensors into those that go to the data file and those that stay in the model."""
    for spill in (False, True):
        external: Detached = []
        inline: Detached = []
        for tensor, payload in detached:
            spills = spill and payload.is_raw and payload.size >= SMALLEST_EXTERNAL
            (external if payload.external or spills else inline).append((tensor, payload))
        if _fits(model, inline, loaded, len(external)):
            return external, inline
    raise ModelError("the model is past 2 GB even without the tensors that a data file can take")


def _fits(
    model: onnx.ModelProto, inline: Detached, loaded: Loaded, external_count: int = 0
) -> bool:
    try:
        size = model.ByteSize() + _FRAMING * (len(inline) + external_count)
    except (EncodeError, ValueError):
        return False
    payloads = *loaded.insertions.values(), *(payload for _, payload in inline)
    return bool(size + sum(payload.size for payload in payloads) <= MAX_MODEL_BYTES)


def _marked(inline: Detached) -> list[Payload]:
    """Makes a stub of each tensor, and returns their data in the order of the stubs' indices."""
    for index, (tensor, _) in enumerate(inline):
        wire.mark(tensor, index)
    return [payload for _, payload in inline]


def _write(
    model: onnx.ModelProto, held: list[Payload], loaded: Loaded, form: str | None, file: BinaryIO
) -> None:
    parts = wire.splice_in(model.SerializeToString(), held, loaded.insertions)
    chunks = (c for part in parts for c in (part.chunks() if isinstance(part, Payload) else [part]))
    if form in (None, "protobuf"):
        file.writelines(chunks)
    else:
        file.write(formats.to_text(onnx.ModelProto.FromString(b"".join(chunks)), form))

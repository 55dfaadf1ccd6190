"""The data file beside an output: what is in it, what it is called, and when an old one may go.

A model and its data are two files, and only one can be renamed at a time. So data is never put
under a name that a model on disk uses: the rename of the model is the one step that takes effect.
"""

from __future__ import annotations

import filecmp
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto

from layoutopt.files import formats
from layoutopt.files.atomic import Staged, scratch_name
from layoutopt.files.draft import Detached
from layoutopt.files.folder import Folder
from layoutopt.files.payload import CHUNK, Payload

_PAGE = 4096  # a large tensor starts on a page, so that a runtime can map it
_ALIGNMENT = 64
_TAG_LENGTH = 12
_LARGEST_MODEL = 1 << 31


def save_with_data(
    target: Path,
    external: Detached,
    write_model: Callable[[BinaryIO], None],
    source: Folder,
    in_place: bool,
) -> Path:
    """Writes the data of `external` beside `target`, then the model. Returns the data's path."""

    def publish_model(data_path: Path, data: Staged | None = None) -> None:
        for tensor, _ in external:
            tensor.external_data[0].value = data_path.name
        with Staged(target, in_place) as model:
            write_model(model.file)
            model.finish()
            is_new = not data_path.exists()
            try:
                if data:
                    data.publish(data_path)
                model.publish()
            except BaseException:
                if is_new and model.path.exists():
                    data_path.unlink(missing_ok=True)
                raise

    usual = target.with_name(f"{target.name}.data")
    with Staged(target, in_place) as data:
        _write_data(data.file, external)
        data.finish()
        if not os.path.lexists(usual):
            path = usual
        elif _same_bytes(usual, data.path):
            publish_model(usual)
            return usual
        elif in_place or source.data_file_at(usual) or _is_needed(usual, but_by=target):
            path = _tagged(target, _digest(data.path))
            if old := source.data_file_at(path):
                old.pin()
        else:
            # The old output uses the usual name until the new model has replaced it.
            path = _tagged(target, os.urandom(_TAG_LENGTH).hex())
            publish_model(path, data)
            with suppress(OSError):  # without hard links, the output stays as it is: whole
                _link_over(path, usual, scratch_name(target))
                publish_model(usual)
                return usual
            return path
        publish_model(path, data)
        return path


def remove_unused_data(target: Path, current: Path | None, source: Folder, in_place: bool) -> None:
    """Removes the tagged data files of earlier saves to `target` that no model beside it names."""
    tagged = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{{_TAG_LENGTH}}}\.data")
    with suppress(OSError):  # the output is whole by now, and an old file does no harm
        for path in map(target.with_name, filter(tagged.fullmatch, os.listdir(target.parent))):
            read_from = source.data_file_at(path)
            if path == current or (read_from and not in_place) or _is_needed(path, but_by=target):
                continue
            if read_from:
                read_from.pin()
            path.unlink()


def _write_data(file: BinaryIO, external: Detached) -> None:
    """Writes each payload once, and points the tensors at it, but for the name of the file."""
    offsets: dict[Payload, int] = {}
    for tensor, payload in external:
        if payload not in offsets:
            file.write(bytes(-file.tell() % (_PAGE if payload.size >= 16 * _PAGE else _ALIGNMENT)))
            offsets[payload] = file.tell()
            file.writelines(payload.chunks())
        tensor.data_location = TensorProto.EXTERNAL
        tensor.ClearField("external_data")
        for key, value in (
            ("location", ""),
            ("offset", offsets[payload]),
            ("length", payload.size),
        ):
            tensor.external_data.add(key=key, value=str(value))


def _tagged(target: Path, tag: str) -> Path:
    return target.with_name(f"{target.name}.{tag[:_TAG_LENGTH]}.data")


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, CHUNK), b""):
            digest.update(chunk)
    return digest.hexdigest()


def _same_bytes(old: Path, new: Path) -> bool:
    return not old.is_symlink() and filecmp.cmp(old, new, shallow=False)


def _link_over(path: Path, name: Path, scratch: Path) -> None:
    os.link(path, scratch)
    try:
        os.replace(scratch, name)
    finally:
        scratch.unlink(missing_ok=True)


def _is_needed(data: Path, but_by: Path) -> bool:
    """Whether another model in the folder may use `data`. When in doubt, it may."""
    name, real = os.fsencode(data.name), os.path.realpath(but_by)
    # The name ends a location: after its length in the binary form, or a quote or a slash.
    length = bytes([len(name)] if len(name) < 0x80 else [len(name) >> 7])
    spellings = [before + name for before in (length, b'"', b"/")]
    try:
        return any(
            _may_be_model(path) and os.path.realpath(path) != real and _holds(path, spellings)
            for path in data.parent.iterdir()
        )
    except OSError:
        return True


def _may_be_model(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size >= _LARGEST_MODEL or path.suffix == ".partial":
        return False
    with path.open("rb") as file:
        return file.read(1) == b"\x08" or formats.form_for(path) is not None


def _holds(path: Path, spellings: list[bytes]) -> bool:
    with path.open("rb") as file:
        window = b""
        for chunk in iter(partial(file.read, CHUNK), b""):
            window = window[-len(spellings[0]) :] + chunk
            if any(spelling in window for spelling in spellings):
                return True
    return False

"""Writes and names the data file beside an output, and removes old ones that nothing uses.

A model and its data are two files, which cannot be renamed in one step. So new data never gets a
name that a model on disk uses, and nothing takes effect until the model is renamed.
"""

import filecmp
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto

from layoutopt.files import formats
from layoutopt.files.atomic import Staged, scratch_name
from layoutopt.files.folder import Folder
from layoutopt.files.payload import CHUNK, Payload
from layoutopt.files.stubs import Detached

_PAGE = 4096  # a large tensor starts on a page, so that a runtime can map it
_ALIGNMENT = 64
_TAG_LENGTH = 12
_LARGEST_MODEL = 1 << 31


@dataclass(frozen=True)
class Output:
    """The path of an output. `source` is the input's folder, and `in_place` replaces the input."""

    path: Path
    source: Folder
    in_place: bool

    def stage(self) -> Staged:
        return Staged(self.path, durable=self.in_place)

    def data_path(self, tag: str = "") -> Path:
        """``OUT.data``, or ``OUT.<tag>.data``."""
        infix = f".{tag[:_TAG_LENGTH]}" if tag else ""
        return self.path.with_name(f"{self.path.name}{infix}.data")


def is_data_path(path: Path, model: Path) -> bool:
    """Whether the data of a model that is written to `model` could go to `path`."""
    path, pattern = Path(os.path.realpath(path)), rf"{re.escape(model.name)}(\.[0-9a-f]+)?\.data"
    beside = path.parent == Path(os.path.realpath(model.parent))
    return beside and bool(re.fullmatch(pattern, path.name, re.IGNORECASE))


def save_with_data(
    output: Output, external: Detached, write_model: Callable[[BinaryIO], None]
) -> Path:
    """Writes the data of `external`, and then the model. Returns the path of the data."""
    publish = partial(_publish, output, external, write_model)
    usual = output.data_path()
    with output.stage() as data:
        _write_data(data.file, external)
        data.finish()
        is_free = os.path.realpath(usual) not in output.source.others
        if is_free and not os.path.lexists(usual):
            return publish(usual, data)
        if is_free and not usual.is_symlink() and filecmp.cmp(usual, data.path, shallow=False):
            return publish(usual)
        if output.in_place or output.source.data_file_at(usual) or _is_needed(usual, output):
            # This name comes from the contents, so it can replace only a file of the same bytes.
            named = output.data_path(_digest(data.path))
            output.source.pin(named)
            return publish(named, data)
        interim = publish(output.data_path(os.urandom(_TAG_LENGTH).hex()), data)
    # The old output is gone now, which frees the usual name.
    scratch = scratch_name(output.path)
    try:
        os.link(interim, scratch)
        os.replace(scratch, usual)
        return publish(usual)
    except OSError:  # such as a file system with no hard links; the output is whole as it is
        return interim
    finally:
        scratch.unlink(missing_ok=True)


def remove_unused_data(output: Output, current: Path | None) -> None:
    """Removes the tagged data files of earlier saves that no model in the folder names."""
    tagged = re.compile(rf"{re.escape(output.path.name)}\.[0-9a-f]{{{_TAG_LENGTH}}}\.data")
    with suppress(OSError):  # the output is whole by now, and an old file does no harm
        for name in filter(tagged.fullmatch, os.listdir(output.path.parent)):
            path = output.path.with_name(name)
            inputs_own = not output.in_place and output.source.data_file_at(path)
            if path != current and not inputs_own and not _is_needed(path, output):
                output.source.pin(path)
                path.unlink()


def _publish(
    output: Output,
    external: Detached,
    write_model: Callable[[BinaryIO], None],
    data_path: Path,
    data: Staged | None = None,
) -> Path:
    """Renames `data`, if given, to `data_path`, and then writes a model that refers to it."""
    for tensor, _ in external:
        tensor.external_data[0].value = data_path.name
    is_new = not data_path.exists()
    with output.stage() as model:
        write_model(model.file)
        model.finish()
        try:
            if data:
                data.publish(data_path)
            model.publish()
        except BaseException:
            if is_new and model.path.exists():  # so the model was not renamed
                data_path.unlink(missing_ok=True)
            raise
    return data_path


def _write_data(file: BinaryIO, external: Detached) -> None:
    """Writes each payload once, and sets each tensor's offset and length, but not its location."""
    offsets: dict[Payload, int] = {}
    for tensor, payload in external:
        if payload not in offsets:
            file.write(bytes(-file.tell() % (_PAGE if payload.size >= 16 * _PAGE else _ALIGNMENT)))
            offsets[payload] = file.tell()
            file.writelines(payload.chunks())
        tensor.data_location = TensorProto.EXTERNAL
        tensor.ClearField("external_data")
        entries = {"location": "", "offset": offsets[payload], "length": payload.size}
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, CHUNK), b""):
            digest.update(chunk)
    return digest.hexdigest()


def _is_needed(data: Path, output: Output) -> bool:
    """Whether the run, or a model in the folder other than `output`, may use `data`."""
    source = output.source
    if os.path.realpath(data) in (*source.others, os.path.realpath(source.model_file or "")):
        return True
    name, replaced = os.fsencode(data.name), output.path.parent.resolve() / output.path.name
    # In a model, the name follows its length (in the binary form), a quote or a slash.
    length = bytes([len(name)] if len(name) < 0x80 else [len(name) >> 7])
    spellings = [before + name for before in (length, b'"', b"/")]
    try:
        models = filter(_may_be_model, replaced.parent.iterdir())
        return any(replaced not in (m, m.resolve()) and _holds(m, spellings) for m in models)
    except OSError:  # a model that cannot be read may use the data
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

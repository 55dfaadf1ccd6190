"""Tells what a file is from its first bytes, and reads and writes the text forms of ONNX."""

import re
from pathlib import Path

import onnx
from onnx import numpy_helper

from layoutopt.errors import ModelError
from layoutopt.files.folder import LFS_POINTER, is_external
from layoutopt.files.walk import contents

HEAD = 1 << 16
"""This many bytes are enough to tell what a file is."""

_CONVERT = "; export it to ONNX first"
_FOREIGN = {
    re.escape(LFS_POINTER): "a Git LFS pointer, not the model itself; run 'git lfs pull'",
    rb"....TFL3": f"a TFLite model{_CONVERT}",
    rb"....ORTM": "in onnxruntime's .ort format; use the .onnx file that it was made from",
    rb"PK\x03\x04.{26}(metadata|config)\.json": f"a Keras model{_CONVERT}",
    rb"PK\x03\x04": f"a zip archive, such as a PyTorch checkpoint{_CONVERT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint{_CONVERT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model{_CONVERT}",
    rb"....\0\0\0\0\{\"": f"a safetensors file, which holds weights but no graph{_CONVERT}",
    rb"GGUF": f"a GGUF model{_CONVERT}",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not a model; download the raw file",
}
_PREAMBLE = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*")
_TEXT_FORMS = {
    "json": rb"\{",
    "onnxtxt": rb"<\s*[a-z_#]|\w+\s*\(",
    "textproto": rb"[a-z_]+\s*[:{]",
}


def refuse_foreign(head: bytes) -> None:
    """Raises ModelError if `head` is the start of a well-known format other than ONNX."""
    for magic, kind in _FOREIGN.items():
        if re.match(magic, head, re.S):
            raise ModelError(f"it is {kind}")


def text_form(head: bytes) -> str | None:
    """Tells from a file's first bytes which text form it is in. The binary form gives None."""
    body = _PREAMBLE.sub(b"", head, count=1)
    return next((form for form, start in _TEXT_FORMS.items() if re.match(start, body)), None)


def form_for(path: Path) -> str | None:
    """The form that the extension of `path` stands for in ``onnx.load``, if any."""
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())


def parse_text(data: bytes, form: str) -> onnx.ModelProto:
    try:
        text = data.decode("utf-8-sig")
        if form == "onnxtxt":  # directly, since onnx's serializer for it prints a warning
            return onnx.parser.parse_model(text)
        return onnx.serialization.registry.get(form).deserialize_proto(text, onnx.ModelProto())
    except MemoryError:
        raise
    except Exception as error:  # the three parsers share no narrower base
        detail = error.args[0] if error.args and isinstance(error.args[0], bytes) else str(error)
        words = detail.decode(errors="replace") if isinstance(detail, bytes) else detail
        raise ModelError(
            f"it is not an ONNX model in the {form} form: {' '.join(words.split())[:200]}"
        ) from error


def to_text(model: onnx.ModelProto, form: str) -> bytes:
    """Serializes `model` in a text form. Raises ModelError if the form cannot hold it exactly."""
    data: bytes = onnx.serialization.registry.get(form).serialize_proto(model)
    if form == "onnxtxt" and not _reads_back(data, model):
        raise ModelError("the onnxtxt form cannot hold this model's numbers exactly; use .onnx")
    return data


def _reads_back(data: bytes, model: onnx.ModelProto) -> bool:
    try:
        return _numbers(parse_text(data, "onnxtxt")) == _numbers(model)
    except (ModelError, ValueError):
        return False


def _numbers(model: onnx.ModelProto) -> list[object]:
    """Lists the tensors and float attributes, which onnx's printer may round or leave out."""
    numbers: list[object] = []
    for item in contents(model):
        if not isinstance(item, onnx.TensorProto):
            numbers += [repr((a.f, a.floats[:])) for node in item.node for a in node.attribute]
        elif is_external(item):
            numbers.append(item.external_data[:])
        else:
            numbers.append(numpy_helper.from_array(numpy_helper.to_array(item)))
    return numbers

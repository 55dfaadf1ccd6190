"""Cuts large tensors' data out of a serialized model, and splices it back in.

Protobuf copies every byte that it parses, copies or serializes. Working on the wire format lets it
see a model whose large tensors are stubs, while their data goes from file to file untouched.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import TensorProto

from layoutopt.files.payload import Bytes, Payload

STUB_KEY = "layoutopt.held"
"""A stub's last ``external_data`` entry has this key, and the index of its payload as the value."""

LARGE = 4096
"""The bytes from which a tensor is worth keeping apart."""

Part = Bytes | Payload

Insertions = Mapping[int, Payload]
"""Serialized nodes of the main graph, by the index of the node that they go before."""

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MAX_DEPTH = 100  # as in protobuf, which refuses what lies deeper
_FIELDS = TensorProto.DESCRIPTOR.fields_by_name
_DATA_FIELDS = {
    field.number: name
    for name, field in _FIELDS.items()
    if name.endswith("_data") and name != "external_data"
}
_HOLDERS = {
    *("GraphProto", "FunctionProto", "TrainingInfoProto", "NodeProto", "AttributeProto"),
    *("SparseTensorProto", "TensorProto"),
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class TruncatedError(WireError):
    """The bytes end in the middle of a field."""


def cut_out(data: memoryview) -> tuple[bytes, list[Payload]]:
    """A serialized model with its large tensors made stubs, and the data of those by index."""
    held: list[Payload] = []

    def cut(start: int, end: int) -> list[Part]:
        found = None
        for number, head, body, stop in _fields(data, start, end):
            if number in _DATA_FIELDS:
                if found or stop - body < LARGE or _DATA_FIELDS[number] == "string_data":
                    return [data[start:end]]
                found = Payload.of(data[body:stop], _DATA_FIELDS[number])
                around = [data[start:head], data[stop:end]]
        if found is None:
            return [data[start:end]]
        held.append(found)
        return [*around, mark(TensorProto(), len(held) - 1).SerializeToString()]

    parts: list[Any] = _rewrite(data, lambda start, end: end - start >= LARGE, cut, {})
    return b"".join(parts), held


def splice_in(data: bytes, held: Sequence[Payload], insertions: Insertions) -> list[Part]:
    """The inverse of `cut_out`: parts that join to the very bytes that protobuf would write."""
    key = STUB_KEY.encode()

    def splice(start: int, end: int) -> list[Part]:
        tensor = TensorProto.FromString(data[start:end])
        index = stub_index(tensor)
        if index is None:
            return [data[start:end]]
        del tensor.external_data[-1]
        rest, payload = tensor.SerializeToString(), held[index]
        number = _FIELDS[payload.field].number
        later = (head for other, head, _, _ in _fields(rest, 0, len(rest)) if other > number)
        place = next(later, len(rest))
        return [rest[:place], _header(number, payload.size), payload, rest[place:]]

    def has_stub(start: int, end: int) -> bool:
        return data.find(key, start, end) >= 0

    return _rewrite(memoryview(data), has_stub, splice, insertions)


def mark(tensor: TensorProto, index: int) -> TensorProto:
    """Makes `tensor`, which has no data, a stub for the payload at `index`."""
    tensor.external_data.add(key=STUB_KEY, value=str(index))
    return tensor


def stub_index(tensor: TensorProto) -> int | None:
    entries = tensor.external_data
    if entries and entries[-1].key == STUB_KEY and entries[-1].value.isdigit():
        return int(entries[-1].value)
    return None


def merge_into(tensor: TensorProto, payload: Payload) -> None:
    """Puts the data into the field of `tensor` that it belongs in."""
    if payload.field == "raw_data":
        tensor.raw_data = bytes(payload.whole())
    else:
        header = _header(_FIELDS[payload.field].number, payload.size)
        tensor.MergeFromString(b"".join([header, *payload.chunks()]))


def is_truncated(data: Bytes) -> bool:
    """Whether `data` is a sound message up to a last field that is cut short."""
    try:
        for _ in _fields(data, 0, len(data)):
            pass
    except WireError as error:
        return isinstance(error, TruncatedError)
    return False


def _rewrite(
    data: memoryview,
    wanted: Callable[[int, int], bool],
    replace: Callable[[int, int], list[Part]],
    insertions: Insertions,
) -> list[Part]:
    """A model's bytes with each tensor replaced, in the messages whose span is `wanted`."""

    def visit(kind: Any, start: int, end: int, depth: int) -> list[Part]:
        if kind.name == "TensorProto":
            return replace(start, end)
        parts: list[Part] = []
        is_main_graph = depth == 1 and kind.name == "GraphProto"  # its nodes are its first fields
        for index, (number, head, body, stop) in enumerate(_fields(data, start, end)):
            if is_main_graph and index in insertions:
                parts += [data[start:head], insertions[index]]
                start = head
            enters = wanted(body, stop) or (insertions and not depth)
            if enters and number in kind.fields_by_number and depth < _MAX_DEPTH:
                inner = kind.fields_by_number[number].message_type
                if inner is not None and inner.name in _HOLDERS:
                    inside = visit(inner, body, stop, depth + 1)
                    size = sum([p.size if isinstance(p, Payload) else len(p) for p in inside])
                    parts += [data[start:head], _header(number, size), *inside]
                    start = stop
        return [*parts, data[start:end]]

    return visit(onnx.ModelProto.DESCRIPTOR, 0, len(data), 0)


def _fields(data: Bytes, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where its tag starts, its content starts, and it ends."""
    while position < end:
        head = position
        tag, body = data[position], position + 1
        if tag >= 0x80:
            tag, body = _varint(data, position, end)
        if tag < 8:
            raise WireError
        if tag & 7 == _DELIMITED:
            if body < end and data[body] < 0x80:
                length, body = data[body], body + 1
            else:
                length, body = _varint(data, body, end)
            position = body + length
        elif tag & 7 == _VARINT:
            _, position = _varint(data, body, end)
        elif tag & 7 in _FIXED_WIDTHS:
            position = body + _FIXED_WIDTHS[tag & 7]
        else:
            raise WireError
        if position > end:
            raise TruncatedError
        yield tag >> 3, head, body, position


def _varint(data: Bytes, position: int, end: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    number = shift = 0
    while position < end:
        byte = data[position]
        position += 1
        if byte < 0x80:
            return number | byte << shift, position
        number |= (byte & 0x7F) << shift
        shift += 7
        if shift > 63:
            raise WireError
    raise TruncatedError


def _header(number: int, length: int) -> bytes:
    """The tag and length that go before `length` bytes of the field `number`."""
    out = bytearray()
    for value in (number << 3 | _DELIMITED, length):
        while value >= 0x80:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)

"""Decodes the messages that tensorcom sends.

A message is a header block and a data block for each array. Either each block is a frame of its
own, or a single frame holds them all as padded chunks. A header is 8-byte words: the dtype code,
a label, the rank, and the dims. Arrays are views of the message, so a header that claims a huge
shape allocates nothing.
"""

import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from layoutopt.files.weights import Array
from layoutopt.tools.stats.batches import Batch, SourceError, named

_MAGIC = b"~TenBin~"
_CODES = (b"f2", b"f4", b"f8", b"i1", b"i2", b"i4", b"i8", b"u1", b"u2", b"u4", b"u8")
_MAX_RANK = 9
_WORD = 8
_PADDING = 64


def decode(frames: Sequence[bytes]) -> Batch:
    """The arrays of one message. Raises SourceError, naming the fault, if it is malformed."""
    blocks = list(_chunks(frames[0])) if len(frames) == 1 else [memoryview(f) for f in frames]
    if not blocks:
        raise SourceError("it is empty")
    if len(blocks) % 2:
        kind = "chunks" if len(frames) == 1 else "frames"
        raise SourceError(f"an odd number of {kind} ({len(blocks)}): each header needs its data")
    return named(map(_array, map(bytes, blocks[::2]), blocks[1::2]))


def _chunks(frame: bytes) -> Iterator[memoryview]:
    view, position = memoryview(frame), 0
    while position < len(view):
        start = position + 2 * _WORD
        if view[position : position + _WORD] != _MAGIC:
            raise SourceError(f"the magic {_MAGIC.decode()} is missing at byte {position}")
        # The sender's byte order is not marked; in the wrong one, any real length is enormous.
        word = view[position + _WORD : start]
        length = min(int.from_bytes(word, "little"), int.from_bytes(word, "big"))
        end = start + length + -length % _PADDING
        if end > len(view):
            raise SourceError(f"the chunk at byte {position} is truncated, or its length is wrong")
        yield view[start : start + length]
        position = end


def _array(header: bytes, data: memoryview) -> tuple[str, Array]:
    if len(header) < 3 * _WORD:
        raise SourceError(f"a header is truncated: it has {len(header)} bytes, not 24 or more")
    code, label = header[:_WORD].rstrip(b"\0"), header[_WORD : 2 * _WORD].rstrip(b"\0")
    if code not in _CODES:
        raise SourceError(f"the dtype code {repr(code)[1:]} is unknown")
    order, shape = _shape(header[2 * _WORD :])
    dtype = np.dtype(order + code.decode())
    needed = math.prod(shape) * dtype.itemsize
    if needed != len(data):
        raise SourceError(
            f"{dtype.name} data of shape {list(shape)} takes {needed} bytes, but has {len(data)}"
        )
    try:
        array = np.frombuffer(data, dtype).reshape(shape)
    except ValueError:  # an empty array, whose other dims overflow
        raise SourceError(f"the shape {list(shape)} is too large") from None
    return label.decode(errors="backslashreplace"), array


def _shape(words: bytes) -> tuple[str, tuple[int, ...]]:
    """Reads the rank and the dims. The byte order is the one in which the rank is plausible."""
    ranks = {order: struct.unpack_from(f"{order}q", words)[0] for order in "<>"}
    order = next((order for order, rank in ranks.items() if 0 <= rank <= _MAX_RANK), None)
    if order is None:
        raise SourceError(f"the rank {ranks['<']} is not between 0 and {_MAX_RANK}")
    rank, dims = ranks[order], words[_WORD:]
    if len(dims) != rank * _WORD:
        raise SourceError(f"a header of rank {rank} has {len(dims)} bytes of dims")
    shape = struct.unpack(f"{order}{rank}q", dims)
    if any(dim < 0 for dim in shape):
        raise SourceError(f"the shape {list(shape)} has a negative dimension")
    return order, shape

import random

import numpy as np
import pytest

from layoutopt.tools.stats.batches import SourceError
from layoutopt.tools.stats.tenbin import decode
from tools.building import header, multipart, single

CODES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


@pytest.mark.parametrize("encode", [multipart, single])
@pytest.mark.parametrize("order", "<>")
def test_every_dtype_comes_back(encode, order):
    arrays = [np.arange(96).reshape(2, 3, 16).astype(code) for code in CODES]
    decoded = decode(encode(*arrays, order=order))
    assert [array.dtype.name for array in decoded.values()] == [a.dtype.name for a in arrays]
    assert all(map(np.array_equal, decoded.values(), arrays))


@pytest.mark.parametrize("encode", [multipart, single])
def test_labels_scalars_and_empty_arrays(encode):
    arrays = np.array(2.5), np.zeros((0, 3), "i2"), np.ones(1, "u1")
    decoded = decode(encode(*arrays, labels=["eightchr", "", "eightchr"]))
    shapes = {name: array.shape for name, array in decoded.items()}
    assert shapes == {"eightchr": (), "1": (0, 3), "eightchr_2": (1,)}
    assert decoded["eightchr"] == 2.5


@pytest.mark.parametrize(
    ("frames", "fault"),
    [
        ([b""], "empty"),
        ([b"\x80\x04pickle."], "magic"),
        ([header("f4", [1]), bytes(4), b""], "odd number of frames"),
        ([single(np.ones(2))[0][:80]], "odd number of chunks"),
        ([single(np.ones(2))[0][:-1]], "truncated"),
        ([b"f4", b""], "header is truncated"),
        ([header("O8", [1]), bytes(8)], "dtype code 'O8'"),
        ([header("f4", [1] * 10), bytes(4)], "rank 10"),
        ([header("f4", [1], rank=2), bytes(4)], "rank 2 has 8 bytes"),
        ([header("f4", [-1, -1]), bytes(4)], "negative"),
        ([header("f4", [2**40]), bytes(4)], "but has 4"),
        ([header("f4", [0, 2**62, 2**62]), b""], "too large"),
    ],
)
def test_a_fault_is_named(frames, fault):
    with pytest.raises(SourceError, match=fault):
        decode(frames)


def damaged(frames, rng):
    frames = [bytearray(frame) for frame in frames]
    for _ in range(rng.randint(1, 3)):
        frame = rng.choice(frames)
        at = rng.randrange(len(frame) + 1)
        match rng.randrange(5):
            case 0:
                frame[at : at + 1] = rng.randbytes(1)
            case 1:
                del frame[at : at + rng.choice([1, 8, 64, 1000])]
            case 2:
                frame[at:at] = rng.randbytes(rng.choice([1, 8, 64]))
            case 3:
                word = rng.choice([0, -1, 9, 10, 2**31, 2**63 - 1, -(2**63)])
                frame[at // 8 * 8 : at // 8 * 8 + 8] = word.to_bytes(8, "little", signed=True)
            case 4:
                rng.shuffle(frames)
                frames = frames[: rng.randint(1, len(frames))]
    return list(map(bytes, frames))


def test_damaged_messages_are_refused_or_stay_within_their_bytes():
    rng, outcomes = random.Random(0), {"refused": 0, "decoded": 0}
    for _ in range(10_000):
        shapes = [[rng.randrange(4) for _ in range(rng.randrange(4))] for _ in range(2)]
        arrays = [np.ones(shape, rng.choice(CODES)) for shape in shapes]
        frames = damaged(rng.choice([multipart, single])(*arrays, order=rng.choice("<>")), rng)
        try:
            decoded = decode(frames)
        except SourceError as error:
            assert str(error).isprintable()
            outcomes["refused"] += 1
        else:
            assert sum(array.nbytes for array in decoded.values()) <= sum(map(len, frames))
            outcomes["decoded"] += 1
    assert min(outcomes.values()) > 500

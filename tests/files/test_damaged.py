"""Damaged files through the whole pipeline: a model comes out, or a ModelError, and nothing else.

LAYOUTOPT_DAMAGE_CASES sets how many files are tried for each model and kind of damage.
"""

import os
import random
from pathlib import Path

import onnx
import pytest

import layoutopt
from files.samples import PLACES, sandwich, store

CASES = int(os.environ.get("LAYOUTOPT_DAMAGE_CASES", "20"))
EXPORTS = sorted((Path(__file__).parents[2] / "fixtures" / "exports").glob("*.onnx"))
NUMBERS = [0, 1, -1, 2, 3, 7, 8, 16, -9, 100, 2**31 - 1, 2**62, -(2**63)]


def damage_bytes(data, rng):
    """Overwrites, drops or repeats a few bytes, mostly near the ends, where the graph is."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.choice([rng.randrange(len(data)), rng.randrange(-250, 250) % len(data)])
        span = rng.choice([1, 1, 1, 1, 4, 40])
        data[at : at + span] = rng.choice([rng.randbytes(span)] * 4 + [b"", data[at:][:span] * 2])
    return bytes(data)


def damage_fields(data, rng):
    """Clears, repeats or changes a few fields, which leaves a file that parses."""
    model = onnx.ModelProto.FromString(data)
    for _ in range(rng.randint(1, 3)):
        slots = list(filled_fields(model))
        message, name, content = rng.choice(slots)
        repeated = hasattr(content, "extend")
        index = rng.randrange(len(content)) if repeated else None
        old = content[index] if repeated else content
        others = [c for _, n, c in slots if n == name] if not repeated else content
        new = rng.choice(NUMBERS if isinstance(old, int) else others)
        action = rng.choice(["clear", "repeat", "change", "change"])
        try:
            if action == "clear" or isinstance(old, bytes):
                content.pop(index) if repeated else message.ClearField(name)
            elif repeated and (action == "repeat" or hasattr(old, "ListFields")):
                content.append(old)
            elif repeated:
                content[index] = new
            elif not hasattr(old, "ListFields"):
                setattr(message, name, new)
        except ValueError:  # the number does not fit the field
            continue
    return model.SerializeToString()


def filled_fields(message):
    for field, content in message.ListFields():
        yield message, field.name, content
        if field.message_type:
            for inner in content if hasattr(content, "extend") else [content]:
                yield from filled_fields(inner)


def survives(path, damage, seed):
    """How many of the damaged copies of the file gave a model."""
    sound, models = path.read_bytes(), 0
    for case in range(CASES):
        rng = random.Random(f"{seed} {case}")
        path.write_bytes(damage(sound, rng))
        try:
            result = layoutopt.optimize(path, rewrite_ops=case % 2 == 1)
            result.save(path.with_name("out.onnx"))
        except layoutopt.ModelError as error:
            assert len(str(error).splitlines()) == 1
            continue
        written = layoutopt.count_transposes(path.with_name("out.onnx"))
        assert written == result.report.after.transposes
        models += 1
    return models


@pytest.mark.parametrize("damage", [damage_bytes, damage_fields])
def test_weights_in_any_place(tmp_path, damage):
    models = 0
    for place in PLACES:
        for location in (None, f"{place}.bin"):
            models += survives(store(sandwich(place), tmp_path / "m", location), damage, place)
    assert 0 < models < CASES * len(PLACES) * 2


@pytest.mark.parametrize("form", ["json", "textproto", "onnxtxt"])
def test_text_forms(tmp_path, form):
    onnx.save(sandwich("subgraph"), tmp_path / "m", format=form)
    assert survives(tmp_path / "m", damage_bytes, form) < CASES


def test_real_exports(tmp_path):
    models = 0
    for export in EXPORTS:
        (tmp_path / "m").write_bytes(export.read_bytes())
        models += survives(tmp_path / "m", damage_fields, export.name)
    assert 0 < models < CASES * len(EXPORTS)

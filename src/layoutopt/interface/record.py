"""The entry in ``metadata_props`` that says how a model's interface was transposed.

It is a JSON object. For each changed input or output it gives the perm that leads from the
tensor of the first, unchanged model to the tensor of this one.

The entry `CACHES_KEY` gives, for each cache that was turned, its output and its shape when empty.

The entry `FLAGS_KEY` lists the flags that made the model, so that none is applied twice.
Each line has the format's version, a checksum of the inputs as the run left them, and a flag.
"""

import json
import zlib
from collections.abc import Mapping, Sequence

import onnx

from layoutopt.errors import ModelError
from layoutopt.ir.model import Model
from layoutopt.ir.names import Perm, compose_perms, inverse
from layoutopt.report import InterfaceChange
from layoutopt.util.serializing import versioned

KEY, CACHES_KEY, FLAGS_KEY = "layoutopt.interface", "layoutopt.caches", "layoutopt.flags"


def is_perm(axes: object) -> bool:
    """Whether `axes` lists each of 0, 1, 2 and so on once."""
    if not isinstance(axes, list | tuple) or not all(type(axis) is int for axis in axes):
        return False
    return sorted(axes) == list(range(len(axes)))


def recorded(model: onnx.ModelProto) -> dict[str, Perm]:
    """The perms that `model` records. Raises ModelError if its record is malformed."""
    perms = _entry(model, KEY)
    if not isinstance(perms, dict) or not all(map(is_perm, perms.values())):
        raise ModelError(f"the metadata entry {KEY!r} does not map names to perms")
    return {name: tuple(perm) for name, perm in perms.items()}


def _entry(model: onnx.ModelProto, key: str) -> object:
    try:
        return json.loads(next((e.value for e in model.metadata_props if e.key == key), "{}"))
    except (ValueError, RecursionError):
        return None


def record(model: Model, changes: Sequence[InterfaceChange]) -> None:
    """Adds `changes` to what the model recorded earlier."""
    perms = {each.name: each.perm for each in changes}
    model.metadata[KEY] = json.dumps(_chained(recorded(model.proto), perms))
    if caches := {c.name: {"output": c.fed_from, "empty": c.empty} for c in changes if c.fed_from}:
        match _entry(model.proto, CACHES_KEY):
            case {"caches": dict(earlier)}:
                caches = earlier | caches
        model.metadata[CACHES_KEY] = json.dumps(versioned({"caches": caches}))


def note_flags(model: Model, **flags: object) -> None:
    model.metadata[FLAGS_KEY] = "\n".join(_line(model, *flag) for flag in flags.items())


def was_made_by(model: Model, flag: str, setting: object) -> bool:
    """Whether `note_flags` stored this setting, and the inputs are still as they were then."""
    entries = (entry.value for entry in model.proto.metadata_props if entry.key == FLAGS_KEY)
    return _line(model, flag, setting) in next(entries, "").split("\n")


def _line(model: Model, flag: str, setting: object) -> str:
    inputs = zlib.crc32(b"".join(info.SerializeToString() for info in model.graph.input_types))
    return f"1 {inputs:08x} {flag} {json.dumps(setting, default=str, sort_keys=True)}"


def perms_between(old: onnx.ModelProto, new: onnx.ModelProto) -> dict[str, Perm]:
    """Returns the perm from `old` to `new` for each input or output whose layout differs."""
    undone = {name: inverse(perm) for name, perm in recorded(old).items()}
    return _chained(undone, recorded(new))


def _chained(first: Mapping[str, Perm], second: Mapping[str, Perm]) -> dict[str, Perm]:
    perms = {**first}
    for name, perm in second.items():
        perms[name] = compose_perms(first.get(name), perm) or perm
    return {name: perm for name, perm in perms.items() if list(perm) != sorted(perm)}

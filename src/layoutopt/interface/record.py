"""The entry in ``metadata_props`` that says how a model's interface was transposed.

It is a JSON object. For each changed input or output it gives the perm that leads from the
tensor of the first, unchanged model to the tensor of this one.
"""

import json
from collections.abc import Mapping

import onnx

from layoutopt.errors import ModelError
from layoutopt.ir.model import Model
from layoutopt.ir.names import Perm, compose_perms, inverse

KEY = "layoutopt.interface"


def is_perm(axes: object) -> bool:
    """Whether `axes` lists each of 0, 1, 2 and so on once."""
    if not isinstance(axes, list | tuple) or not all(type(axis) is int for axis in axes):
        return False
    return sorted(axes) == list(range(len(axes)))


def recorded(model: onnx.ModelProto) -> dict[str, Perm]:
    """The perms that `model` records. Raises ModelError if its record is malformed."""
    text = next((entry.value for entry in model.metadata_props if entry.key == KEY), "{}")
    try:
        perms = json.loads(text)
    except (ValueError, RecursionError):
        perms = None
    if not isinstance(perms, dict) or not all(map(is_perm, perms.values())):
        raise ModelError(f"the metadata entry {KEY!r} does not map names to perms")
    return {name: tuple(perm) for name, perm in perms.items()}


def record(model: Model, changes: Mapping[str, Perm]) -> None:
    """Adds `changes` to what the model recorded earlier."""
    model.metadata[KEY] = json.dumps(_chained(recorded(model.proto), changes))


def perms_between(old: onnx.ModelProto, new: onnx.ModelProto) -> dict[str, Perm]:
    """For each tensor that the two lay out differently, the perm from `old` to `new`."""
    undone = {name: inverse(perm) for name, perm in recorded(old).items()}
    return _chained(undone, recorded(new))


def _chained(first: Mapping[str, Perm], second: Mapping[str, Perm]) -> dict[str, Perm]:
    perms = {**first}
    for name, perm in second.items():
        perms[name] = compose_perms(first.get(name), perm) or perm
    return {name: perm for name, perm in perms.items() if list(perm) != sorted(perm)}

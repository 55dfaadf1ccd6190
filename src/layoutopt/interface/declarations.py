"""Reads and rewrites the declarations of graph inputs and outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from copy import deepcopy
from fnmatch import fnmatchcase
from typing import TypeVar

import onnx

from layoutopt.errors import OptionError
from layoutopt.util.text import some_of

DeclaredShape = tuple[int | str | None, ...]
"""For each axis a size, a name, or None where nothing is known."""

_Setting = TypeVar("_Setting")
_MOST_LISTED = 20
_PLACEHOLDERS = frozenset(
    {"", "?", "*", "_", "-1", "any", "dyn", "dynamic", "none", "unk", "unknown"}
)


def declared_shape(info: onnx.ValueInfoProto) -> DeclaredShape | None:
    """Returns the shape that `info` declares, or None if it has no rank or is not a tensor."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return tuple(map(_declared_dim, info.type.tensor_type.shape.dim))


def with_shape(info: onnx.ValueInfoProto, shape: DeclaredShape) -> onnx.ValueInfoProto:
    """A copy of `info` that declares `shape`. A dim of None stays as it was."""
    copy = deepcopy(info)
    declared = copy.type.tensor_type.shape
    declared.SetInParent()
    for axis, size in enumerate(shape):
        dim = declared.dim[axis] if axis < len(declared.dim) else declared.dim.add()
        if isinstance(size, int):
            dim.dim_value = size
        elif size is not None:
            dim.dim_param = size
    return copy


def transposed(info: onnx.ValueInfoProto, perm: Sequence[int]) -> onnx.ValueInfoProto:
    """A copy of `info` with its dims permuted, their names and denotations included."""
    copy = deepcopy(info)
    for dim, axis in zip(copy.type.tensor_type.shape.dim, perm):
        dim.CopyFrom(info.type.tensor_type.shape.dim[axis])
    return copy


def require_names(wanted: Iterable[str], known: Iterable[str], kind: str) -> None:
    """Raises OptionError, listing the real names, unless each of `wanted` is among `known`."""
    real = dict.fromkeys(known)
    for name in wanted:
        if name not in real:
            listed = some_of(real, _MOST_LISTED) or "none"
            raise OptionError(f"the model has no {kind} {name!r}; it has {listed}")


def by_name(
    given: Mapping[str, _Setting], names: Collection[str], keyword: str, kind: str
) -> dict[str, _Setting]:
    """Gives each of `names` its own setting, or else that of the last glob that matches it.

    Raises OptionError if one matches nothing, or if a setting is not a list.
    """
    if not isinstance(given, Mapping) or not all(isinstance(v, Sized) for v in given.values()):
        raise OptionError(f"{keyword} must map each name to a list of numbers, not {given!r}")
    found: dict[str, _Setting] = {}
    for pattern, setting in sorted(given.items(), key=lambda item: item[0] in names):
        globbed = [name for name in names if fnmatchcase(name, str(pattern))]
        chosen = [pattern] if pattern in names or not globbed else globbed
        require_names(chosen, names, kind)
        found |= dict.fromkeys(chosen, setting)
    return found


def _declared_dim(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param.lower() in _PLACEHOLDERS else dim.dim_param

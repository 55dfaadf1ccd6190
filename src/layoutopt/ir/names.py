"""Names for new tensors. A tensor in a new layout is named after the one that it replaces.

``relu__t0312`` holds ``relu`` transposed by [0, 3, 1, 2]. ``relu__v`` holds the same elements in
an order or shape that no plain permutation describes. Either may end in ``_2``, ``_3`` and so on.
"""

import re
from collections.abc import Iterable

Perm = tuple[int, ...]

_MOVED = re.compile(r"(?P<base>.+)__(?:t(?P<perm>[0-9]+)|v)(?:_[0-9]+)?", re.DOTALL)


def origin(name: str) -> tuple[str, Perm | None]:
    """The name that `name` was derived from, and the perm that leads from that tensor to this.

    >>> origin("relu__t0312"), origin("relu__v_2"), origin("relu")
    (('relu', (0, 3, 1, 2)), ('relu', None), ('relu', None))
    """
    found = _MOVED.fullmatch(name)
    if found is None:
        return name, None
    return found["base"], tuple(map(int, found["perm"])) if found["perm"] else None


def compose_perms(first: Perm | None, second: Perm | None) -> Perm | None:
    """The one perm that does `first` and then `second`; None if either is not a plain perm.

    As in ONNX, axis ``i`` of the result is axis ``perm[i]`` of the operand.

    >>> compose_perms((0, 2, 3, 1), (0, 3, 1, 2))
    (0, 1, 2, 3)
    """
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(first[axis] for axis in second)


def moved(name: str, perm: Perm | None) -> str:
    """The name for the tensor `name` after a change of layout."""
    base, earlier = origin(name)
    if base != name:
        perm = compose_perms(earlier, perm)
    if perm is None or not 0 < len(perm) <= 10:
        return f"{base}__v"
    return f"{base}__t{''.join(map(str, perm))}"


class Namer:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 1) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def moves_one_axis(perm: Perm) -> bool:
    """Whether all axes but one keep their order."""
    rests = ([axis for axis in perm if axis != moved] for moved in perm)
    return any(rest == sorted(rest) for rest in rests)


def inverse(perm: Perm) -> Perm:
    """The perm that undoes `perm`.

    >>> inverse((0, 3, 1, 2))
    (0, 2, 3, 1)
    """
    return tuple(perm.index(axis) for axis in range(len(perm)))

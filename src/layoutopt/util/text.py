"""Words and numbers for people to read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence


def printable(text: str) -> str:
    r"""Escapes the control characters in `text`, so that a name cannot steer a terminal.

    >>> printable("a\x1b[2Jb")
    'a\\x1b[2Jb'
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def human_bytes(count: float) -> str:
    """A size in binary units.

    >>> human_bytes(512), human_bytes(1536)
    ('512 B', '1.5 KiB')
    """
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"


def shape_text(shape: Iterable[int | str | None]) -> str:
    """A shape as messages show it.

    >>> shape_text(("batch", 3, None))
    '[batch,3,?]'
    """
    return f"[{','.join('?' if dim is None else str(dim) for dim in shape)}]"


def families(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups the names that differ only in their numbers, as those of a model's layers do.

    >>> families(["past.0.key", "past.1.key", "x1"])
    {'past.*.key': ['past.0.key', 'past.1.key'], 'x1': ['x1']}
    """
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\d+", "*", name)].append(name)
    return {glob if group[1:] else group[0]: group for glob, group in groups.items()}


def inputs_text(shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Lists the shapes of some inputs, and those of a model's layers once.

    >>> inputs_text({"x": (1, 2), "past.0": (3,), "past.1": (3,)})
    'x [1,2], past.* [3]'
    """
    entries = []
    for glob, names in families(shapes).items():
        alike = len({shapes[name] for name in names}) == 1
        entries += [(glob, shapes[names[0]])] if alike else [(n, shapes[n]) for n in names]
    return ", ".join(f"{name} {shape_text(shape)}" for name, shape in entries)


def aligned(rows: Sequence[Sequence[str]], right: Sequence[bool]) -> list[str]:
    """Returns a line for each row, with the cells padded into columns.

    >>> aligned([("op", "count"), ("Conv", "7")], [False, True])
    ['op    count', 'Conv      7']
    """
    widths = [max(map(len, column)) for column in zip(*rows)]
    pads = [str.rjust if flag else str.ljust for flag in right]
    return [
        "  ".join(pad(cell, width) for cell, pad, width in zip(row, pads, widths)).rstrip()
        for row in rows
    ]


def some_of(names: Iterable[str], most: int = 3) -> str:
    """Lists the first few names, and says how many more there are.

    >>> some_of("abcde")
    "'a', 'b', 'c' and 2 more"
    """
    names = list(names)
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown

"""Words and numbers for people to read."""

from collections.abc import Iterable, Sequence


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

"""Selects nodes and tensors by name, for ``--include`` and ``--exclude``."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` is a prefix of `name`, or a glob that matches all of it.

    A leading slash, which PyTorch puts before every scope, is optional.

    >>> matches("encoder/", "/encoder/block1/Conv"), matches("*/Conv", "/encoder/block1/Relu")
    (True, False)
    """
    return any(
        spelling.startswith(pattern) or fnmatchcase(spelling, pattern)
        for spelling in (name, name.removeprefix("/"))
    )


@dataclass(frozen=True)
class Selection:
    """Selects what `include` matches (everything, if it is empty) and `exclude` does not."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def selects(self, *names: str) -> bool:
        """Tells whether a node or tensor that has these `names` is selected."""

        def hit(patterns: tuple[str, ...]) -> bool:
            return any(matches(pattern, name) for pattern in patterns for name in names)

        return (not self.include or hit(self.include)) and not hit(self.exclude)

    def unmatched(self, names: Iterable[str]) -> list[str]:
        """The patterns that match none of `names`."""
        names = list(names)
        return [
            pattern
            for pattern in (*self.include, *self.exclude)
            if not any(matches(pattern, name) for name in names)
        ]

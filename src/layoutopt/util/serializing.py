"""The JSON form that all results share."""

import json
from dataclasses import asdict, is_dataclass
from typing import Any

FORMAT_VERSION = 1


def versioned(fields: dict[str, Any]) -> dict[str, Any]:
    """Converts `fields` to the lists and dicts of JSON, and puts the format version first.

    >>> versioned({"shape": (2, 3), "mean": float("nan")})
    {'format_version': 1, 'shape': [2, 3], 'mean': None}
    """
    text = json.dumps({"format_version": FORMAT_VERSION, **fields})
    data: dict[str, Any] = json.loads(text, parse_constant=lambda _: None)
    return data


class Serializable:
    """The base of a dataclass that a command prints under ``--json``."""

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints, as Python data. NaN and the infinities become None."""
        assert is_dataclass(self)
        return versioned(asdict(self))

    def to_json(self) -> str:
        """`to_dict` as text."""
        return json.dumps(self.to_dict(), indent=2)

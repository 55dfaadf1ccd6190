"""Checks the values in a target file. Each check returns its value, or raises OptionError."""

import difflib
from collections.abc import Collection
from typing import Any

import onnx

from layoutopt.errors import OptionError

_LARGEST = 10**9
_KINDS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


def checked(key: str, given: Any, kind: type) -> Any:
    if type(given) is not kind:
        raise OptionError(f"{key} must be {_KINDS[kind]}, not {given!r}")
    if isinstance(given, int) and given.bit_length() > 64:
        raise OptionError(f"{key} is too large")
    return given


def list_of(key: str, given: Any, kind: type) -> tuple[Any, ...]:
    return tuple(checked(f"each entry of {key}", each, kind) for each in checked(key, given, list))


def number(key: str, given: Any) -> float:
    if type(given) not in (int, float) or not 0 <= given <= _LARGEST:
        raise OptionError(f"{key} must be a number from 0 to {_LARGEST:,}, not {given!r}")
    return float(given)


def op_type(name: str) -> str:
    return (
        name
        if "." in name or onnx.defs.has(name)
        else one_of("op", name, [each.name for each in onnx.defs.get_all_schemas()])
    )


def one_of(what: str, given: str, known: Collection[str]) -> str:
    if given not in known:
        raise OptionError(unknown(what, given, known))
    return given


def unknown(what: str, given: str, known: Collection[str]) -> str:
    names = {name.lower(): name for name in known}
    (nearest,) = difflib.get_close_matches(given.lower(), names, n=1, cutoff=0)
    if len(names) == 2 and not difflib.get_close_matches(given.lower(), names):
        return f"there is no {what} {given!r}; use {' or '.join(map(repr, known))}"
    return f"there is no {what} {given!r}; the nearest is {names[nearest]!r}"


def permutation(key: str, given: Any) -> tuple[int, ...]:
    if sorted(list_of(key, given, int)) != list(range(len(given))):
        raise OptionError(f"{given} in {key} does not list each axis once, from 0")
    return tuple(given)

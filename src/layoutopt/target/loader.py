"""Reads and writes target files. A built-in target and a user's are read alike."""

import difflib
import json
import os
import re
import stat
import sys
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from layoutopt.errors import OptionError
from layoutopt.rules.traits import ABSORBED, ALL_REWRITES, PUSHES, TRAITS, WORKAROUNDS
from layoutopt.target.migration import from_version_1
from layoutopt.target.model import FORBIDDEN, Rates, Target

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 2
_FOLDER = Path(__file__).with_name("builtin")
_CHOICES: dict[str, Collection[str]] = {
    "objective": ("count", "count-first", "cost"),
    "kernel_layout": ("channels-first", "channels-last"),
    "rewrites": ALL_REWRITES,
    "absorbs": ABSORBED,
    "workarounds": WORKAROUNDS,
    "mishandles": TRAITS | ALL_REWRITES,
}
_KEYS = ("base", "format_version", *(each.name for each in fields(Target)))
_LARGEST = 10**9
_PRICES = {"free": 0.0, "forbidden": FORBIDDEN}

TargetSource = str | os.PathLike[str]
"""The name of a built-in target, or the path of a file."""


@cache
def builtin_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


def load_target(source: TargetSource | Target) -> Target:
    """Raises OptionError, naming the file and key, if the target is missing or malformed."""
    if isinstance(source, Target):
        return source
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"a target is a name or the path of a file, not {source!r}")
    if source in builtin_names():
        return _builtin(str(source))
    try:
        return _read(Path(), os.fspath(source))
    except OptionError as error:  # the start names the file, and the end gives the cause
        raise OptionError(re.sub(r"(?s)(.{200}).{4,}(.{200})", r"\1...\2", str(error))) from error


@cache
def _builtin(name: str) -> Target:
    return _read(_FOLDER, f"{name}.toml")


def _read(folder: Path, name: str, heirs: tuple[str, ...] = ()) -> Target:
    """`heirs` are the real paths of the files that start from this one."""
    path = folder / name
    if not name or not (path.suffix or os.path.lexists(path)):
        raise OptionError(_unknown("target", name, builtin_names()))
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise OptionError("it is not a regular file")
        table = _parsed(path.read_text(encoding="utf-8-sig"))
        version = _checked("format_version", table.pop("format_version", 1), int)
        if not 1 <= version <= FORMAT_VERSION:
            raise OptionError(
                f"format_version is {version!r}, and this release reads 1 to {FORMAT_VERSION}"
            )
        base = _checked("base", table.pop("base", "portable"), str)
        if base in builtin_names():
            start = _builtin(base)
        elif base:
            if os.path.realpath(path) in heirs:
                raise OptionError("its bases go round in a circle")
            start = _read(path.parent, base, (*heirs, os.path.realpath(path)))
        else:
            start = Target()
        start = replace(start, name=path.stem, description="", measured_with="", consumer="")
        table = from_version_1(table, start) if version == 1 else table
        found = replace(start, **{key: _setting(key, given, start) for key, given in table.items()})
        if found.kernel_layout == "channels-last" and not found.kernel_ops:
            raise OptionError('channels-last needs kernel_ops, such as ["Conv", "MaxPool"]')
        return found
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"cannot use {path}: it is not UTF-8 text") from error
    except RecursionError as error:
        raise OptionError(f"cannot use {path}: its bases or values nest too deeply") from error
    except ValueError as error:  # an OptionError, a null character in a path, or a huge number
        raise OptionError(f"cannot use {path}: {error}") from error


def _parsed(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Quoted, the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else None
        raise OptionError(f"{error}: {line!a:.100}" if line else str(error)) from error


def _setting(key: str, given: Any, base: Target) -> Any:
    """Tables add to those of the base. Everything else replaces."""
    _one_of("key", key, _KEYS)
    if isinstance(given, dict) and (stray := [name for name in given if name in _KEYS]):
        raise OptionError(f"{stray[0]} belongs above [{key}], since a table runs to the next one")
    if key == "rates":
        names = [each.name for each in fields(Rates)]
        rates = {
            _one_of("rate", k, names): _number(k, v) for k, v in _checked(key, given, dict).items()
        }
        return replace(base.rates, **rates)
    if key == "traits":
        return {**base.traits} | {
            _one_of("trait", name, TRAITS | ALL_REWRITES): (
                _PRICES[_one_of("price", price, _PRICES)]
                if isinstance(price, str)
                else _number(name, price)
            )
            for name, price in _checked(key, given, dict).items()
        }
    if key == "drawbacks":
        return {**base.drawbacks} | {
            _one_of("trait", name, TRAITS | ALL_REWRITES): round(_number(name, weight))
            for name, weight in _checked(key, given, dict).items()
        }
    if key == "axes":
        listed = _checked(key, given, dict).items()
        return {**base.axes} | {_op(op): _list(f"axes.{op}", axes, int) for op, axes in listed}
    if key == "cpu_perms":
        perms = tuple(_list(key, perm, int) for perm in _list(key, given, list))
        if bad := [list(perm) for perm in perms if sorted(perm) != list(range(len(perm)))]:
            raise OptionError(f"{bad[0]} in cpu_perms does not list each axis once, from 0")
        return perms
    if key == "max_rank":
        if _checked(key, given, int) < 0:
            raise OptionError(f"max_rank must be a rank, or 0 for no limit, not {given}")
        return given or None
    if key in ("cpu_ops", "kernel_ops"):
        return tuple(map(_op, _list(key, given, str)))
    if key == "pushes_through":
        return tuple(op if op in PUSHES else _op(op) for op in _list(key, given, str))
    if isinstance(getattr(base, key), tuple):
        return tuple(
            _one_of(f"entry of {key}", each, _CHOICES[key]) for each in _list(key, given, str)
        )
    return _one_of(key, _checked(key, given, str), _CHOICES.get(key, [given]))


def _checked(key: str, given: Any, kind: type) -> Any:
    if type(given) is not kind:
        wanted = {str: "text", int: "a whole number", list: "a list", dict: "a table"}[kind]
        raise OptionError(f"{key} must be {wanted}, not {given!r}")
    if isinstance(given, int) and given.bit_length() > 64:
        raise OptionError(f"{key} is too large")
    return given


def _list(key: str, given: Any, kind: type) -> tuple[Any, ...]:
    return tuple(
        _checked(f"each entry of {key}", each, kind) for each in _checked(key, given, list)
    )


def _number(key: str, given: Any) -> float:
    if type(given) not in (int, float) or not 0 <= given <= _LARGEST:
        raise OptionError(f"{key} must be a number from 0 to {_LARGEST:,}, not {given!r}")
    return float(given)


def _op(name: str) -> str:
    return (
        name
        if "." in name or onnx.defs.has(name)
        else _one_of("op", name, [each.name for each in onnx.defs.get_all_schemas()])
    )


def _one_of(what: str, given: str, known: Collection[str]) -> str:
    if given not in known:
        raise OptionError(_unknown(what, given, known))
    return given


def _unknown(what: str, given: str, known: Collection[str]) -> str:
    names = {name.lower(): name for name in known}
    (nearest,) = difflib.get_close_matches(given.lower(), names, n=1, cutoff=0)
    if len(names) == 2 and not difflib.get_close_matches(given.lower(), names):
        return f"there is no {what} {given!r}; use {' or '.join(map(repr, known))}"
    return f"there is no {what} {given!r}; the nearest is {names[nearest]!r}"


def target_text(target: Target) -> str:
    """A file that gives `target`, with every key written out."""
    table = asdict(target) | {"max_rank": target.max_rank or 0}
    table["traits"] = {
        name: "forbidden" if price == FORBIDDEN else price for name, price in target.traits.items()
    }
    del table["name"]
    lines = [f"format_version = {FORMAT_VERSION}", 'base = ""']
    for key, setting in table.items():
        if isinstance(setting, dict):
            lines += ["", f"[{key}]", *(f"{_key(k)} = {_toml(v)}" for k, v in setting.items())]
        else:
            lines.append(f"{key} = {_toml(setting)}")
    return "\n".join(lines) + "\n"


def _key(name: str) -> str:
    return _toml(name) if "." in name else name


def _toml(setting: object) -> str:
    """JSON writes numbers, text and lists as TOML does, but leaves some unprintables unescaped."""
    text = json.dumps(setting, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)

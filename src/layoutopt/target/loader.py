"""Reads and writes target files. A built-in target and a user's are read alike."""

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

from layoutopt.errors import OptionError
from layoutopt.rules.traits import ABSORBED, ALL_REWRITES, PUSHES, TRAITS, WORKAROUNDS
from layoutopt.target.features import FEATURES
from layoutopt.target.limits import CONDITIONS
from layoutopt.target.migration import from_version_1
from layoutopt.target.model import FORBIDDEN, Refusal, Target
from layoutopt.target.settings import (
    checked,
    list_of,
    number,
    one_of,
    op_type,
    permutation,
    unknown,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 2
_FOLDER = Path(__file__).with_name("builtin")
_CHOICES: dict[str, Collection[str]] = {
    "objective": ("count", "count-first", "cost"),
    "kernel_layout": ("channels-first", "channels-last", "blocked"),
    "rewrites": ALL_REWRITES,
    "absorbs": ABSORBED,
    "workarounds": WORKAROUNDS,
    "mishandles": TRAITS | ALL_REWRITES,
}
_KEYS = ("base", "format_version", *(each.name for each in fields(Target)))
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
        raise OptionError(unknown("target", name, builtin_names()))
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
            raise OptionError("it is not a regular file")
        table = read_toml(path)
        version = checked("format_version", table.pop("format_version", 1), int)
        if not 1 <= version <= FORMAT_VERSION:
            raise OptionError(
                f"format_version is {version!r}, and this release reads 1 to {FORMAT_VERSION}"
            )
        base = checked("base", table.pop("base", "portable"), str)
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
        if found.kernel_layout != "channels-first" and not found.kernel_ops:
            raise OptionError(
                f'{found.kernel_layout} needs kernel_ops, such as ["Conv", "MaxPool"]'
            )
        return found
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"cannot use {path}: it is not UTF-8 text") from error
    except RecursionError as error:
        raise OptionError(f"cannot use {path}: its bases or values nest too deeply") from error
    except ValueError as error:  # an OptionError, a null character in a path, or a huge number
        raise OptionError(f"cannot use {path}: {error}") from error


def read_toml(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8-sig")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Quoted, the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else None
        raise OptionError(f"{error}: {line!a:.100}" if line else str(error)) from error


def _setting(key: str, given: Any, base: Target) -> Any:
    """Tables add to those of the base. Everything else replaces."""
    one_of("key", key, _KEYS)
    if isinstance(given, dict) and (stray := [name for name in given if name in _KEYS]):
        raise OptionError(f"{stray[0]} belongs above [{key}], since a table runs to the next one")
    if key == "rates":
        listed = checked(key, given, dict).items()
        return {**base.rates} | {one_of("rate", k, FEATURES): number(k, v) for k, v in listed}
    if key == "traits":
        return {**base.traits} | {
            one_of("trait", name, TRAITS | ALL_REWRITES): (
                _PRICES[one_of("price", price, _PRICES)]
                if isinstance(price, str)
                else number(name, price)
            )
            for name, price in checked(key, given, dict).items()
        }
    if key == "drawbacks":
        return {**base.drawbacks} | {
            one_of("trait", name, TRAITS | ALL_REWRITES): round(number(name, weight))
            for name, weight in checked(key, given, dict).items()
        }
    if key == "refuses":
        return tuple(map(_refusal, list_of(key, given, dict)))
    if key == "margin":
        return number(key, given)
    if key == "kernel_channels":
        return max(checked(key, given, int), 1)
    if key in ("kernel_ranks", "tile"):
        return tuple(max(each, 1) for each in list_of(key, given, int))
    if key == "max_rank":
        if checked(key, given, int) < 0:
            raise OptionError(f"max_rank must be a rank, or 0 for no limit, not {given}")
        return given or None
    if key == "kernel_ops":
        return tuple(map(op_type, list_of(key, given, str)))
    if key == "pushes_through":
        return tuple(op if op in PUSHES else op_type(op) for op in list_of(key, given, str))
    if isinstance(getattr(base, key), tuple):
        return tuple(
            one_of(f"entry of {key}", each, _CHOICES[key]) for each in list_of(key, given, str)
        )
    return one_of(key, checked(key, given, str), _CHOICES.get(key, [given]))


def _refusal(table: dict[str, Any]) -> Refusal:
    read: dict[str, Any] = {}
    for key, given in table.items():
        if one_of("key of refuses", key, asdict(Refusal())) == "op":
            read[key] = op_type(checked(key, given, str))
        elif key == "when":
            read[key] = one_of("condition", checked(key, given, str), CONDITIONS)
        elif key in ("perm", "axes"):
            read[key] = permutation(key, given) if key == "perm" else list_of(key, given, int)
        else:
            read[key] = checked(key, given, bool if key == "wrong" else int)
    if not read.keys() - {"wrong"}:
        raise OptionError("each entry of refuses needs a key, such as op or rank")
    return Refusal(**read)


def target_text(target: Target, base: str = "") -> str:
    """A file that gives `target`. With a `base`, it has only the keys that differ from that."""
    table, inherited = _table(target), _table(_builtin(base)) if base else {}
    lines = [f"format_version = {FORMAT_VERSION}", f"base = {_toml(base)}"]
    for key, setting in table.items():
        if isinstance(setting, dict):
            own = [(k, v) for k, v in setting.items() if inherited.get(key, {}).get(k) != v]
            if own or not base:
                lines += ["", f"[{key}]", *(f"{k} = {_toml(v)}" for k, v in own)]
        elif key == "refuses" and setting and setting != inherited.get(key):
            lines += [f"{key} = [", *(f"    {{ {each} }}," for each in setting), "]"]
        elif setting != inherited.get(key):
            lines.append(f"{key} = {_toml(setting)}")
    return "\n".join(lines) + "\n"


def _table(target: Target) -> dict[str, Any]:
    table = asdict(target) | {"max_rank": target.max_rank or 0}
    table["traits"] = {
        name: "forbidden" if price == FORBIDDEN else price for name, price in target.traits.items()
    }
    table["refuses"] = [
        ", ".join(f"{key} = {_toml(given)}" for key, given in each.as_table().items())
        for each in target.refuses
    ]
    del table["name"]
    return table


def _toml(setting: object) -> str:
    """JSON writes numbers, text and lists as TOML does, but leaves some unprintables unescaped."""
    text = json.dumps(setting, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)

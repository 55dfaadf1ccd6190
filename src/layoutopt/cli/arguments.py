"""The flags that several commands share, and the checks on the paths that they name."""

import argparse
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from layoutopt.errors import OptionError
from layoutopt.rules.traits import ALL_REWRITES

if TYPE_CHECKING:
    from layoutopt.files.folder import Folder

_CHANNEL_FLAGS = ("channels_first", "channels_last")
_FREE = ("_", "?")


def add_json(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_output(parser: argparse._ActionsContainer, tag: str) -> None:
    """Adds ``-o``. See `output_path`."""
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        help=f"where to write the model, or - for stdout (default: NAME.{tag}.onnx beside MODEL)",
    )


def output_path(given: str | None, path: str, tag: str) -> str:
    """Returns the path `given` with ``-o``, or else a default that does not lead to the input."""
    if given is not None:
        return given
    if path == "-":
        return path
    output = default_output(path, tag)
    if is_same(output, path):
        raise OptionError(f"{output} is the input under another name; name the output with -o")
    return output


def default_output(path: str, tag: str) -> str:
    from layoutopt.files.formats import form_for

    model = Path(path)
    return str(model.with_name(f"{model.stem if form_for(model) else model.name}.{tag}.onnx"))


def check_outputs(
    args: argparse.Namespace, path: str, folder: "Folder", output: str | None, flag: str
) -> None:
    """Checks that `output` and the file that `flag` names can be written, and overwrite nothing.

    Only `output` may replace a file of this run, and only the model at `path`.
    """
    from layoutopt.files.save import check_destination
    from layoutopt.files.sidecar import is_data_path

    second = getattr(args, flag.removeprefix("--").replace("-", "_"))
    if second in ("", "-"):
        raise OptionError(f"{flag} needs the name of a file")
    read = {args.inputs: "the inputs"}
    if args.target and os.path.isfile(args.target) and flag != "--save-target":
        read[args.target] = "the target"
    for option, written, others in (
        ("--output", output, read),
        (flag, second, {**read, path: "the model", output: "the model"}),
    ):
        if written is not None:
            check_destination(written, folder)
            for other, what in others.items():
                if other and is_same(written, other):
                    raise OptionError(f"{option} {written} would overwrite {what}")
    if second and output and is_data_path(Path(second), Path(output)):
        raise OptionError(f"{flag} {second} would overwrite the model's weights")


def is_same(first: str | Path, second: str | Path) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


def add_seed(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--seed", type=natural, metavar="N", help="the seed of the random inputs (default: 0)"
    )


def add_selection(parser: argparse._ActionsContainer, verb: str, what: str) -> None:
    """Adds ``--include`` and ``--exclude``, which give lists of patterns."""
    only = f"{verb} only the {what} whose name has this prefix or matches this glob"
    _add_repeatable(parser, "--include", "PATTERN", only)
    _add_repeatable(parser, "--exclude", "PATTERN", f"do not {verb} the {what} that match")


def add_input_shape(parser: argparse._ActionsContainer, purpose: str = "pin") -> None:
    """Adds ``--input-shape`` and ``--dim``, which each give a dict by name, or None."""
    parser.add_argument(
        "--input-shape",
        action=_ByName,
        type=partial(_named_numbers, free=_FREE),
        metavar="NAME:DIMS",
        help=f"{purpose} the dims of an input or a glob of them, as in x:1,3,224,224 "
        "or 'past*:1,_,0,_' (repeatable)",
    )
    parser.add_argument(
        "--dim",
        action=_ByName,
        type=_named_size,
        metavar="NAME=SIZE",
        help=f"{purpose} a named dim in every input, as in batch=1 (repeatable)",
    )


def add_pass_arguments(parser: argparse.ArgumentParser, rewrites: bool = True) -> None:
    """Adds the MODEL argument and a flag for each keyword of `optimize`. See `pass_arguments`."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help="an ONNX file, or - for stdin")

    further = parser.add_argument_group("going further than the portable default")
    further.add_argument(
        "--target",
        metavar="NAME",
        help="plan for this runtime or compiler, or for a TOML file; see 'layoutopt targets'",
    )
    further.add_argument(
        "--rewrite-ops",
        action="store_true",
        help="swap ops for equal forms in another layout" if rewrites else argparse.SUPPRESS,
    )
    further.add_argument(
        "--skip-rewrite",
        action="append",
        default=[],
        choices=ALL_REWRITES,
        metavar="NAME",
        help=f"switch off one kind of rewrite: {', '.join(ALL_REWRITES)} (repeatable)",
    )
    for flag, layout in (("--channels-first", "NCHW"), ("--channels-last", "NHWC")):
        further.add_argument(
            flag,
            nargs="*",
            action="extend",
            metavar="NAME",
            help=f"make these inputs and outputs {layout}; with no name, all image-like ones",
        )
    further.add_argument(
        "--permute",
        action=_ByName,
        type=_named_numbers,
        metavar="NAME:PERM",
        help="transpose an input, an output or a glob of them, as in x:0,3,1,2 (repeatable)",
    )
    further.add_argument(
        "--cache-layout",
        choices=("keep", "auto"),
        default="keep",
        help="with auto, store a decoder's keys and values as it reads them (default: keep)",
    )
    further.add_argument(
        "--freeze-initializers",
        action="store_true",
        help="make constants of initializers that are also inputs",
    )
    add_input_shape(further)
    further.add_argument(
        "--typical",
        action=_ByName,
        type=lambda word: _named_size(word) if "=" in word else _named_numbers(word, _FREE),
        metavar="NAME=SIZE",
        help="count costs at this size of a dim, as in seq=1, or shape of an input, as in "
        "x:1,3,640,640, and pin nothing (repeatable)",
    )
    further.add_argument(
        "--opset", type=natural, metavar="N", help="raise the model to this opset first"
    )
    _add_repeatable(further, "--elementwise", "DOMAIN.OP", "a custom op that runs in any layout")

    limits = parser.add_argument_group("limiting what changes")
    add_selection(limits, "change", "nodes")
    _add_repeatable(limits, "--exclude-op", "TYPE", "keep every op of this type in its layout")
    _add_repeatable(limits, "--keep", "NAME", "keep this inner tensor's name and layout")
    limits.add_argument(
        "--distinct-dims",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="never rely on input dims of one name being equal, as is the default; "
        "with --no-distinct-dims, you state that they always are",
    )
    limits.add_argument(
        "--max-rank",
        type=natural,
        metavar="N",
        help="lower every tensor to this rank where that can be done",
    )


def pass_arguments(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """Returns the model's path and the keywords for `optimize`."""
    channels = {flag: getattr(args, flag) for flag in _CHANNEL_FLAGS}
    path = args.model
    if path is None:  # in `--channels-first model.onnx`, argparse takes the path for a name
        path = _take_path([names for names in channels.values() if names])
    keywords = {flag: None if names is None else names or True for flag, names in channels.items()}
    for flag in (
        *("rewrite_ops", "skip_rewrite", "max_rank", "permute", "freeze_initializers"),
        *("input_shape", "include", "exclude", "exclude_op", "keep", "elementwise"),
        *("distinct_dims", "target", "dim", "opset", "cache_layout", "typical"),
    ):
        keywords[flag] = getattr(args, flag)
    return path, keywords


def natural(text: str) -> int:
    """Parses a whole number that is not negative, as an argparse type."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _take_path(name_lists: list[list[str]]) -> str:
    """Removes the path from the end of one of the lists, preferring a word that names a file."""
    if not name_lists:
        raise OptionError("no model was given (see --help)")
    return max(name_lists, key=lambda names: names[-1] == "-" or os.path.exists(names[-1])).pop()


def _add_repeatable(parser: argparse._ActionsContainer, flag: str, what: str, text: str) -> None:
    parser.add_argument(
        flag, action="append", default=[], metavar=what, help=f"{text} (repeatable)"
    )


def _named_numbers(word: str, free: tuple[str, ...] = ()) -> tuple[str, tuple[int | None, ...]]:
    """Parses ``NAME:1,2,3``, whose name may hold colons too. A mark in `free` stands for None."""
    name, _, listed = word.rpartition(":")
    numbers = [number.strip() for number in listed.split(",")] if listed else []
    if not name or not all(each.isdecimal() or each in free for each in numbers):
        raise argparse.ArgumentTypeError(
            f"expected a name, a colon and whole numbers with commas, got {word!r}"
        )
    return name, tuple(None if each in free else int(each) for each in numbers)


def _named_size(word: str) -> tuple[str, int]:
    name, _, size = (part.strip() for part in word.rpartition("="))
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a name, = and a whole number, got {word!r}")
    return name, int(size)


class _ByName(argparse.Action):
    """Gathers the (name, setting) pairs of a repeated flag into a dict."""

    def __call__(self, parser: Any, namespace: Any, pair: Any, option_string: Any = None) -> None:
        name, setting = pair
        found = getattr(namespace, self.dest) or {}
        if name in found:
            raise argparse.ArgumentError(self, f"{name!r} is given twice")
        setattr(namespace, self.dest, {**found, name: setting})

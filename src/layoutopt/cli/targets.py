"""``layoutopt targets``: lists the built-in targets, or prints one as a file to start from."""

import argparse

from layoutopt.cli import arguments, terminal
from layoutopt.errors import OptionError
from layoutopt.tools.tables import Table
from layoutopt.util.serializing import versioned

_EPILOG = """\
examples:
  layoutopt targets
  layoutopt targets qnn > my_npu.toml     edit it, then give it to --target
  layoutopt targets my_npu.toml           see what a file comes to, with its base"""

_COLUMNS = ("name", "description", "measured_with")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument("name", nargs="?", metavar="NAME", help="a built-in target, or a file")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from layoutopt.target.loader import builtin_names, load_target, target_text

    if args.name is not None:
        if args.json:
            raise OptionError("a target is printed as TOML; --json is for the list")
        text = target_text(load_target(args.name))
        terminal.prepare_streams("utf-8")  # TOML is UTF-8 in every locale
        terminal.print_lines(*text.splitlines())
        return 0
    rows = [[getattr(load_target(name), key) for key in _COLUMNS] for name in builtin_names()]
    if args.json:
        terminal.print_json(versioned({"targets": [dict(zip(_COLUMNS, row)) for row in rows]}))
    else:
        terminal.print_tables([Table(("target", "plans for", "measured with"), rows, ())])
    return 0

"""Makes docs/commands.md from the parsers of the command line."""

import argparse
from importlib import import_module

from layoutopt.cli.main import COMMANDS

INTRO = """\
# Commands and flags

<!-- Generated from src/layoutopt/cli by `python docs/make_pages.py`. -->

Each command prints its own part of this page under `--help`. [Usage](usage.md) explains the flags
and lists the exit codes.
"""


def flags(command):
    """The help for each argument of a command, by its spelling."""
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"layoutopt.cli.{command}").add_arguments(parser)
    found = {}
    for action in parser._actions:
        word = action.metavar or " or ".join(action.choices or [action.dest.upper()])
        value = {0: "", "?": f"[{word}]", "*": f"[{word} ...]"}.get(action.nargs, word)
        spelling = f"{', '.join(action.option_strings)} {value}".strip()
        if isinstance(action, argparse.BooleanOptionalAction):  # only Python 3.10 adds this
            action.help = action.help.removesuffix(" (default: %(default)s)")
        if action.help != argparse.SUPPRESS:
            found[spelling] = action.help % vars(action)
    return found


def row(spelling, text):
    text = text.replace("|", r"\|").replace("*", r"\*").replace("_", r"\_")
    return f"| `{spelling}` | {text[:1].upper()}{text[1:]}. |"


def table(arguments):
    return "\n".join(["| Argument | Meaning |", "|---|---|", *map(row, *zip(*arguments.items()))])


def page():
    main = flags("optimize")
    parts = [INTRO.rstrip(), "## `layoutopt`", "Optimize a model.", table(main)]
    for command, purpose in COMMANDS.items():
        own = flags(command)
        shared = [flag for flag, text in own.items() if main.get(flag) == text]
        parts += [f"## `layoutopt {command}`", f"{purpose[0].upper()}{purpose[1:]}."]
        if rest := {flag: text for flag, text in own.items() if flag not in shared}:
            parts.append(table(rest))
        if shared:
            parts.append(f"As for the main command: {', '.join(f'`{f}`' for f in shared)}.")
    return "\n\n".join(parts) + "\n"

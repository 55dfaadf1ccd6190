"""The main command: optimizes a model, writes it, and prints the figures before and after."""

from __future__ import annotations

import argparse

from layoutopt.cli import arguments, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="OUT", required=True)
    arguments.add_pass_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from layoutopt.optimizer import optimize

    path, keywords = arguments.pass_arguments(args)
    result = optimize(path, **keywords)
    result.save(args.output)
    terminal.print_lines(*str(result.report).splitlines())
    return 0

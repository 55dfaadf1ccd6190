"""All that the commands print: tables, lines, JSON, messages and progress.

Text passes through `printable` and never through rich's markup, so a name in a model stays a name.
"""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from typing import Any, Literal

from layoutopt.errors import LayoutoptError
from layoutopt.tools.tables import Table
from layoutopt.util.text import printable

_NARROWEST = 10  # a column of text folds down to this many characters
_STDOUT_NAMES = ("-", "/dev/stdout", "/dev/fd/1")


def print_lines(*lines: str) -> None:
    """Prints each line to stdout as plain text."""
    with _writing():
        sys.stdout.write("".join(f"{printable(line)}\n" for line in lines))


def print_json(data: Any, one_line: bool = False) -> None:
    """Prints `data` as ASCII JSON."""
    with _writing():
        print(json.dumps(data, indent=None if one_line else 2))


def print_tables(tables: Iterable[Table], notes: Iterable[str] = ()) -> None:
    """Prints the tables with an empty line between them, and then the notes."""
    for index, table in enumerate(tables):
        if index:
            print_lines("")
        if sys.stdout.isatty():
            _print_rich_table(table)
        else:
            print_lines(*str(table).splitlines())
    print_lines(*notes)


def _print_rich_table(source: Table) -> None:
    """Folds text to fit the terminal. If the columns do not fit even so, it prints a list."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    cells = [list(map(printable, row)) for row in (source.headers, *source.rows)]
    figures = [header in source.figures for header in source.headers]
    console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
    widths = [max(map(len, column)) for column in zip(*cells)]
    least = [width if figure else min(width, _NARROWEST) for width, figure in zip(widths, figures)]
    if sum(least) + 2 * (len(least) - 1) > console.width:
        for first, *others in cells[1:]:
            named = zip(cells[0][1:], others)
            print_lines(first, *(f"  {header}: {cell}" for header, cell in named if cell))
        return
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header, figure in zip(cells[0], figures):
        side: Literal["left", "right"] = "right" if figure else "left"
        table.add_column(Text(header), justify=side, no_wrap=figure, overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    console.print(table)


def print_written(*paths: str | os.PathLike[str] | None) -> None:
    """Says which files were written. A path of None is skipped."""
    if names := [os.fspath(path) for path in paths if path and path not in _STDOUT_NAMES]:
        print_lines(f"wrote {' and '.join(names)}")


def clear_of(output: str | None) -> AbstractContextManager[object]:
    """Returns a context that sends printed text to stderr if the model is written to stdout."""
    return redirect_stdout(sys.stderr if output in _STDOUT_NAMES else sys.stdout)


def print_warnings(warnings: Iterable[str]) -> None:
    """Prints the warnings to stderr, after all that has been printed to stdout."""
    flush()
    for warning in warnings:
        _print_message(f"warning: {warning}")


def print_error(message: str) -> None:
    _print_message(f"error: {message}")


def _print_message(message: str) -> None:
    with suppress(OSError):  # there is nowhere left to report a stderr that fails
        print(f"layoutopt: {printable(message)}", file=sys.stderr, flush=True)


@contextmanager
def progress(enabled: bool = True, in_pipe: bool = False) -> Iterator[Callable[[str], None]]:
    """Yields a function that sets a status line on stderr, which is wiped on exit.

    If stderr is no terminal, `in_pipe` prints a line for each status. Print only after the block.
    """
    if not enabled or not sys.stderr.isatty():
        yield _print_message if enabled and in_pipe else lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner, console = Spinner("line", "working"), Console(stderr=True)
    with Live(spinner, console=console, transient=True, redirect_stdout=False):
        yield lambda message: spinner.update(text=Text(printable(message)))


def prepare_streams(encoding: str | None = None) -> None:
    """Makes it safe to print to a closed stream, or a character that the encoding lacks."""
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def flush() -> None:
    with _writing():
        sys.stdout.flush()


def abandon_stdout() -> None:
    """Sends what is still buffered nowhere, so that Python does not fail again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        abandon_stdout()
        raise LayoutoptError(f"cannot write to standard output: {error.strerror}") from error

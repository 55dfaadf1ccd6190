"""All that the commands print: tables, lines, JSON, messages and progress.

Text passes through `printable` and never through rich's markup, so a name in a model stays a name.
"""

from __future__ import annotations

import io
import json
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, Literal, TextIO

from layoutopt.errors import LayoutoptError
from layoutopt.util.text import aligned, printable

if TYPE_CHECKING:
    from layoutopt.tools.tables import Table

_PROGRESS_DELAY = 0.5  # seconds; work that is done sooner shows no progress at all
_PROGRESS_INTERVAL = 0.1
_NARROWEST = 10  # a column of text folds down to this many characters
_SPINNER = "|/-\\"


def print_lines(*lines: str) -> None:
    """Prints each line to stdout as plain text."""
    with _writing():
        sys.stdout.write("".join(f"{printable(line)}\n" for line in lines))


def print_json(data: Any, one_line: bool = False) -> None:
    """Prints `data` as ASCII JSON."""
    with _writing():
        print(json.dumps(data, indent=None if one_line else 2))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    right: Collection[str] = (),
) -> None:
    """Prints a table. The columns whose headers are in `right` hold figures.

    A terminal gets a rich table, in which text folds to fit, or a list if it is too narrow even
    so. A pipe gets one whole line a row.
    """
    cells = [[printable(cell) for cell in row] for row in (headers, *rows)]
    figures = [header in right for header in headers]
    if sys.stdout.isatty():
        _print_rich_table(cells, figures)
    else:
        print_lines(*aligned(cells, figures))


def _print_rich_table(cells: list[list[str]], figures: list[bool]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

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


def print_tables(tables: Iterable[Table], notes: Iterable[str], gap: bool = False) -> None:
    """Prints the tables with an empty line between them, or with `gap` before each, then notes."""
    for index, table in enumerate(tables):
        if gap or index:
            print_lines("")
        print_table(table.headers, table.rows, right=table.figures)
    print_lines(*notes)


def print_written(*paths: str | os.PathLike[str] | None) -> None:
    """Says which files were written. None stands for one that was not."""
    if names := [os.fspath(path) for path in paths if path and not _is_stdout(path)]:
        print_lines(f"wrote {' and '.join(names)}")


def clear_of(output: str | None) -> AbstractContextManager[object]:
    """Within it, what is printed goes to stderr if the model `output` goes to stdout."""
    return redirect_stdout(sys.stderr if _is_stdout(output) else sys.stdout)


def print_warnings(warnings: Iterable[str]) -> None:
    """Prints them to stderr, after all that has been printed to stdout."""
    flush()
    for warning in warnings:
        _print_message(f"warning: {warning}")


def print_error(message: str) -> None:
    _print_message(f"error: {message}")


def _print_message(message: str) -> None:
    with suppress(OSError):  # there is nowhere left to report a stderr that fails
        print(f"layoutopt: {printable(message)}", file=sys.stderr, flush=True)


@contextmanager
def progress(enabled: bool = True) -> Iterator[Callable[[str], None]]:
    """Yields a function that sets a status line on stderr, which is wiped on exit.

    Nothing shows unless stderr is a terminal and the work is slow. Print only after the block.
    """
    if not enabled or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda _: None
        return
    status = _Status()
    status.start()
    try:
        yield status.show
    finally:
        status.done.set()
        status.join()


class _Status(threading.Thread):
    """Redraws the latest message beside a spinner, so that one long step still shows life."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.done = threading.Event()
        self.message = "working"

    def show(self, message: str) -> None:
        self.message = message

    def run(self) -> None:
        if self.done.wait(_PROGRESS_DELAY):
            return
        with suppress(OSError):
            tick = 0
            while not self.done.is_set():
                self._draw(f"{_SPINNER[tick % len(_SPINNER)]} {printable(self.message)}")
                self.done.wait(_PROGRESS_INTERVAL)
                tick += 1
            self._draw("")

    def _draw(self, line: str) -> None:
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        print(f"\r{line[: columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)


def prepare_streams() -> None:
    """Makes printing safe: for a stream that is closed, and a character that it cannot encode."""
    sys.stdout, sys.stderr = sys.stdout or _nowhere(), sys.stderr or _nowhere()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _nowhere() -> TextIO:
    return open(os.devnull, "w")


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


def _is_stdout(path: object) -> bool:
    return path in ("-", "/dev/stdout", "/dev/fd/1")

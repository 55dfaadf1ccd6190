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
from contextlib import contextmanager, suppress
from typing import Any, Literal

from layoutopt.errors import LayoutoptError
from layoutopt.text import aligned, printable

_PROGRESS_DELAY = 0.5  # seconds; work that is done sooner shows no progress at all
_PROGRESS_INTERVAL = 0.1
_NARROWEST = 10  # a column of text folds down to this many characters
_SPINNER = "|/-\\"


def print_lines(*lines: str) -> None:
    """Prints each line to stdout as plain text."""
    with _writing():
        sys.stdout.write("".join(f"{printable(line)}\n" for line in lines))


def print_json(data: Any) -> None:
    """Prints `data` as ASCII JSON. NaN and the infinities, which JSON lacks, become null."""
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)
    with _writing():
        print(json.dumps(finite, indent=2))


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    right: Collection[str] = (),
    title: str | None = None,
) -> None:
    """Prints a table. The columns whose headers are in `right` hold figures.

    A terminal gets a rich table, in which text folds to fit, or a list if it is too narrow even
    so. A pipe gets one whole line a row.
    """
    cells = [[printable(cell) for cell in row] for row in (headers, *rows)]
    figures = [header in right for header in headers]
    if title is not None:
        print_lines(title)
    if sys.stdout.isatty():
        _print_rich_table(cells, figures)
    else:
        print_lines(*aligned(cells, figures))


def _print_rich_table(cells: list[list[str]], figures: list[bool]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
    widths = [max(map(len, column)) for column in zip(*cells)]
    least = [width if figure else min(width, _NARROWEST) for width, figure in zip(widths, figures)]
    if sum(least) + 2 * (len(least) - 1) > console.width:
        for first, *others in cells[1:]:
            named = zip(cells[0][1:], others)
            print_lines(first, *(f"  {header}: {cell}" for header, cell in named if cell))
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header, figure in zip(cells[0], figures):
        side: Literal["left", "right"] = "right" if figure else "left"
        table.add_column(Text(header), justify=side, no_wrap=figure, overflow="fold")
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    console.print(table)


def print_warning(message: str) -> None:
    _print_message(f"warning: {message}")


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
    """Makes a character that the terminal's encoding lacks print as an escape, not raise."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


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


def is_stdout(path: str | None) -> bool:
    return path in ("-", "/dev/stdout", "/dev/fd/1")

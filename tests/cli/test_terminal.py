import io
import os
import select
import sys

import pytest

from layoutopt.cli import terminal
from layoutopt.tools.tables import Table

ROWS = [("[red]a[/red]\x1b[2J:smile:", "7"), ("long/" * 12, "1,234")]
TABLE = Table(("name", "count"), ROWS, ["count"])
WIPE = b"\x1b[1A\x1b[2K"  # up a line, and erase it


class Screen(io.StringIO):
    def isatty(self):
        return True


def table_on_a_terminal(monkeypatch, **environment):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, setting in {"TERM": "xterm", "COLUMNS": "100", **environment}.items():
        monkeypatch.setenv(name, setting)
    monkeypatch.setattr(sys, "stdout", Screen())
    terminal.print_tables([TABLE])
    return sys.stdout.getvalue()


def test_a_name_is_neither_markup_nor_an_escape(monkeypatch):
    shown = table_on_a_terminal(monkeypatch)
    assert r"[red]a[/red]\x1b[2J:smile:" in shown
    assert "\x1b[2J" not in shown


def test_no_color_leaves_no_escapes(monkeypatch):
    assert "\x1b" in table_on_a_terminal(monkeypatch)
    assert "\x1b" not in table_on_a_terminal(monkeypatch, NO_COLOR="1")


def test_a_narrow_terminal_folds_text_and_loses_none(monkeypatch):
    shown = table_on_a_terminal(monkeypatch, NO_COLOR="1", COLUMNS="30")
    assert max(map(len, shown.splitlines())) <= 30
    assert "long/" * 12 in "".join(shown.replace("1,234", "").split())


def test_columns_that_cannot_fit_are_listed_and_figures_stay_whole(monkeypatch):
    shown = table_on_a_terminal(monkeypatch, NO_COLOR="1", COLUMNS="14")
    assert "  count: 1,234" in shown.splitlines()


def test_a_pipe_gets_one_line_a_row(capsys):
    terminal.print_tables([TABLE])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines] == ["count", "7", "1,234"]


def test_an_ascii_terminal_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    terminal.prepare_streams()
    terminal.print_lines("é")
    terminal.flush()
    assert sys.stdout.buffer.getvalue() == b"\\xe9\n"


def test_progress_shows_on_a_terminal_and_is_wiped(monkeypatch):
    pty = pytest.importorskip("pty")
    screen, device = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")

    def read_until(end):
        seen = b""
        while end not in seen and select.select([screen], [], [], 10)[0]:
            seen += os.read(screen, 1000)
        return seen

    with open(device, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        with terminal.progress() as say:
            say("[red]solving \x07")
            assert rb"[red]solving \x07" in read_until(b"x07")
        assert read_until(WIPE).endswith(WIPE)
        with terminal.progress() as say:  # the work goes on when the terminal is closed
            os.close(screen)
            say("writing")


def test_progress_shows_nothing_in_a_pipe(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with terminal.progress() as say:
        say("solving")
    assert capsys.readouterr() == ("", "")

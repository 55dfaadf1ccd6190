"""Presents results as tables of text, as CSV, and as data frames."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layoutopt.errors import LayoutoptError
from layoutopt.util.text import aligned, printable

UNKNOWN = "?"

_STARTS_FORMULA = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Table:
    """Cells of text. The columns whose headers are in `figures` are set flush right."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: Sequence[str]

    def __str__(self) -> str:
        cells = [list(map(printable, row)) for row in (self.headers, *self.rows)]
        return "\n".join(aligned(cells, [header in self.figures for header in self.headers]))


def as_text(tables: Iterable[Table], notes: Iterable[str]) -> str:
    return "\n".join(["\n\n".join(map(str, tables)), *map(printable, notes)])


def as_csv(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """Returns a header line and a line for each row. No cell can be taken for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def as_frame(columns: Mapping[str, str], rows: Sequence[Sequence[Any]]) -> Any:
    """Returns the rows as a pandas DataFrame. `columns` gives each column's name and dtype."""
    try:
        import pandas
    except ImportError:
        raise LayoutoptError("to_pandas() needs pandas: pip install 'layoutopt[pandas]'") from None
    return pandas.DataFrame(rows, columns=list(columns), dtype=object).astype(columns)


def _csv_cell(cell: Any) -> Any:
    """Puts an apostrophe before any text that a spreadsheet could read as a formula.

    Some spreadsheets split lines at semicolons and ignore quotes, so each piece is checked.
    """
    if not isinstance(cell, str):
        return cell
    pieces = printable(cell).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(_STARTS_FORMULA) else p for p in pieces)

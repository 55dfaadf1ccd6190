"""Results as text to read, as CSV, and as a data frame."""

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


def as_csv(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    """A header line and a line for each record. No cell can be taken for a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(columns)
    writer.writerows([_csv_cell(record[column]) for column in columns] for record in records)
    return text.getvalue()


def as_frame(columns: Mapping[str, str], records: Sequence[Mapping[str, Any]]) -> Any:
    """A pandas DataFrame, with the dtype that `columns` gives for each."""
    try:
        import pandas
    except ImportError:
        raise LayoutoptError("to_pandas() needs pandas: pip install 'layoutopt[pandas]'") from None
    return pandas.DataFrame(
        {
            column: pandas.Series([record[column] for record in records], dtype=dtype)
            for column, dtype in columns.items()
        }
    )


def _csv_cell(cell: Any) -> Any:
    """Text gets an apostrophe wherever a spreadsheet might start a cell, and read a formula.

    Some split lines at semicolons, and then pay no heed to the quotes round this cell.
    """
    if not isinstance(cell, str):
        return cell
    pieces = printable(cell).split(";")
    return ";".join("'" * p.lstrip(' "').startswith(_STARTS_FORMULA) + p for p in pieces)

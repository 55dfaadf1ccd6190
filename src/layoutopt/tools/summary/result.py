"""What `summary` returns: a model's layers and totals, or those of two models side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from layoutopt.interface.declarations import DeclaredShape
from layoutopt.ops.registry import OPS
from layoutopt.tools.tables import UNKNOWN, Table, as_csv, as_frame, as_text
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import human_bytes, shape_text

_COUNTS = ("neurons", "parameters", "running_statistics", "mult_adds")
_LAYER_COLUMNS = {
    **dict.fromkeys(["name", "op", "kernel_shape", "output_shape"], "object"),
    **dict.fromkeys(_COUNTS, "Int64"),
    "shared": "bool",
}
_BY_OP = {"layers": "layers", "parameters": "parameters", "mult_adds": "mult-adds"}
_PAIR_COLUMNS = {"op": "object"} | {
    f"{key}_{side}": "Int64" for key in _BY_OP for side in ("before", "after")
}


@dataclass(frozen=True)
class LayerWeight:
    """A stored tensor that a layer applies. `role` is None unless the op has a name for it."""

    name: str
    role: str | None
    shape: tuple[int, ...]
    elements: int
    shared: bool


@dataclass(frozen=True)
class Layer:
    """One layer. A count that is not a plain number is None, and `formulas` may have it as text."""

    name: str
    op: str
    parent: str | None
    kernel_shape: DeclaredShape | None
    output_shape: DeclaredShape | None
    neurons: int | None
    parameters: int
    running_statistics: int
    mult_adds: int | None
    shared: bool
    weights: tuple[LayerWeight, ...]
    formulas: dict[str, str]


@dataclass(frozen=True)
class Totals:
    """Sums over some layers. `mult_adds` and `formulas` are as in a `Layer`."""

    layers: int
    parameters: int
    running_statistics: int
    mult_adds: int | None
    formulas: dict[str, str]


@dataclass(frozen=True)
class Summary(Serializable):
    """One model's layers, with totals over all of them and by op type."""

    layers: tuple[Layer, ...]
    totals: Totals
    ops: dict[str, Totals]
    transposes: int
    bytes_transposed: int | None
    """The bytes that all Transposes write, or None if the rank of one of them is unknown."""
    nominal_sizes: bool
    """The bytes rest on a nominal size for some dim that is not known."""
    warnings: tuple[str, ...]

    def to_csv(self) -> str:
        """A line for each layer, safe to open in a spreadsheet."""
        rows = []
        for layer in self.layers:
            counts = (_cell(layer, key) for key in _COUNTS)
            rows.append([layer.name, layer.op, *_shape_cells(layer), *counts, layer.shared])
        return as_csv(_LAYER_COLUMNS, rows)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each layer. A count that is not a number is missing."""
        return as_frame(_LAYER_COLUMNS, list(map(attrgetter(*_LAYER_COLUMNS), self.layers)))

    def _tables(self) -> list[Table]:
        headers = ["layer", "op", "kernel", "output", "neurons", "parameters", "mult-adds"]
        rows = [row for layer in self.layers for row in _layer_rows(layer)]
        # A column of formulas is set as text, which may fold in a narrow terminal.
        symbolic = {key.replace("_", "-") for layer in self.layers for key in layer.formulas}
        figures = [header for header in headers[4:] if header not in symbolic]
        return [Table(headers, rows, figures), _totals_table({"total": self})]

    def _notes(self) -> list[str]:
        if self.totals.mult_adds is not None:
            return []
        if self.totals.formulas:
            return ["note: --input-shape resolves the dynamic dims"]
        unknown = [layer for layer in self.layers if layer.mult_adds is None]
        return [
            f"note: the mult-adds of {len(unknown):,} of the layers, first {unknown[0].name!r}, "
            "are not a known number; --input-shape resolves dynamic dims"
        ]

    def __str__(self) -> str:
        return as_text(self._tables(), self._notes())


@dataclass(frozen=True)
class SummaryPair(Serializable):
    """Two models, shown side by side by op type."""

    before: Summary
    after: Summary
    warnings: tuple[str, ...]

    def to_csv(self) -> str:
        """A line for each op type, safe to open in a spreadsheet."""
        return as_csv(_PAIR_COLUMNS, self._rows(_cell))

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each op type."""
        return as_frame(_PAIR_COLUMNS, self._rows(getattr))

    def _rows(self, cell: Callable[[Totals, str], Any]) -> list[list[Any]]:
        """Makes a row under `_PAIR_COLUMNS` for each op type. `cell` reads one figure by key."""
        sides, absent = (self.before.ops, self.after.ops), Totals(0, 0, 0, 0, {})
        return [
            [op, *(cell(ops.get(op, absent), key) for key in _BY_OP for ops in sides)]
            for op in sorted(self.before.ops | self.after.ops)
        ]

    def _tables(self) -> list[Table]:
        figures = [header for label in _BY_OP.values() for header in (label, "after")]
        totals = _totals_table({"before": self.before, "after": self.after})
        return [Table(["op", *figures], self._rows(_text), figures), totals]

    def _notes(self) -> list[str]:
        return self.before._notes() or self.after._notes()

    def __str__(self) -> str:
        return as_text(self._tables(), self._notes())


def _cell(owner: Layer | Totals, key: str) -> int | str:
    number: int | None = getattr(owner, key)
    return owner.formulas.get(key, UNKNOWN) if number is None else number


def _text(owner: Layer | Totals, key: str) -> str:
    cell = _cell(owner, key)
    return cell if isinstance(cell, str) else f"{cell:,}"


def _shape_cells(layer: Layer) -> list[str]:
    return [
        "" if layer.kernel_shape is None else shape_text(layer.kernel_shape),
        UNKNOWN if layer.output_shape is None else shape_text(layer.output_shape),
    ]


def _layer_rows(layer: Layer) -> list[list[str]]:
    """Returns the layer's row. A recurrent layer also gets a row for each of its weights."""
    indent = "" if layer.parent is None else "  "
    parameters = ("(shared) " if layer.shared else "") + _text(layer, "parameters")
    figures = [_text(layer, "neurons"), parameters, _text(layer, "mult_adds")]
    rows = [[indent + layer.name, layer.op, *_shape_cells(layer), *figures]]
    for weight in layer.weights if OPS[layer.op].recurrent else ():
        name, size = f"{indent}  {weight.role}: {weight.name}", f"({weight.elements:,})"
        rows.append([name, "", shape_text(weight.shape), "", "", size, ""])
    return rows


def _totals_table(summaries: dict[str, Summary]) -> Table:
    nominal = any(summary.nominal_sizes for summary in summaries.values())
    labels = ["Layers", "Parameters", "Running statistics", "Mult-adds", "Transposes"]
    labels.append("Bytes transposed (nominal)" if nominal else "Bytes transposed")
    keys = ("layers", "parameters", "running_statistics", "mult_adds")
    columns = [
        [
            *(_text(summary.totals, key) for key in keys),
            f"{summary.transposes:,}",
            UNKNOWN if summary.bytes_transposed is None else human_bytes(summary.bytes_transposed),
        ]
        for summary in summaries.values()
    ]
    return Table(["", *summaries], list(zip(labels, *columns)), list(summaries))

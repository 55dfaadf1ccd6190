"""What `stats` returns: throughput, and the figures of each tensor."""

from dataclasses import dataclass

from layoutopt.tools.stats.accumulator import TensorStats
from layoutopt.tools.tables import UNKNOWN, Table, as_text
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import human_bytes, shape_text

_FIGURES = ("batches", "elements", "min", "max", "mean", "std", "NaN", "Inf", "active")
_SHAPES_SHOWN = 3


@dataclass(frozen=True)
class Stats(Serializable):
    """The figures so far. With two models, both dicts go by the first model's names."""

    batches: int
    samples: int
    bytes: int
    seconds: float
    """The time from the first batch to the last."""
    batches_per_second: float | None
    """Each rate leaves out the first batch, so it is None until there are two."""
    samples_per_second: float | None
    bytes_per_second: float | None
    tensors: dict[str, TensorStats]
    after: dict[str, TensorStats]
    """The same tensors in the second model, if there is one."""
    renamed: dict[str, str]
    """The second model's name for a tensor, where it has another."""
    warnings: tuple[str, ...]

    def _tables(self) -> list[Table]:
        rows = []
        for name, figures in self.tensors.items():
            rows.append([name, *_cells(figures)])
            if name in self.after:
                label = f"  after: {self.renamed[name]}" if name in self.renamed else "  after"
                rows.append([label, *_cells(self.after[name])])
        return [Table(["tensor", *_FIGURES, "types"], rows, _FIGURES)] if rows else []

    def _notes(self) -> list[str]:
        line = f"batches: {self.batches:,}, samples: {self.samples:,}"
        if self.batches_per_second is not None:
            line += (
                f"; {self.batches_per_second:,.1f} batches/s, {self.samples_per_second:,.1f} "
                f"samples/s, {human_bytes(self.bytes_per_second or 0)}/s"
            )
        return [line]

    def __str__(self) -> str:
        return as_text(self._tables(), self._notes()).lstrip("\n")


def _cells(figures: TensorStats) -> list[str]:
    moments = (figures.min, figures.max, figures.mean, figures.std)
    shapes = list(map(shape_text, figures.shapes[:_SHAPES_SHOWN]))
    if (hidden := len(figures.shapes) - _SHAPES_SHOWN) > 0:
        shapes.append(f"and {'over ' if figures.more_shapes else ''}{hidden:,} more")
    return [
        f"{figures.batches:,}",
        f"{figures.elements:,}",
        *(UNKNOWN if number is None else f"{number:.6g}" for number in moments),
        f"{figures.nans:,}",
        f"{figures.infs:,}",
        UNKNOWN if figures.active is None else f"{figures.active:.1%}",
        " ".join([*figures.dtypes, *shapes]),
    ]

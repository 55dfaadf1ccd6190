"""What `tune` found."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from layoutopt.files.atomic import write_bytes
from layoutopt.files.formats import form_for
from layoutopt.files.load import Loaded
from layoutopt.report import InterfaceChange
from layoutopt.serde.output import ModelOutput
from layoutopt.target.loader import target_text
from layoutopt.target.model import Target
from layoutopt.tools.tables import Table, as_text
from layoutopt.util.serializing import Serializable

ORIGINAL = "original"


@dataclass(frozen=True)
class Candidate:
    """One file that was measured, under the name of the first settings that gave it."""

    name: str
    transposes: int
    figure: float | None
    """The median of its measurements, or None if one failed."""
    runs: int
    error: str | None = None
    same_file: tuple[str, ...] = ()
    """The other built-in targets that gave this file."""


@dataclass(frozen=True)
class TuneReport(Serializable):
    best: str
    candidates: tuple[Candidate, ...]
    """In the order in which they were tried. The original comes first."""
    stopped: str
    """``"done"`` if no single change helps, or else ``"budget"`` or ``"interrupted"``."""
    checked: bool
    """The winner was run against the original, and gave the same outputs."""
    warnings: tuple[str, ...] = ()
    """Those of the search, and the warnings and risks of the winning plan."""
    interface: tuple[InterfaceChange, ...] = ()

    def table(self) -> Table:
        rows = []
        for each in self.candidates:
            same = f"also {', '.join(each.same_file)}" * bool(each.same_file)
            remarks = ("best" * (each.name == self.best), each.error, same)
            figure = "" if each.figure is None else f"{each.figure:.6g}"
            cells = (f"{each.transposes:,}", figure, self._ratio(each), str(each.runs))
            rows.append((each.name, *cells, "; ".join(filter(None, remarks))))
        figures = ("Transposes", "figure", "ratio", "runs")
        return Table(("candidate", *figures, ""), rows, figures)

    def notes(self) -> list[str]:
        ratio = next(self._ratio(each) for each in self.candidates if each.name == self.best)
        verdict = f"best: {self.best}" + f", at {ratio} of the original" * bool(ratio)
        if self.best == ORIGINAL:
            verdict = "best: the original; no plan was shown to be better"
        reasons = {"budget": "the budget ran out", "interrupted": "the search was interrupted"}
        early = [f"note: {reasons[self.stopped]}"] if self.stopped in reasons else []
        verdict += "; its outputs are equal" if self.checked else ""
        return [verdict, *early, *map(str, self.interface)]

    def _ratio(self, candidate: Candidate) -> str:
        original = self.candidates[0].figure or 0
        is_known = candidate.figure is not None and original > 0
        return f"{(candidate.figure or 0) / original:.3f}" if is_known else ""

    def __str__(self) -> str:
        return as_text([self.table()], [*self.notes(), *(f"warning: {w}" for w in self.warnings)])


class Tuned(ModelOutput):
    """The model that measured best, and the report on the search. Made by `tune`."""

    def __init__(
        self,
        draft: Loaded,
        source: object,
        report: TuneReport,
        target: Target | None,
        file: Path | None,
    ) -> None:
        """`file` holds the very model, if the original won."""
        super().__init__(draft, source)
        self.report, self._target, self._file = report, target, file

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model whole or not at all. An original that won is copied byte for byte."""
        is_binary = path != "-" and form_for(Path(path)) in (None, "protobuf")
        if self._file and is_binary and "model" not in vars(self):
            write_bytes(path, self._file.read_bytes())
        else:
            super().save(path)

    def save_target(self, path: str | os.PathLike[str]) -> bool:
        """Writes the winning settings as a file for ``--target``; False if the original won."""
        if self._target:
            about = f"Found by layoutopt tune: {self._target.name}."
            target = replace(self._target, description=about, measured_with="")
            write_bytes(path, target_text(target).encode())
        return self._target is not None

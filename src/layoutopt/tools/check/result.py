"""What a check found, as plain data that prints and serializes."""

from dataclasses import dataclass
from typing import Literal

from layoutopt.tools.runtime.subject import REFERENCE
from layoutopt.tools.tables import Table, as_text
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import inputs_text, printable

Status = Literal["equal", "differs", "inconclusive"]


@dataclass(frozen=True)
class Comparison:
    """One tensor of the second model against that of the first."""

    name: str
    status: Status
    max_abs_error: float | None = None
    """This and the next three are None if the tensors could not be compared element by element."""
    max_rel_error: float | None = None
    atol: float | None = None
    rtol: float | None = None
    reason: str | None = None
    """Why the tensor differs, or why the comparison proves nothing."""


@dataclass(frozen=True)
class Difference:
    """The first tensor to go wrong: `name` in the second model, `original` in the first."""

    name: str
    original: str
    op: str
    node: str
    reason: str

    def __str__(self) -> str:
        was = f" ({self.original!r} in the first model)" if self.original != self.name else ""
        writer = f"{self.op} node {self.node!r}" if self.node else f"a {self.op} node"
        return f"first tensor that differs: {self.name!r}{was}, from {writer}: {self.reason}"


@dataclass(frozen=True)
class CheckResult(Serializable):
    """The verdict of `layoutopt.check`. It is true only if `status` is ``"equal"``."""

    status: Status
    outputs: tuple[Comparison, ...]
    """Each output in the run where it did worst."""
    first_difference: Difference | None
    runtime: str
    input_shapes: tuple[dict[str, tuple[int, ...]], ...]
    """The shapes that the first model was fed, for each size that was tried."""
    warnings: tuple[str, ...] = ()
    runs: int = 0
    """How many sets of inputs were compared in `runtime`."""
    given_inputs: bool = False
    steps: int = 0
    """How many steps of a generation were compared besides, with each model on its own caches."""

    def __bool__(self) -> bool:
        return self.status == "equal"

    def rows(self) -> list[tuple[str, ...]]:
        """For each output: its name, errors (absolute and relative), atol, rtol and status."""
        rows = []
        for output in self.outputs:
            figures = (output.max_abs_error, output.max_rel_error, output.atol, output.rtol)
            cells = ("-" if figure is None else f"{figure:.2g}" for figure in figures)
            rows.append((printable(output.name), *cells, output.status))
        return rows

    def table(self) -> Table:
        figures = ("abs error", "rel error", "atol", "rtol")
        return Table(("output", *figures, "result"), self.rows(), figures)

    def notes(self) -> list[str]:
        """The lines that follow the table, safe to print. The last is the verdict."""
        sizes = " and on ".join(inputs_text(shapes) or "no input" for shapes in self.input_shapes)
        draws = "the inputs given" if self.given_inputs else f"random inputs, {self.runs} in all"
        lines = [f"ran in {self.runtime} on {sizes} ({draws})"]
        if self.steps:
            lines.append(f"generated {self.steps} steps, each model from its own caches")
        if self.runtime == REFERENCE:
            lines.append("note: onnxruntime is not installed; 'layoutopt[check]' brings it")
        lines += [f"warning: {warning}" for warning in self.warnings]
        for output in self.outputs:
            if output.status == "inconclusive":
                lines.append(f"output {output.name!r} proves nothing: {output.reason}")
            elif output.status == "differs":
                lines.append(f"output {output.name!r} differs: {output.reason}")
        if self.first_difference:
            lines.append(str(self.first_difference))
        return [*map(printable, lines), _VERDICTS[self.status]]

    def __str__(self) -> str:
        return as_text([self.table()], self.notes())


_VERDICTS = {
    "equal": "check passed: the outputs are equal within the tolerance",
    "differs": "check failed: the models differ",
    "inconclusive": "check inconclusive: it could not have failed; try real data with --inputs",
}

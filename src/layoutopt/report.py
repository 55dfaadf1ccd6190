"""What a run did, as plain data that prints and serializes."""

from dataclasses import dataclass, field

from layoutopt.ir.names import inverse
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import human_bytes, printable, shape_text


@dataclass(frozen=True)
class Counts:
    """The figures of one model, with its bodies and functions."""

    transposes: int
    nodes: int
    bytes_transposed: int


@dataclass(frozen=True)
class Renamed:
    """Where a tensor went: `name` holds it transposed by `perm` (None: in some other order)."""

    name: str
    perm: tuple[int, ...] | None


@dataclass(frozen=True)
class Rewritten:
    """A node that changed form. `kind` is the name that ``--skip-rewrite`` takes."""

    node: str
    op: str
    kind: str


@dataclass(frozen=True)
class InterfaceChange:
    """A graph input or output that is now the old one transposed by `perm`."""

    name: str
    role: str
    """``"input"`` or ``"output"``."""
    perm: tuple[int, ...]
    before: tuple[int | str | None, ...]
    after: tuple[int | str | None, ...]

    def __str__(self) -> str:
        how = (
            f"feed old.transpose{self.perm}"
            if self.role == "input"
            else f"new.transpose{inverse(self.perm)} gives the old output"
        )
        new, old = shape_text(self.after), shape_text(self.before)
        return f"{self.role} {self.name!r} is now {new}, was {old}: {how}"


@dataclass(frozen=True)
class Report(Serializable):
    """Transposes, nodes and bytes before and after, and what a user must know about the result."""

    before: Counts
    after: Counts
    proven: bool = True
    """No combination of the layouts that layoutopt tried has fewer Transposes. Other flags, or
    another tool, may still do better."""
    nominal_sizes: bool = False
    """The bytes rest on a nominal size for some dim that is not known."""
    renamed: dict[str, Renamed] = field(default_factory=dict)
    rewritten: tuple[Rewritten, ...] = ()
    interface: tuple[InterfaceChange, ...] = ()
    hints: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def rows(self) -> list[tuple[str, str, str]]:
        """Each figure's label, with its value before and after."""
        old, new = self.before, self.after
        moved = "Bytes transposed" + " (nominal)" * self.nominal_sizes
        return [
            ("Transposes", f"{old.transposes:,}", f"{new.transposes:,}"),
            ("Nodes", f"{old.nodes:,}", f"{new.nodes:,}"),
            (moved, human_bytes(old.bytes_transposed), human_bytes(new.bytes_transposed)),
        ]

    def notes(self) -> list[str]:
        """The lines that follow the figures, safe to print."""
        lines = [str(change) for change in self.interface]
        lines += [f"rewrote {r.op} {r.node!r} ({r.kind})" for r in self.rewritten]
        if not self.proven:
            lines.append("note: the count is not proven to be the least among the layouts tried")
        lines += [f"hint: {hint}" for hint in self.hints]
        lines += [f"warning: {warning}" for warning in self.warnings]
        return [printable(line) for line in lines]

    def __str__(self) -> str:
        rows = [("", "before", "after"), *self.rows()]
        width = max(len(label) for label, _, _ in rows)
        table = [f"{label:{width}}  {old:>10}  {new:>10}" for label, old, new in rows]
        return "\n".join(table + self.notes())

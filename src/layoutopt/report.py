"""What a run did, as plain data that prints and serializes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from layoutopt.ir.names import inverse
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import families, human_bytes, inputs_text, printable, shape_text


@dataclass(frozen=True)
class Counts:
    """The figures of one model, with its bodies and functions."""

    transposes: int
    nodes: int
    bytes_transposed: int
    guessed: int = 0
    """The Transposes whose size depends on the data, or cannot be told. Their bytes are a guess."""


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
    fed_from: str | None = None
    """For the input of a cache, the output that is fed back into it. That has the same perm."""
    empty: tuple[int | str | None, ...] | None = None
    """For the input of a cache, the shape to start with. An axis that grows is 0."""

    def __str__(self) -> str:
        if self.fed_from:
            how = f"feed {self.fed_from!r} back as it is; start with {shape_text(self.empty or ())}"
        elif self.role == "input":
            how = f"feed old.transpose{self.perm}"
        else:
            how = f"new.transpose{inverse(self.perm)} gives the old output"
        new, old = shape_text(self.after), shape_text(self.before)
        return f"{self.role} {self.name!r} is now {new}, was {old}: {how}"


@dataclass(frozen=True)
class Executed:
    """The Transposes that a target is expected to run. This is layoutopt's estimate."""

    transposes: int
    bytes_transposed: int
    cancelled: int
    """The Transposes in the file that the target cancels against its own."""


@dataclass(frozen=True)
class OffAccelerator:
    """A node that breaks a limit of the target."""

    node: str
    op: str
    reason: str
    advice: str = ""


@dataclass(frozen=True)
class TargetReport:
    name: str
    before: Executed
    after: Executed
    off_accelerator: tuple[OffAccelerator, ...] = ()
    unit: str = "time"
    """What `Report.expected_time` compares. For an NPU it is the compiler's estimate of traffic."""

    def notes(self) -> list[str]:
        """A line for each op and reason that takes nodes off the accelerator."""
        causes = (
            ((each.op, "; ".join(filter(None, (each.reason, each.advice)))), each.node)
            for each in self.off_accelerator
        )
        return [
            f"off the accelerator: {_named(op, nodes)}: {reason}"
            for (op, reason), nodes in _grouped(causes)
        ]


@dataclass(frozen=True)
class Measured:
    """The Transposes that a real runtime executed. `before` is None if it refused the original."""

    runtime: str
    before: int | None
    after: int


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
    risks: tuple[str, ...] = ()
    """Which runtimes or tools are known to mishandle the result."""
    target: TargetReport | None = None
    """None unless a target was named."""
    changed: bool = False
    """The result is not the model that was given."""
    expected_time: float | None = None
    """The result's time as a share of the original's, as a calibrated target estimates it."""
    measured: Measured | None = None
    """None unless ``--runtime`` named a runtime that can count its Transposes."""
    typical_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of the dynamic inputs, in their old layout, at which nominal bytes are counted."""

    @property
    def transposes_run(self) -> int:
        """Those that were measured, or that the named target executes, or all in the result."""
        if self.measured:
            return self.measured.after
        return (self.target.after if self.target else self.after).transposes

    def rows(self) -> list[tuple[str, str, str]]:
        """Each figure's label, with its value before and after."""
        old, new = self.before, self.after
        moved = "Bytes transposed" + " (nominal)" * self.nominal_sizes
        rows = [
            ("Transposes", f"{old.transposes:,}", f"{new.transposes:,}"),
            ("Nodes", f"{old.nodes:,}", f"{new.nodes:,}"),
            (moved, human_bytes(old.bytes_transposed), human_bytes(new.bytes_transposed)),
        ]
        if run := self.measured:
            before = "?" if run.before is None else f"{run.before:,}"
            rows.append((f"Transposes run by {run.runtime} (measured)", before, f"{run.after:,}"))
        elif self.target:
            was, now, by = self.target.before, self.target.after, printable(self.target.name)
            rows += [
                (
                    f"Transposes run by {by} (estimate)",
                    f"{was.transposes:,}",
                    f"{now.transposes:,}",
                ),
                (
                    "Bytes that those move",
                    human_bytes(was.bytes_transposed),
                    human_bytes(now.bytes_transposed),
                ),
            ]
        return rows

    def notes(self) -> list[str]:
        """The lines that follow the figures, safe to print."""
        lines = [*_interface_lines(self.interface)]
        for (op, kind), nodes in _grouped(((r.op, r.kind), r.node) for r in self.rewritten):
            lines.append(f"rewrote {_named(op, nodes)} ({kind})")
        if self.target and self.target.after.cancelled:
            lines.append(
                f"note: {self.target.name} adds Transposes around its channels-last kernels, and "
                f"cancels {self.target.after.cancelled:,} of the file's against those"
            )
        elif self.after.transposes > self.before.transposes and not self.interface:
            lines.append("note: the count rose for the sake of the target's limits or costs")
        lines += self.target.notes() if self.target else ()
        if self.expected_time is not None:
            gain = 1 - self.expected_time
            unit = self.target.unit if self.target else "time"
            amount = f"about {gain:.0%} less {unit}" if gain >= 0.01 else f"no gain in {unit}"
            lines.append(f"estimate: {amount}; 'layoutopt profile' measures it")
        lines += [f"risk: {risk}" for risk in self.risks]
        lines += size_notes(self.typical_shapes, self.after.guessed or self.before.guessed)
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


def size_notes(typical_shapes: dict[str, tuple[int, ...]], guessed: int) -> Iterator[str]:
    """Says what nominal bytes rest on."""
    if typical_shapes:
        yield f"note: bytes are for {inputs_text(typical_shapes)}; --typical sets other sizes"
    if guessed:
        yield f"note: the size of {guessed:,} of the Transposes depends on the data, and is guessed"


def _interface_lines(changes: Sequence[InterfaceChange]) -> Iterator[str]:
    """A cache has one line for both its sides, and layers that changed alike share a line."""
    presents = {each.fed_from for each in changes}
    alike = defaultdict[object, dict[str, InterfaceChange]](dict)
    for each in changes:
        if each.name not in presents:
            alike[each.role, each.perm, each.after, each.empty][each.name] = each
    for group in alike.values():
        for glob, names in families(group).items():
            outputs = families(filter(None, (group[name].fed_from for name in names)))
            yield str(replace(group[names[0]], name=glob, fed_from=" and ".join(outputs)))


def _grouped(
    pairs: Iterable[tuple[tuple[str, str], str]],
) -> Iterable[tuple[tuple[str, str], list[str]]]:
    groups = defaultdict(list)
    for key, name in pairs:
        groups[key].append(name)
    return groups.items()


def _named(op: str, nodes: list[str]) -> str:
    return f"{op} {nodes[0]!r}" if len(nodes) == 1 else f"{len(nodes):,} {op} nodes"

"""An explanation, as plain data that prints and serializes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from layoutopt.interface.declarations import DeclaredShape
from layoutopt.report import TargetReport
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import human_bytes, printable, shape_text, some_of


@dataclass(frozen=True)
class Blocker:
    """What holds one side of a Transpose to its layout."""

    kind: str
    """``"layer"``, ``"input"``, ``"output"``, ``"weight"`` or ``"tensor"``."""
    name: str
    op: str | None
    """The op type of a layer."""
    reason: str

    @property
    def cause(self) -> str:
        """The same for blockers that are alike."""
        return f"{self.op or self.kind}: {self.reason}"

    def __str__(self) -> str:
        return f"{self.op or self.kind} {self.name!r}: {self.reason}"


@dataclass(frozen=True)
class Remaining:
    """A Transpose of the optimized model."""

    name: str
    scope: str | None
    """The body or function that holds it; None in the main graph."""
    shape: DeclaredShape | None
    """That of its input."""
    perm: tuple[int, ...] | None
    bytes: int
    before: Blocker
    after: Blocker
    note: str | None = None
    """What else keeps it there, where the two blockers are not the whole cause."""
    fixes: tuple[str, ...] = ()
    """The flags of each trial that removed it."""
    shared_dims: tuple[str, ...] = ()
    """The names that the inputs must agree in, if a fix is ``--no-distinct-dims``."""

    @property
    def move(self) -> str:
        """Its shape before and after."""
        if self.shape is None or self.perm is None or len(self.shape) != len(self.perm):
            return "shape not known"
        return f"{shape_text(self.shape)} -> {shape_text(self.shape[axis] for axis in self.perm)}"

    def advice(self) -> list[str]:
        """A line for each way to remove it, or one that says there is none."""
        premises = {
            "--elementwise": "that op works element by element",
            "--no-distinct-dims": f"the dims named {some_of(self.shared_dims)} are always equal",
        }
        lines = []
        for flags in self.fixes:
            needed = " and ".join(premises[flag] for flag in premises if flag in flags.split())
            lines.append(f"{flags}, if {needed}" if needed else flags)
        return lines or ["nothing that was tried removes it"]


@dataclass(frozen=True)
class Trial:
    """One more run of the pass, with `flags` on top of those that were given."""

    flags: str
    transposes: int
    """How many it left; with a target, how many that is expected to execute."""


@dataclass(frozen=True)
class NearMisses:
    """The places that look like one pattern, and that were not replaced for one reason."""

    kind: str | None
    """The kind of rewrite; None for a pattern that needs no flag."""
    op: str
    reason: str
    nodes: tuple[str, ...]
    """One node of the type `op` for each place, by its name in the model as it was given."""

    def __str__(self) -> str:
        what = f"{self.kind} at {self.op}" if self.kind else self.op
        return f"not rewritten: {what} {some_of(self.nodes, 1)}: {self.reason}"


@dataclass(frozen=True)
class Explanation(Serializable):
    """Why each Transpose is left after optimizing, and what would remove it. Made by `explain`."""

    given: int
    """The Transposes in the model as it was given."""
    transposes: tuple[Remaining, ...]
    """Those that optimizing leaves, the largest first."""
    proven: bool
    nominal_sizes: bool = False
    trials: tuple[Trial, ...] = ()
    warnings: tuple[str, ...] = ()
    cancelled: tuple[str, ...] = ()
    """The Transposes of the result that the target cancels. They are not among `transposes`."""
    target: TargetReport | None = None
    hints: tuple[str, ...] = ()
    """What would spare the target the Transposes that it adds by itself."""
    near_misses: tuple[NearMisses, ...] = ()
    """Why patterns were not replaced, for the rewrites that the run or a trial could use."""

    @property
    def groups(self) -> list[list[Remaining]]:
        """The Transposes that share a perm, a cause and their fixes, by their largest member."""
        groups: dict[object, list[Remaining]] = {}
        for each in self.transposes:
            key = each.perm, each.before.cause, each.after.cause, each.note, each.fixes
            groups.setdefault(key, []).append(each)
        return list(groups.values())

    def to_dict(self) -> dict[str, Any]:
        """What ``--json`` prints, as Python data. Each Transpose also has its `group`."""
        data = super().to_dict()
        numbers = {id(each): index for index, group in enumerate(self.groups) for each in group}
        for each, entry in zip(self.transposes, data["transposes"]):
            entry["group"] = numbers[id(each)]
        return data

    def verdict(self) -> list[str]:
        """How many Transposes go and stay, and whether fewer could."""
        lines, run = self._on_the_file(), self.target
        if run and (run.before.transposes, run.after.transposes) != (
            self.given,
            len(self.transposes),
        ):
            lines.append(
                f"With those that it adds and moves by itself, {run.name} is expected to execute "
                f"{run.after.transposes:,}, and {run.before.transposes:,} for the model as given."
            )
        return lines

    def _on_the_file(self) -> list[str]:
        given, left = self.given, len(self.transposes)
        has = f"The model has {_transposes(given)}"
        if self.cancelled:
            return [
                f"{has}. The result has {left + len(self.cancelled):,}, of which the target "
                f"cancels {len(self.cancelled):,}. That leaves {left:,}."
            ]
        if not left:
            return [f"{has}, and optimizing leaves none." if given else f"{has}."]
        if left > given:
            change = f"Meeting the interface and limits asked for adds {left - given:,}"
        else:
            change = f"Optimizing removes {f'{given - left:,}' if given > left else 'none'}"
        moved = human_bytes(sum(each.bytes for each in self.transposes))
        nominal = " at nominal sizes" * self.nominal_sizes
        return [
            f"{has}. {change} and leaves {left:,}, moving {moved}{nominal}.",
            "No combination of the layouts tried has fewer; other flags or tools may do better."
            if self.proven
            else "That is not proven to be the least even among the layouts tried.",
        ]

    def __str__(self) -> str:
        lines = self.verdict()
        for number, group in enumerate(self.groups, 1):
            lines += ["", *_describe(number, group)]
        if self.trials:
            width = max(len(f"{trial.transposes:,}") for trial in self.trials)
            lines += ["", "Tried, with the Transposes that each run left:"]
            lines += [f"  {trial.transposes:{width},}  {trial.flags}" for trial in self.trials]
        if self.near_misses:
            lines += ["", *map(str, self.near_misses)]
        for each in self.target.off_accelerator if self.target else ():
            lines.append(f"off the accelerator: {each.op} {each.node!r}: {each.reason}")
        lines += [f"hint: {hint}" for hint in self.hints]
        lines += [f"warning: {warning}" for warning in self.warnings]
        return "\n".join(map(printable, lines))


def _transposes(count: int) -> str:
    return f"{count:,} Transpose{'s' * (count != 1)}" if count else "no Transposes"


def _describe(number: int, group: list[Remaining]) -> Iterator[str]:
    first, alone = group[0], len(group) == 1
    perm = f", perm {shape_text(first.perm)}" if first.perm else ""
    size = human_bytes(sum(each.bytes for each in group))
    if alone:
        yield f"{number}. Transpose {_located(first)}{perm}, {size}"
        yield f"   shape  {first.move}"
    else:
        yield f"{number}. {len(group):,} alike Transposes{perm}, {size} in all"
    for label, blocker in (("from", first.before), ("to", first.after)):
        yield f"   {label:7}{blocker if alone else blocker.cause}"
    if first.note:
        yield f"   note   {first.note}"
    for index, line in enumerate(first.advice()):
        yield f"   {'or' if index else 'fix':7}{line}"
    for each in () if alone else group:
        yield f"   - {human_bytes(each.bytes)}  {each.move}  {_located(each)}"
        yield f"     from {each.before.name!r} to {each.after.name!r}"


def _located(transpose: Remaining) -> str:
    return repr(transpose.name) + (f" in {transpose.scope}" if transpose.scope else "")

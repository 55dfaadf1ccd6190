"""Holds an explanation as plain data, which can be printed and serialized."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from layoutopt.interface.declarations import DeclaredShape
from layoutopt.report import TargetReport, size_notes
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import human_bytes, printable, shape_text, some_of

_SCREEN = 24
"""The entries of a short text take about this many lines."""
_MOST_NOTES = 3


@dataclass(frozen=True)
class Blocker:
    """A layer or tensor that holds one side of a Transpose to its layout."""

    kind: str
    """This is ``"layer"``, ``"input"``, ``"output"``, ``"weight"`` or ``"tensor"``."""
    name: str
    op: str | None
    """This is the op type of a layer, and None for any other kind."""
    reason: str

    @property
    def cause(self) -> str:
        """This text leaves out the name, so it is the same for blockers that are alike."""
        return f"{self.op or self.kind}: {self.reason}"

    def __str__(self) -> str:
        return f"{self.op or self.kind} {self.name!r}: {self.reason}"


@dataclass(frozen=True)
class Trial:
    """One more run of the pass, with `flags` on top of those that were given."""

    flags: str
    transposes: int
    """It left this many, or with a target, that is expected to execute this many."""
    bytes_transposed: int = 0
    expected_time: float | None = None
    """Its time as a share of that without `flags`, as a calibrated target estimates it."""
    pays: bool = False
    """It is offered as a fix, since it lowers the target's cost, or else the count or the bytes."""
    premise: str = ""
    """It is right only if this holds, which only you can know."""

    def __str__(self) -> str:
        left = f"{_transposes(self.transposes)} left"
        gain = f"{left}, moving {human_bytes(self.bytes_transposed)}" if self.transposes else left
        if self.expected_time is not None:
            gain = f"an estimated {self.expected_time:.1%} of the cost, with {gain}"
        return f"{self.flags}: {gain}" + (f", if {self.premise}" if self.premise else "")


@dataclass(frozen=True)
class Remaining:
    """A Transpose of the optimized model."""

    name: str
    scope: str | None
    """This names the body or function that holds it, and is None in the main graph."""
    shape: DeclaredShape | None
    """This is the shape of its input."""
    perm: tuple[int, ...] | None
    bytes: int
    before: Blocker
    after: Blocker
    note: str | None = None
    """This says what else keeps it there, if the two blockers are not the whole cause."""
    fixes: tuple[str, ...] = ()
    """These are the flags of each trial that removed it and put no other in its place."""
    premises: dict[str, str] = field(default_factory=dict)
    """For the flags of a fix, this says what must hold for them to be right."""
    partial_fixes: tuple[Trial, ...] = ()
    """These trials removed it with others, and put fewer or smaller ones in their place."""

    @property
    def move(self) -> str:
        """This text gives its shape before and after."""
        if self.shape is None or self.perm is None or len(self.shape) != len(self.perm):
            return "shape not known"
        return f"{shape_text(self.shape)} -> {shape_text(self.shape[axis] for axis in self.perm)}"

    def advice(self) -> list[str]:
        """Gives a line for each way to remove it, or one line that says there is none."""
        lines = {flags: flags for flags in self.fixes}
        lines |= {fix.flags: f"{fix.flags}, in part" for fix in self.partial_fixes}
        for flags, premise in self.premises.items():
            lines[flags] += f", if {premise}"
        return [*lines.values()] or ["nothing that was tried removes it with a gain"]


@dataclass(frozen=True)
class NearMisses:
    """The places that look like one pattern, and that were not replaced for one reason."""

    kind: str | None
    """This is the kind of rewrite, or None for a pattern that needs no flag."""
    op: str
    reason: str
    nodes: tuple[str, ...]
    """These name a node of the type `op` at each place, in the model as it was given."""

    def __str__(self) -> str:
        what = f"{self.kind} at {self.op}" if self.kind else self.op
        return f"not rewritten: {what} {some_of(self.nodes, 1)}: {self.reason}"


@dataclass(frozen=True)
class Explanation(Serializable):
    """Says why each Transpose is left, and what would remove it. `explain` makes it."""

    given: int
    """The model had this many Transposes as it was given."""
    transposes: tuple[Remaining, ...]
    """Optimizing leaves these Transposes. The largest comes first."""
    proven: bool
    nominal_sizes: bool = False
    trials: tuple[Trial, ...] = ()
    warnings: tuple[str, ...] = ()
    cancelled: tuple[str, ...] = ()
    """The target cancels these Transposes of the result. They are not among `transposes`."""
    target: TargetReport | None = None
    hints: tuple[str, ...] = ()
    """These say what would spare the target the Transposes that it adds by itself."""
    near_misses: tuple[NearMisses, ...] = ()
    """These say why patterns were not replaced, for each rewrite that some run could use."""
    typical_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Nominal bytes are counted at these shapes of the dynamic inputs."""
    guessed: int = 0
    """The sizes of this many Transposes depend on the data."""

    @property
    def groups(self) -> list[list[Remaining]]:
        """The Transposes of a group share a perm, a cause and their fixes. The largest is first."""
        groups: dict[object, list[Remaining]] = {}
        for each in self.transposes:
            key = each.perm, each.before.cause, each.after.cause, each.note, *each.advice()
            groups.setdefault(key, []).append(each)
        return list(groups.values())

    def to_dict(self) -> dict[str, Any]:
        """Returns what ``--json`` prints, as Python data. Each Transpose also has its `group`."""
        data = super().to_dict()
        numbers = {id(each): index for index, group in enumerate(self.groups) for each in group}
        for each, entry in zip(self.transposes, data["transposes"]):
            entry["group"] = numbers[id(each)]
        return data

    def verdict(self) -> list[str]:
        """Says how many Transposes go and stay, and whether fewer could."""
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
        nominal = " at nominal sizes" if self.nominal_sizes else ""
        return [
            f"{has}. {change} and leaves {left:,}, moving {moved}{nominal}.",
            "No combination of the layouts tried has fewer; other flags or tools may do better."
            if self.proven
            else "That is not proven to be the least even among the layouts tried.",
        ]

    def text(self, in_full: bool = False) -> str:
        """Fits on a screen, unless it is to name every Transpose, trial and near miss `in_full`."""
        lines, groups = self.verdict(), self.groups
        if self.transposes and not self.target:
            lines += ["", "For speed, name your runtime: 'layoutopt targets' lists each --target."]
        for title, pays in (
            ("Each of these fixes was tried:", True),
            ("These did not pay:", False),
        ):
            if (tried := [x for x in self.trials if x.pays == pays]) and (pays or in_full):
                lines += ["", title, *(f"  {trial}" for trial in tried)]
        for number, group in enumerate(groups):
            if len(lines) > _SCREEN and not in_full:
                rest = sum(map(len, groups[number:]))
                lines += ["", f"And {_transposes(rest)} more; --all lists everything."]
                break
            lines += ["", *_describe(number + 1, group, in_full)]
        misses = sorted(self.near_misses, key=lambda each: -len(each.nodes))
        notes = [*map(str, misses[: None if in_full else _MOST_NOTES])]
        notes += size_notes(self.typical_shapes, self.guessed) if groups else ()
        notes += self.target.notes() if self.target else ()
        notes += [f"hint: {hint}" for hint in self.hints]
        notes += [f"warning: {warning}" for warning in self.warnings]
        return "\n".join(map(printable, [*lines, "", *notes] if notes else lines))

    def __str__(self) -> str:
        return self.text()


def _transposes(count: int) -> str:
    return f"{count:,} Transpose{'s' * (count != 1)}" if count else "no Transposes"


def _describe(number: int, group: list[Remaining], in_full: bool) -> Iterator[str]:
    first, *others = group
    perm = f", perm {shape_text(first.perm)}" if first.perm else ""
    size = human_bytes(sum(each.bytes for each in group))
    alike = f" and {len(others):,} alike" if others else ""
    yield f"{number}. Transpose {_located(first)}{alike}{perm}, {size}"
    yield f"   shape  {first.move}"
    yield f"   from   {first.before}"
    yield f"   to     {first.after}"
    if first.note:
        yield f"   note   {first.note}"
    for index, line in enumerate(first.advice()):
        yield f"   {'or' if index else 'fix':7}{line}"
    for each in others if in_full else ():
        yield f"   - {human_bytes(each.bytes)}  {each.move}  {_located(each)}"
        yield f"     from {each.before.name!r} to {each.after.name!r}"


def _located(transpose: Remaining) -> str:
    return repr(transpose.name) + (f" in {transpose.scope}" if transpose.scope else "")

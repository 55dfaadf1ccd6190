"""Holds an explanation as plain data, which can be printed and serialized."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from layoutopt.interface.declarations import DeclaredShape
from layoutopt.report import TargetReport
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import human_bytes, printable, shape_text, some_of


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
    shared_dims: tuple[str, ...] = ()
    """The inputs must agree in the dims of these names, if a fix has ``--no-distinct-dims``."""
    partial_fixes: tuple[Trial, ...] = ()
    """These trials removed it together with others, and put fewer new ones in their place."""

    @property
    def move(self) -> str:
        """This text gives its shape before and after."""
        if self.shape is None or self.perm is None or len(self.shape) != len(self.perm):
            return "shape not known"
        return f"{shape_text(self.shape)} -> {shape_text(self.shape[axis] for axis in self.perm)}"

    def advice(self) -> list[str]:
        """Gives a line for each way to remove it, or one line that says there is none."""
        premises = {
            "--elementwise": "that op works element by element",
            "--no-distinct-dims": f"the dims named {some_of(self.shared_dims)} are always equal",
        }
        lines = []
        gains = dict.fromkeys(self.fixes, "")
        for fix in self.partial_fixes:
            gains[fix.flags] = f", which brings in others but leaves only {fix.transposes:,} in all"
        for flags, gain in gains.items():
            needed = " and ".join(premises[flag] for flag in premises if flag in flags.split())
            lines.append(f"{flags}{gain}, if {needed}" if needed else flags + gain)
        return lines or ["nothing that was tried removes it"]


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

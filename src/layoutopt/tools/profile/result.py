"""What `profile` measured, as plain data that prints and serializes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from layoutopt.report import Measured
from layoutopt.tools.tables import Table, as_text
from layoutopt.util.serializing import Serializable
from layoutopt.util.text import human_bytes, inputs_text, some_of

_SMALL_SHARE = 0.05
_MOVES_SHOWN = 5


@dataclass(frozen=True)
class Move:
    """A layout kernel: a Transpose, or one of the runtime's own reorders."""

    op: str
    kernel: str
    node: str | None
    """The node of the model that it stands for or serves, if its name tells."""
    bytes: int | None
    share: float | None
    """Its share of the time of all kernels."""
    advice: tuple[str, ...] = ()
    """`explain`'s reason and fix, if it is a Transpose of the model."""

    def __str__(self) -> str:
        share = None if self.share is None else f"{self.share:.1%} of the time"
        what = f"{self.op} at {self.node!r}" if self.node else f"the runtime's own {self.op}"
        size = human_bytes(self.bytes) if self.bytes else None
        return ", ".join(filter(None, (what, share, size)))


@dataclass(frozen=True)
class Profile(Serializable):
    """What a runtime executes for a model. A figure is None if the runtime cannot tell it."""

    model: str
    runtime: str
    version: str
    target: str
    """The one that plans for this runtime."""
    input_shapes: dict[str, tuple[int, ...]]
    error: str | None = None
    """Why the runtime did not take this model, if it took the other."""
    warning: str | None = None
    """Why the runtime could not list its kernels, if it could still time the model."""
    milliseconds: float | None = None
    """The median time of one run."""
    layout_share: float | None = None
    """The share of the kernels' time, from 0 to 1, that goes to the `moves`."""
    shuffle_share: float = 0
    """The further share of kernels that shuffle channels, which OpenVINO makes of Transposes."""
    executed_transposes: int | None = None
    reorders: int | None = None
    cpu_ops: int | None = None
    """How many ops left the accelerator."""
    partitions: int | None = None
    off_accelerator: dict[str, int] = field(default_factory=dict)
    """Counts those ops by their type, or else the reasons that the runtime gave."""
    estimates: dict[str, int] = field(default_factory=dict)
    """A compiler's ``traffic_bytes``, the ``layout_bytes`` among them, and what else it gives."""
    moves: tuple[Move, ...] = ()
    """The costliest comes first."""
    node_milliseconds: dict[str, float] = field(default_factory=dict)
    """The time of the kernels that could be traced to a node, by the node's name."""
    other: Profile | None = None
    """The second model's profile."""
    time_ratio: float | None = None
    """The second model's time over this one's, as the median of runs that were made in turn."""

    def counts(self) -> Measured | None:
        """The Transposes that both models execute, if the second one's are known."""
        after = self.other.executed_transposes if self.other else None
        return None if after is None else Measured(self.runtime, self.executed_transposes, after)

    def table(self) -> Table:
        """A column for each model, and a row for each figure that the runtime tells."""
        sides = [self, self.other] if self.other else [self]
        columns, names = [dict(each._figures()) for each in sides], [each.model for each in sides]
        labels = dict.fromkeys(label for each in columns for label in each)
        rows = [(label, *(each.get(label, "-") for each in columns)) for label in labels]
        return Table((f"in {self.runtime} {self.version}", *names), rows, names)

    def _figures(self) -> Iterator[tuple[str, str]]:
        for label, figure, form in (
            ("Time", self.milliseconds, "{:,.2f} ms"),
            ("Share of layout kernels", self.layout_share, "{:.1%}"),
            ("Share of channel shuffles", self.shuffle_share or None, "{:.1%}"),
            ("Transposes executed", self.executed_transposes, "{:,}"),
            ("Reorders of its own", self.reorders, "{:,}"),
            ("Ops on the CPU", self.cpu_ops, "{:,}"),
            ("Partitions", self.partitions, "{:,}"),
        ):
            if figure is not None:
                yield label, form.format(figure)
        if self.estimates:
            yield "Traffic (estimate)", human_bytes(self.estimates["traffic_bytes"])
            yield "Layout traffic (estimate)", human_bytes(self.estimates["layout_bytes"])
        elif self.reorders is not None and None not in (sizes := [m.bytes for m in self.moves]):
            yield "Bytes moved", human_bytes(sum(filter(None, sizes)))

    def notes(self) -> list[str]:
        """The lines that follow the table. They end with the verdict."""
        lines, last = [f"inputs: {inputs_text(self.input_shapes)}"], self.other or self
        if last.moves:
            lines.append(f"the costliest moves in {last.model}:")
        for move in last.moves[:_MOVES_SHOWN]:
            lines += [f"  {move}", *(f"    {line}" for line in move.advice)]
        return lines + self.verdict()

    def verdict(self) -> list[str]:
        """Says what left the accelerator, and what there is to gain or what was gained."""
        last = self.other or self
        problems = {each.model: each.error or each.warning for each in (self, last)}
        lines = [f"{model}: {problem}" for model, problem in problems.items() if problem]
        if last.off_accelerator:
            lines.append(f"off the accelerator in {last.model}: {some_of(last.off_accelerator, 8)}")
        return lines + list(self._gain(self.other) if self.other else self._prospect())

    def _gain(self, other: Profile) -> Iterator[str]:
        old, new = (each.estimates.get("traffic_bytes") for each in (self, other))
        if self.time_ratio:
            yield f"{other.model} takes {self.time_ratio:.2f} times as long as {self.model}"
        elif old and new:
            yield f"{other.model} has {new / old:.2f} times the estimated traffic of {self.model}"

    def _prospect(self) -> Iterator[str]:
        share, what, attempt = self.layout_share, "the time", f"--target {self.target}"
        if traffic := self.estimates.get("traffic_bytes"):
            share, what = self.estimates["layout_bytes"] / traffic, "the estimated traffic"
        if share is None:
            yield f"{self.runtime} times no kernels; optimize with {attempt}, and compare the two"
            return
        share += self.shuffle_share
        pays = share > _SMALL_SHARE or self.cpu_ops
        yield (
            f"removing all layout kernels would save at most {math.ceil(100 * share)}% of {what}: "
            + (f"worth a try with {attempt}" if pays else "not worth it")
        )

    def __str__(self) -> str:
        return as_text([self.table()], self.notes())

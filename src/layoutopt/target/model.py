"""A target: the table that the cost model reads. docs/targets.md describes each key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

FORBIDDEN = math.inf


@dataclass(frozen=True)
class Refusal:
    """Describes nodes that an accelerator refuses. Every field that is set must hold."""

    op: str = ""
    rank: int = 0
    """A tensor that it reads or writes at run time has this rank, or a higher one."""
    perm: tuple[int, ...] = ()
    axes: tuple[int, ...] | None = None
    """It works along an axis other than these."""
    constant: int | None = None
    """This input is a constant."""
    variable: int | None = None
    """This input is not a constant."""
    when: str = ""
    """One of `limits.CONDITIONS`."""
    wrong: bool = False
    """The accelerator takes such a node, and gives wrong numbers."""

    def as_table(self) -> dict[str, object]:
        """The fields that are set, as a target file holds them."""
        given = {key: item for key, item in vars(self).items() if item != getattr(Refusal, key)}
        return {key: list(item) if isinstance(item, tuple) else item for key, item in given.items()}


@dataclass(frozen=True)
class Target:
    name: str = ""
    description: str = ""
    measured_with: str = ""
    consumer: str = ""
    """The runtime or compiler that it stands for, if it is one."""
    objective: str = "count"
    """``"count"`` for the fewest Transposes, ``"count-first"`` for the same even where a trait is
    priced higher, as under ``--rewrite-ops``, or ``"cost"`` for the least by `rates`."""
    kernel_layout: str = "channels-first"
    """``"channels-first"``, ``"channels-last"`` or ``"blocked"``."""
    kernel_ops: tuple[str, ...] = ()
    """The ops that the consumer turns to that layout, cancelling the Transposes beside them."""
    kernel_ranks: tuple[int, ...] = (3, 4, 5)
    kernel_channels: int = 1
    """It turns them only at these ranks, and if their channels are a multiple of this."""
    pushes_through: tuple[str, ...] = ()
    """The ops through which the consumer pushes Transposes by itself, or ``"elementwise"``."""
    max_rank: int | None = None
    rewrites: tuple[str, ...] = ()
    absorbs: tuple[str, ...] = ()
    workarounds: tuple[str, ...] = ()
    mishandles: tuple[str, ...] = ()
    """The traits on which the consumer fails or gives wrong numbers. They are forbidden."""
    refuses: tuple[Refusal, ...] = ()
    tile: tuple[int, ...] = ()
    """The consumer pads the last axes of every tensor to multiples of these."""
    unit: str = "time"
    """What the rates add up to, such as a compiler's ``"traffic"``."""
    margin: float = 0
    """The share by which a cost may be wrong. A change must gain more than that."""
    rates: Mapping[str, float] = field(default_factory=lambda: {"transpose_byte": 1.0})
    """The cost of one unit of each feature that `target.features` measures."""
    traits: Mapping[str, float] = field(default_factory=dict)
    """The price of each trait, in Transposes of the same data."""
    drawbacks: Mapping[str, int] = field(default_factory=dict)
    """How much each trait counts against a plan, among plans of equal cost."""

    @property
    def turned_ops(self) -> tuple[str, ...]:
        return self.kernel_ops if self.kernel_layout != "channels-first" else ()

    @property
    def is_blocked(self) -> bool:
        return self.kernel_layout == "blocked"

    @property
    def exits_as_tokens(self) -> bool:
        """Whether the cheapest way from its blocks to channels last is a Reshape and a swap."""
        is_dear = bool(self.rates.get("image_exit_byte"))
        return self.is_blocked and is_dear and "pixel-merge" in self.pushes_through

    @property
    def pushes_transposes(self) -> bool:
        return bool(self.pushes_through) and not self.is_blocked

    @cached_property
    def refused_perms(self) -> tuple[tuple[int, ...], ...]:
        return tuple(each.perm for each in self.refuses if each.perm)

    @cached_property
    def axes(self) -> dict[str, tuple[int, ...]]:
        """For an op type, the axes that it may work along."""
        return {each.op: each.axes for each in self.refuses if each.axes is not None}

    def price(self, trait: str) -> float:
        return FORBIDDEN if trait in self.mishandles else self.traits.get(trait, 0)

    def forbids(self, trait: str) -> bool:
        return self.price(trait) == FORBIDDEN

"""A target: the table that the cost model reads. docs/targets.md describes each key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

FORBIDDEN = math.inf


@dataclass(frozen=True)
class Rates:
    """What layout work costs, in bytes of a Transpose."""

    transpose: float = 0
    """For each Transpose, on top of its bytes."""
    reshape: float = 0
    reshape_byte: float = 0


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
    kernel_ops: tuple[str, ...] = ()
    """The ops that a channels-last consumer turns, cancelling the Transposes beside them."""
    pushes_through: tuple[str, ...] = ()
    """The ops through which the consumer pushes Transposes by itself, or ``"elementwise"``."""
    max_rank: int | None = None
    rewrites: tuple[str, ...] = ()
    absorbs: tuple[str, ...] = ()
    workarounds: tuple[str, ...] = ()
    mishandles: tuple[str, ...] = ()
    """The traits on which the consumer fails or gives wrong numbers. They are forbidden."""
    cpu_ops: tuple[str, ...] = ()
    cpu_perms: tuple[tuple[int, ...], ...] = ()
    rates: Rates = Rates()
    traits: Mapping[str, float] = field(default_factory=dict)
    """The price of each trait, in Transposes of the same data."""
    drawbacks: Mapping[str, int] = field(default_factory=dict)
    """How much each trait counts against a plan, among plans of equal cost."""
    axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For an op type, the axes that it may work along."""

    @property
    def turned_ops(self) -> tuple[str, ...]:
        return self.kernel_ops if self.kernel_layout == "channels-last" else ()

    def price(self, trait: str) -> float:
        return FORBIDDEN if trait in self.mishandles else self.traits.get(trait, 0)

    def forbids(self, trait: str) -> bool:
        return self.price(trait) == FORBIDDEN

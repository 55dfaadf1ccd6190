"""A layer whose layout can be chosen, and its domain: the candidates that it chooses among."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from layoutopt.ir.model import Node, Value
from layoutopt.ir.orders import Layout, Order, compose
from layoutopt.plan.price import Price
from layoutopt.plan.strip import Reader, Slot, Source
from layoutopt.rules.rule import Candidate, Rule
from layoutopt.target.kernels import turned

MAX_CANDIDATES, MAX_RATED_CANDIDATES = 32, 16
"""The most candidates that a layer holds, and the most where each takes longer because its work
is priced. Those of lowest rank and nearest origin come first."""

_MAX_SHAPES = 3  # per layer, for one order: other shapes can save only Reshapes

Layouts = tuple[Layout, ...]


@dataclass(eq=False, slots=True)
class Port:
    """One operand of a layer."""

    value: Value
    source: Source | None
    """None if the contents are known, so that every layout is free."""
    reader: Reader | None = None
    """None if the layer writes it."""
    position: int = 0

    @property
    def slot(self) -> Slot | None:
        return None if self.reader is None else (self.reader, self.position)


class Priced(NamedTuple):
    """A candidate, with what the target makes of it."""

    candidate: Candidate
    price: Price
    turned_ports: tuple[int, ...] = ()
    """The ports that the consumer holds channels last, whatever layout the file gives them."""


@dataclass(eq=False, slots=True)
class Domain:
    """The candidates of a layer. The first is the layer as it stands.

    Layers that have one rule and look alike share a domain, which is then copied to be added to.
    """

    views: tuple[Order, ...]
    """For each port, the order in which it sees the elements of its source."""
    constant: tuple[bool, ...]
    sees_all: tuple[bool, ...]
    """For each port, whether it has as many axes of real size as any other."""
    is_blocked: bool
    """Whether the consumer holds the ports that it turns in blocks."""
    entries: list[Priced] = field(default_factory=list)
    layouts: list[Layouts] = field(default_factory=list)
    """For each entry, the layout in which each port is held, relative to its source."""
    _orders: list[Layouts] = field(default_factory=list)
    _by_port: list[Layouts] | None = None

    @classmethod
    def of(
        cls, own: Priced, views: tuple[Order, ...], constant: tuple[bool, ...], is_blocked: bool
    ) -> Domain:
        ranks = [len(each.shape) - each.shape.count(1) for each in own.candidate.layouts]
        most = max(ranks)
        domain = cls(views, constant, tuple([rank == most for rank in ranks]), is_blocked)
        if not domain.add(own):  # the view and the consumer's own Transpose do not compose
            domain.add(own._replace(turned_ports=()))
        return domain

    @property
    def own(self) -> Layouts:
        """The layouts that the ports have in the input model."""
        return self.entries[0].candidate.layouts

    def copy(self) -> Domain:
        lists = self.entries.copy(), self.layouts.copy(), self._orders.copy()
        return Domain(self.views, self.constant, self.sees_all, self.is_blocked, *lists)

    def add(self, entry: Priced) -> bool:
        """Holds a candidate, unless it cannot be reached or its layouts are known more cheaply."""
        layouts = held(self.views, entry.candidate.layouts, entry.turned_ports, self.is_blocked)
        if layouts is None:
            return False
        if layouts in self.layouts:
            index = self.layouts.index(layouts)
            if index and entry.price.rank < self.entries[index].price.rank:
                self.entries[index] = entry
            if (
                index
                or entry.price.rank >= self.entries[0].price.rank
                or layouts in self.layouts[1:]
            ):
                return False
        orders = _without_shapes(layouts)
        if len(self.entries) >= MAX_CANDIDATES or self._orders.count(orders) >= _MAX_SHAPES:
            return False
        self.entries.append(entry)
        self.layouts.append(layouts)
        self._orders.append(orders)
        self._by_port = None
        return True

    def at(self, port: int) -> Layouts:
        """The layout of one port under each candidate."""
        if self._by_port is None:
            self._by_port = [*map(_shared, zip(*self.layouts))]
        return self._by_port[port]

    def varies(self, port: int) -> bool:
        layouts = self.at(port)
        return layouts.count(layouts[0]) < len(layouts)


@dataclass(eq=False, slots=True)
class Layer:
    """A node, a link between scopes or a weight whose layout can be chosen."""

    node: Node | None
    """The node that a candidate's recipe replaces, if there is one."""
    ports: tuple[Port, ...]
    rule: Rule
    domain: Domain
    runs: int = 1


End = tuple[Layer, int]
"""A layer and one of its ports."""

_cached = lru_cache(maxsize=1 << 12)


@_cached
def _shared(layouts: Layouts) -> Layouts:
    """One tuple for all that are equal."""
    return layouts


@_cached
def _without_shapes(layouts: Layouts) -> Layouts:
    return tuple([Layout(each.order, (), each.is_blocked) for each in layouts])


@_cached
def held(
    views: tuple[Order, ...],
    layouts: Layouts,
    turns: tuple[int, ...] = (),
    is_blocked: bool = False,
) -> Layouts | None:
    """The layouts of a layer's ports relative to their sources, with those in `turns` turned."""
    if not any(views) and not turns:
        return layouts
    relative = []
    for port, (view, layout) in enumerate(zip(views, layouts)):
        order = compose(view, layout.order)
        found = None if order is None else Layout(order, layout.shape)
        if found is None or (port in turns and (found := turned(found, is_blocked)) is None):
            return None
        relative.append(found)
    return tuple(relative)

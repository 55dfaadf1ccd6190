"""A layer whose layout can be chosen, and the menu of its choices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.orders import Layout, Order, compose
from layoutopt.plan.strip import Reader, Slot, Source
from layoutopt.rules.choices import Choice, Recipe, Rule

MAX_CHOICES = 32
"""The most candidates that a layer holds. Those of lowest rank and nearest origin come first."""

_MAX_SHAPES = 3  # per layer, for one order: other shapes can save only Reshapes

Layouts = tuple[Layout, ...]

PortKind = tuple[Layout, Order, bool]
"""A port's layout in the input model, its view of its source, and whether it holds a weight."""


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


@dataclass(eq=False, slots=True)
class Menu:
    """The choices of a layer. Choice 0 is the input's own.

    Layers that have one rule and look alike share a menu, which is then copied to be added to.
    """

    views: tuple[Order, ...]
    constant: tuple[bool, ...]
    sees_all: tuple[bool, ...]
    """For each port, whether it has as many axes of real size as any other."""
    choices: list[Choice]
    layouts: list[Layouts]
    """For each choice, the layout of each port relative to its source."""
    penalties: list[float]
    _orders: list[Layouts]
    """`layouts` with no shapes."""
    _by_port: list[Layouts] | None = None

    @classmethod
    def of(cls, ports: tuple[PortKind, ...]) -> Menu:
        own, views, constant, sees_all = _described(ports)
        menu = cls(views, constant, sees_all, [], [], [], [])
        menu.add(own, 0)
        return menu

    def copy(self) -> Menu:
        lists = self.choices.copy(), self.layouts.copy(), self.penalties.copy(), self._orders.copy()
        return Menu(self.views, self.constant, self.sees_all, *lists)

    def add(self, choice: Choice, penalty: float) -> None:
        """Holds a choice, unless it is known at no higher penalty or cannot be reached."""
        if (layouts := _through(self.views, choice.layouts)) is None:
            return
        if layouts in self.layouts:
            if penalty < self.penalties[index := self.layouts.index(layouts)]:
                self.choices[index], self.penalties[index] = choice, penalty
        elif len(self.choices) < MAX_CHOICES:
            orders = _without_shapes(layouts)
            if self._orders.count(orders) < _MAX_SHAPES:
                self.choices.append(choice)
                self.layouts.append(layouts)
                self.penalties.append(penalty)
                self._orders.append(orders)
                self._by_port = None

    def at(self, port: int) -> Layouts:
        """The layout of one port under each choice."""
        if self._by_port is None:
            self._by_port = [*map(_shared, zip(*self.layouts))]
        return self._by_port[port]

    def varies(self, port: int) -> bool:
        layouts = self.at(port)
        return layouts.count(layouts[0]) < len(layouts)


@dataclass(eq=False, slots=True)
class Layer:
    """A node, a link or a weight whose layout can be chosen."""

    node: Node | None
    """The node that a choice's recipe replaces, if there is one."""
    ports: tuple[Port, ...]
    rule: Rule
    menu: Menu

    @property
    def bytes(self) -> int:
        """The size of its result."""
        return nominal_bytes(self.ports[-1].value)


End = tuple[Layer, int]
"""A layer and one of its ports."""

_cached = lru_cache(maxsize=1 << 12)


@_cached
def _shared(layouts: Layouts) -> Layouts:
    """One tuple for all that are equal."""
    return layouts


@_cached
def _without_shapes(layouts: Layouts) -> Layouts:
    return tuple([Layout(each.order, ()) for each in layouts])


@_cached
def _described(
    ports: tuple[PortKind, ...],
) -> tuple[Choice, tuple[Order, ...], tuple[bool, ...], tuple[bool, ...]]:
    own, views, constant = zip(*ports)
    ranks = [len(each.shape) - each.shape.count(1) for each in own]
    most = max(ranks)
    return Choice(own, Recipe), views, constant, tuple([rank == most for rank in ranks])


@_cached
def _through(views: tuple[Order, ...], layouts: Layouts) -> Layouts | None:
    """The layouts of a layer's ports, relative to the sources that the ports see."""
    if not any(views):
        return layouts
    relative = []
    for view, layout in zip(views, layouts):
        if (order := compose(view, layout.order)) is None:
            return None
        relative.append(Layout(order, layout.shape))
    return tuple(relative)

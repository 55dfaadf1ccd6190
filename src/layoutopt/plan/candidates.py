"""Spreads candidate layouts from the Transposes outward, through the rules."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from layoutopt.ir.blame import blame
from layoutopt.ir.dims import Shape
from layoutopt.ir.dtypes import is_packed, nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown
from layoutopt.ir.orders import UNCHANGED, Layout, Order, between, compose, natural
from layoutopt.ops.custom import described
from layoutopt.ops.lookup import rule_for
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.plan.cost_model import FAULT, CostModel
from layoutopt.plan.limits import LayerLimits, merged
from layoutopt.plan.scopes import link_rule, scope_links
from layoutopt.plan.strip import LayerGraph, Slot, Source, is_known
from layoutopt.rules.choices import Choice, Context, Proposer, Recipe, Rule
from layoutopt.rules.letters import Signature
from layoutopt.rules.traits import Traits
from layoutopt.target.model import FORBIDDEN

MAX_CHOICES = 32
"""The most candidates that a layer holds. Those of lowest rank and nearest origin come first."""

_MAX_SHAPES = 3  # per layer, for one order: other shapes can save only Reshapes
_MANY_PORTS = 16
_MAX_LAYOUTS = 48  # per source


class Port(NamedTuple):
    """One operand of a layer. `slot` is None if the layer writes it."""

    value: Value
    slot: Slot | None
    source: Source | None
    """None if the contents are known, so that every layout is free."""
    view: Order


@dataclass(eq=False, slots=True)
class Layer:
    """A node, a link or a weight whose layout can be chosen. Choice 0 is the input's own."""

    node: Node | None
    """The node that a choice's recipe replaces, if there is one."""
    ports: list[Port]
    proposers: tuple[Proposer, ...]
    signature: Signature | None = None
    choices: list[Choice] = field(default_factory=list)
    layouts: list[tuple[Layout, ...]] = field(default_factory=list)
    """For each choice, the layout of each port relative to its source."""
    penalties: list[float] = field(default_factory=list)
    sees_all: tuple[bool, ...] = ()
    """For each port, whether it has as many axes of real size as any other."""
    constant: tuple[bool, ...] = ()
    views: tuple[Order, ...] = ()

    def __post_init__(self) -> None:
        seen = tuple([(natural(p.value), p.view, is_constant(p.value)) for p in self.ports])
        own, self.views, self.constant, self.sees_all = _by_kind(seen)
        self.add(own, 0)

    @property
    def bytes(self) -> int:
        """The size of its result."""
        return nominal_bytes(self.ports[-1].value)

    def varies(self, port: int) -> bool:
        own = self.layouts[0][port]
        for each in self.layouts[1:]:  # noqa: SIM110 (a generator takes three times as long)
            if each[port] != own:
                return True
        return False

    def add(self, choice: Choice, penalty: float) -> bool:
        """Holds a choice, unless it is known or cannot be reached. True if it is new."""
        last, alike = choice.layouts[-1].order, 0
        for index, held in enumerate(self.choices):
            if held.layouts[-1].order != last:
                continue
            if held.layouts == choice.layouts:
                if penalty < self.penalties[index]:
                    self.choices[index], self.penalties[index] = choice, penalty
                return False
            alike += [*map(_order_of, held.layouts)] == [*map(_order_of, choice.layouts)]
        if len(self.choices) >= MAX_CHOICES or alike >= _MAX_SHAPES:
            return False
        if (layouts := _through(self.views, choice.layouts)) is None:
            return False
        self.choices.append(choice)
        self.layouts.append(layouts)
        self.penalties.append(penalty)
        return True


_order_of = attrgetter("order")


@lru_cache(maxsize=1 << 12)
def _by_kind(
    ports: tuple[tuple[Layout, Order, bool], ...],
) -> tuple[Choice, tuple[Order, ...], tuple[bool, ...], tuple[bool, ...]]:
    """What layers whose ports look alike share: choice 0, `views`, `constant` and `sees_all`."""
    own, views, constant = zip(*ports)
    ranks = [len(each.shape) - each.shape.count(1) for each in own]
    most = max(ranks)
    return Choice(own, Recipe), views, constant, tuple([rank == most for rank in ranks])


@lru_cache(maxsize=1 << 12)
def _through(views: tuple[Order, ...], layouts: tuple[Layout, ...]) -> tuple[Layout, ...] | None:
    """The layouts of a layer's ports, relative to the sources that the ports see."""
    relative = []
    for view, layout in zip(views, layouts):
        if (order := compose(view, layout.order)) is None:
            return None
        relative.append(Layout(order, layout.shape))
    return tuple(relative)


End = tuple[Layer, int]
"""A layer and one of its ports."""


class Candidates:
    """The layers that candidates reach, each with its choices."""

    def __init__(self, stripped: LayerGraph) -> None:
        self.stripped = stripped
        self.context = Context(stripped.options.rewrites, stripped.max_rank)
        self.costs = CostModel(stripped.options)
        self.custom = described(stripped.options)
        self.readers: dict[Slot, End] = {}
        self.writers: dict[Value, End] = {}
        self.layers: list[Layer] = []
        self.reasons: dict[Node, str | None] = {}
        """For each node that was asked, why its layout is fixed; None if it has a rule."""
        self._ends: dict[Source, list[End]] = {}
        self._asked: set[object] = set()
        self._judged: dict[object, tuple[Traits, float]] = {}
        self.limits = LayerLimits(stripped)
        if stripped.unsettled or self.limits.applies:
            self._add_scope_links()
            self._spread()

    def ends(self, source: Source) -> list[End]:
        """The layers with a rule that write or read a source."""
        if source not in self._ends:
            value = source.value
            if value.weight:
                if value.weight.readable and not any(use.needs_name for use in source.uses):
                    self._add(None, [], [value], _STORED)
            elif value.producer:
                self._ask(value.producer)
            for use in source.uses:
                if isinstance(reader := use.slot[0], Node):
                    self._ask(reader)
            ends = [self.writers.get(value), *(self.readers.get(use.slot) for use in source.uses)]
            self._ends[source] = list(filter(None, ends))
        return self._ends[source]

    def _ask(self, node: Node) -> None:
        if node in self.reasons or node.bodies or node.callee:
            return
        self.reasons[node] = None
        try:
            if not self.stripped.may_change(node):
                raise Unknown("it is excluded")
            if self.limits.holds_group(node):
                raise Unknown("Qualcomm's compiler lowers such a quantized group only as it stands")
            rule = rule_for(node, self.context_of(node), self.custom)
            writes = [value for index in rule.outputs if (value := node.outputs[index])]
            if not all(map(self._writes_source, writes)):
                raise Unknown("its result is a constant")
        except Unknown as reason:
            self.reasons[node] = str(reason)
            return
        except Exception as error:
            raise blame(node, error) from error
        reads = [((node, i), value) for i in rule.inputs if (value := node.inputs[i])]
        self._add(node, reads, writes, rule)

    def context_of(self, node: Node) -> Context:
        data, weight = (self._dequantizer(node.input(index)) for index in (0, 1))
        if weight and OPS[node.op].mult_adds and is_constant(node.input(1)):
            codes = weight.input(0)
            blocked = weight.attribute("block_size") or (codes and is_packed(codes.dtype))
            return self.context.with_integer_weight(keeps_op=bool(blocked) or not data)
        return self.context.quantized() if data else self.context

    def _dequantizer(self, value: Value | None) -> Node | None:
        alias = self.stripped.aliases.get(value) if value else None
        writer = alias.source.value.producer if alias else None
        return writer if writer and OPS[writer.op].dequantizes else None

    def _writes_source(self, value: Value) -> bool:
        alias = self.stripped.aliases.get(value)
        return alias is not None and alias.source.value is value and not is_known(value)

    def _add_scope_links(self) -> None:
        for link in scope_links(self.stripped.model):
            writes = list(filter(None, link.writes))
            if all(map(self.stripped.may_change, link.nodes)):
                try:
                    rule = link_rule(link, self.context)
                except Unknown:
                    continue
                if all(map(self._writes_source, writes)):
                    reads = [(slot, value) for slot, value in link.reads if value]
                    self._add(None, reads, writes, rule)

    def _add(
        self,
        node: Node | None,
        reads: Sequence[tuple[Slot, Value]],
        writes: list[Value],
        rule: Rule,
    ) -> None:
        ports, aliases = [], self.stripped.aliases
        for slot, value in reads:
            alias = aliases.get(value)
            source, view = (alias.source, alias.order) if alias else (None, UNCHANGED)
            ports.append(Port(value, slot, source, view))
        ports += [Port(value, None, aliases[value].source, UNCHANGED) for value in writes]
        layer = Layer(node, ports, rule.proposers, rule.signature)
        layer.penalties[0] = FAULT * self.limits.faults(
            node, rule.signature, layer.choices[0].layouts
        )
        self.layers.append(layer)
        for index, port in enumerate(ports):
            if port.slot:
                self.readers[port.slot] = layer, index
            else:
                self.writers[port.value] = layer, index

    def _spread(self) -> None:
        """Each layout that one end of a source can have is proposed to its other ends.

        An operand that lacks some of a layer's axes can only guess where those go, and a wrong
        guess would spread too. So it speaks last, and only if no choice suits it by then.

        A layer holds a bounded number of choices, and a source of layouts, so this ends.
        """
        queue: list[tuple[int, int, Source, Layout]] = []
        seen: dict[Source, set[Layout]] = defaultdict(set)
        postponed: deque[tuple[Layer, int, Layout]] = deque()
        arrival = count()

        def offer(source: Source, layout: Layout) -> None:
            known = seen[source]
            if layout not in known and len(known) < _MAX_LAYOUTS:
                known.add(layout)
                heapq.heappush(queue, (max(len(layout.order), 4), next(arrival), source, layout))

        def propose(layer: Layer, index: int, layout: Layout) -> None:
            for added in self._propose(layer, index, layout):
                for port, each, own in zip(layer.ports, added, layer.layouts[0]):
                    if port.source and each != own:
                        offer(port.source, each)

        for source in self.stripped.unsettled:
            layouts = dict.fromkeys([natural(source.value), *(use.layout for use in source.uses)])
            for layout in layouts if len(layouts) > 1 else ():
                offer(source, layout)
        for node in self.stripped.model.nodes() if self.limits.applies else ():
            for layer, index, layout in self._remedies(node):
                propose(layer, index, layout)
        while queue or postponed:
            if queue:
                *_, source, layout = heapq.heappop(queue)
                for layer, index in self.ends(source):
                    if layer.sees_all[index]:
                        propose(layer, index, layout)
                    else:
                        postponed.append((layer, index, layout))
            else:
                layer, index, layout = postponed.popleft()
                if all(each[index].order != layout.order for each in layer.layouts):
                    propose(layer, index, layout)

    def _remedies(self, node: Node) -> Iterator[tuple[Layer, int, Layout]]:
        """Layouts, relative to the source, that may bring a node within the target's limits."""
        ranks = [len(value.shape or ()) for value in (*node.inputs, *node.outputs) if value]
        if node.op not in self.limits.axes and max(ranks, default=0) <= (
            self.limits.max_rank or 99
        ):
            return
        if node in self.stripped.layers and not OPS[node.op].structural:
            self._ask(node)
        end = next(filter(None, map(self.writers.get, filter(None, node.outputs))), None)
        if end and (layer := end[0]).penalties[0] and layer.signature:
            index = max(
                range(len(layer.ports)),
                key=lambda i: (len(layer.layouts[0][i].shape), layer.sees_all[i]),
            )
            for order, shape in self.limits.remedies(node, layer.signature, index):
                if (order_there := compose(layer.ports[index].view, order)) is not None:
                    yield layer, index, Layout(order_there, shape)

    def _propose(self, layer: Layer, index: int, layout: Layout) -> Iterator[tuple[Layout, ...]]:
        """Gives `layer` the choices that suit `layout` at one port, and yields the new ones."""
        if layout == layer.layouts[0][index] or len(layer.choices) >= MAX_CHOICES:
            return
        order, own = between(layer.ports[index].view, layout.order), layer.choices[0].layouts[index]
        if order is None or (not order and _is_idle(layer, own.shape, layout.shape)):
            return
        if len(layer.ports) > _MANY_PORTS and layer.signature:
            # An answer takes time for every port, so ports that would get the same do not ask.
            question = layer, layer.signature.operands[index], order, layout.shape
            if question in self._asked or any(each[index] == layout for each in layer.layouts):
                return
            self._asked.add(question)
        try:
            for choice in self._offers(layer, index, Layout(order, layout.shape)):
                if self._admit(layer, choice):
                    yield layer.layouts[-1]
        except Exception as error:
            raise blame(layer.node, error) if layer.node else error from error

    def _offers(self, layer: Layer, index: int, layout: Layout) -> Iterator[Choice]:
        """What the rule has for `layout`. If the target forbids that, axes are merged."""
        for proposer in layer.proposers:
            for choice in proposer(index, layout):
                yield choice
                ranks = [len(each.shape) for each in choice.layouts]
                forbidden = bool(choice.traits) and self.costs.penalty(choice.traits) == FORBIDDEN
                rank = min(self.limits.wanted_rank, max(ranks) - forbidden)
                if 3 <= rank < max(ranks) and layer.signature:
                    port = index if ranks[index] == max(ranks) else ranks.index(max(ranks))
                    for lower in merged(choice.layouts[port], rank):
                        yield from proposer(port, lower)

    def _admit(self, layer: Layer, choice: Choice) -> bool:
        """Layers that look alike get the same offers, so each offer is judged once."""
        own = layer.choices[0].layouts
        offer = own, choice.layouts, choice.traits, layer.node and layer.constant
        if (judged := self._judged.get(offer)) is None:
            judged = self._judged[offer] = self._judge(layer, choice)
        traits, penalty = judged
        if penalty == FORBIDDEN:
            return False
        if traits != choice.traits:
            choice = Choice(choice.layouts, choice.recipe, traits)
        faults = FAULT * self.limits.faults(layer.node, layer.signature, choice.layouts)
        return faults <= layer.penalties[0] and layer.add(choice, penalty + faults)

    def _judge(self, layer: Layer, choice: Choice) -> tuple[Traits, float]:
        own, limit, traits = layer.choices[0].layouts, self.context.max_rank, choice.traits
        if any(len(a.shape) > max(limit, len(b.shape)) for a, b in zip(choice.layouts, own)):
            return traits, FORBIDDEN
        if layer.node:
            traits += self.limits.traits(own, choice, layer.constant)
        return traits, self.costs.penalty(traits)


def _is_idle(layer: Layer, own: Shape, proposed: Shape) -> bool:
    """Whether taking on another shape in the same order is not worth a candidate.

    Merged or split axes could save at most a Reshape, and would spread through the whole graph.
    Only a quantized group needs them, as it may have no Reshape inside.
    """
    if (
        layer.penalties[0]
        or layer.node is None
        or OPS[layer.node.op].quantizes
        or OPS[layer.node.op].dequantizes
    ):
        return False
    return len(own) != len(proposed) and 1 not in own[1:]


_STORED = Rule((), (0,), (lambda port, layout: [Choice((layout,), Recipe)],))
"""A large constant can be stored in any layout."""

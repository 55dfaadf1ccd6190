"""Spreads candidate layouts from the Transposes outward, through the rules."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from layoutopt.ir.blame import blame
from layoutopt.ir.dims import Shape
from layoutopt.ir.dtypes import is_packed
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown
from layoutopt.ir.orders import UNCHANGED, Layout, between, compose, natural
from layoutopt.ops.custom import described
from layoutopt.ops.lookup import rule_for
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.plan.cost_model import FAULT, CostModel
from layoutopt.plan.layers import MAX_CHOICES, End, Layer, Menu, Port
from layoutopt.plan.limits import LayerLimits, exceeds_rank, merged
from layoutopt.plan.scopes import link_rule, scope_links
from layoutopt.plan.strip import LayerGraph, Slot, Source, is_known
from layoutopt.rules.choices import Choice, Context, Recipe, Rule
from layoutopt.rules.traits import Traits
from layoutopt.target.model import FORBIDDEN

_MANY_PORTS = 16
_MAX_LAYOUTS = 48  # per source

_Spread = list[tuple[int, Layout]]
"""The layouts that new choices have at the ports of their layer."""


class _Verdict(NamedTuple):
    """On a choice that a rule offers."""

    traits: Traits
    """With those that follow from its layouts."""
    penalty: float
    lower_rank: int | None
    """The rank at which it is worth asking for again, with axes merged."""


class Candidates:
    """The layers that candidates reach, each with its choices."""

    def __init__(self, stripped: LayerGraph) -> None:
        self.stripped = stripped
        self.context = Context(stripped.options.rewrites, stripped.max_rank)
        self.costs = CostModel(stripped.options)
        self.custom = described(stripped.options.elementwise, stripped.options.rules)
        self.readers: dict[Slot, End] = {}
        self.writers: dict[Value, End] = {}
        self.layers: list[Layer] = []
        self.reasons: dict[Node, str | None] = {}
        """For each node that was asked, why its layout is fixed; None if it has a rule."""
        self._ends: dict[Source, list[End]] = {}
        self._asked: set[object] = set()
        self._judged: dict[object, _Verdict] = {}
        self._first_menus: dict[object, Menu] = {}
        self._answers: dict[tuple[Menu, int, Layout], tuple[Menu, _Spread]] = {}
        self.limits = LayerLimits(stripped)
        if stripped.unsettled or self.limits.applies:
            self._add_scope_links()
            self._spread()
            self._ends.clear()  # only a cache, and the planner needs the memory

    def ends(self, source: Source) -> list[End]:
        """The layers with a rule that write or read a source."""
        if source not in self._ends:
            value = source.value
            if value.weight:
                is_free = value.weight.readable and not any(use.needs_name for use in source.uses)
                if is_free and value not in self.writers:
                    self._add(None, [], [value], _STORED)
            elif value.producer:
                self._ask(value.producer)
            for use in source.uses:
                if isinstance(reader := use.reader, Node):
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
        if not self.stripped.dequantizes:
            return self.context
        data, weight = self._dequantizer(node.input(0)), self._dequantizer(node.input(1))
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
        ports, kinds, aliases = [], [], self.stripped.aliases
        for read, value in reads:
            alias = aliases.get(value)
            ports.append(Port(value, alias.source if alias else None, *read))
            kinds.append((natural(value), alias.order if alias else UNCHANGED, is_constant(value)))
        for value in writes:
            ports.append(Port(value, aliases[value].source))
            kinds.append((natural(value), UNCHANGED, is_constant(value)))
        look = (rule, node and node.op, *kinds) if _shares_menu(rule, ports) else None
        if (menu := self._first_menus.get(look)) is None:
            menu = Menu.of(tuple(kinds))
            own = menu.choices[0].layouts
            menu.penalties[0] = FAULT * self.limits.faults(node, rule.signature, own)
            if look:
                self._first_menus[look] = menu
        layer = Layer(node, tuple(ports), rule, menu)
        self.layers.append(layer)
        for index, port in enumerate(ports):
            if slot := port.slot:
                self.readers[slot] = layer, index
            else:
                self.writers[port.value] = layer, index

    def _spread(self) -> None:
        """Each layout that one end of a source can have is proposed to its other ends.

        An operand that lacks some of a layer's axes can only guess where those go, and a wrong
        guess would spread too. So it speaks last, and only if no choice suits it by then.

        A layer holds a bounded number of choices, and a source of layouts, so this ends.
        """
        queue: list[tuple[int, int, Source, Layout]] = []
        seen: dict[Source, list[Layout]] = defaultdict(list)
        postponed: deque[tuple[Layer, int, Layout]] = deque()
        arrival = count()

        def offer(source: Source, layout: Layout) -> None:
            known = seen[source]
            if layout not in known and len(known) < _MAX_LAYOUTS:
                known.append(layout)
                heapq.heappush(queue, (max(len(layout.order), 4), next(arrival), source, layout))

        def propose(layer: Layer, index: int, layout: Layout) -> None:
            for port, each in self._propose(layer, index, layout):
                if source := layer.ports[port].source:
                    offer(source, each)

        for source in self.stripped.unsettled:
            layouts = dict.fromkeys([natural(source.value), *[use.layout for use in source.uses]])
            for layout in layouts if len(layouts) > 1 else ():
                offer(source, layout)
        for node in self.stripped.model.nodes() if self.limits.applies else ():
            if node.op in self.limits.axes or exceeds_rank(node, self.limits.max_rank):
                for layer, index, layout in self._remedies(node):
                    propose(layer, index, layout)
        while queue or postponed:
            if queue:
                _, _, source, layout = heapq.heappop(queue)
                for layer, index in self.ends(source):
                    if not layer.menu.sees_all[index]:
                        postponed.append((layer, index, layout))
                    elif layout is not layer.menu.layouts[0][index]:
                        propose(layer, index, layout)
            else:
                layer, index, layout = postponed.popleft()
                if layout.order not in [each[index].order for each in layer.menu.layouts]:
                    propose(layer, index, layout)

    def _remedies(self, node: Node) -> Iterator[tuple[Layer, int, Layout]]:
        """Layouts, relative to the source, that may bring a node within the target's limits."""
        if not OPS[node.op].structural and node in self.stripped.layers:
            self._ask(node)
        if not (end := next(filter(None, map(self.writers.get, filter(None, node.outputs))), None)):
            return
        layer, menu = end[0], end[0].menu
        if menu.penalties[0] and (signature := layer.rule.signature):
            index = max(
                range(len(layer.ports)),
                key=lambda i: (len(menu.layouts[0][i].shape), menu.sees_all[i]),
            )
            for each in self.limits.remedies(node, signature, index):
                if (order := compose(menu.views[index], each.order)) is not None:
                    yield layer, index, Layout(order, each.shape)

    def _propose(self, layer: Layer, index: int, layout: Layout) -> _Spread:
        """Gives `layer` the choices that suit `layout` at one port.

        Models repeat one block many times, so a shared menu answers each question once.
        """
        if not _shares_menu(layer.rule, layer.ports):
            return self._extend(layer, index, layout)
        question = layer.menu, index, layout
        if (answer := self._answers.get(question)) is None:
            before, layer.menu = layer.menu, layer.menu.copy()
            spread = self._extend(layer, index, layout)
            changed = layer.menu.choices != before.choices
            answer = self._answers[question] = layer.menu if changed else before, spread
        layer.menu, spread = answer
        return spread

    def _extend(self, layer: Layer, index: int, layout: Layout) -> _Spread:
        menu, signature = layer.menu, layer.rule.signature
        own, held = menu.layouts[0], len(menu.choices)
        if layout is own[index] or held >= MAX_CHOICES:
            return []
        order = between(menu.views[index], layout.order)
        if order is None or (not order and _is_idle(layer, own[index].shape, layout.shape)):
            return []
        if len(layer.ports) > _MANY_PORTS and signature:
            # An answer takes time for every port, so ports that would get the same do not ask.
            question = layer, signature.operands[index], order, layout.shape
            if layout in [each[index] for each in menu.layouts] or question in self._asked:
                return []
            self._asked.add(question)
        try:
            self._take_offers(layer, index, Layout(order, layout.shape))
        except Exception as error:
            raise blame(layer.node, error) if layer.node else error from error
        added = menu.layouts[held:]
        return [(i, each) for new in added for i, each in enumerate(new) if each is not own[i]]

    def _take_offers(self, layer: Layer, index: int, layout: Layout) -> None:
        """What the rule has for `layout`. If the target forbids that, axes are merged."""
        for proposer in layer.rule.proposers:
            for choice in proposer(index, layout):
                lower_rank = self._admit(layer, choice).lower_rank
                if lower_rank and layer.rule.signature:
                    ranks = [len(each.shape) for each in choice.layouts]
                    port = index if ranks[index] == max(ranks) else ranks.index(max(ranks))
                    for lower in merged(choice.layouts[port], lower_rank):
                        for each in proposer(port, lower):
                            self._admit(layer, each)

    def _admit(self, layer: Layer, choice: Choice) -> _Verdict:
        """Layers that look alike get the same offers, so each offer is judged once."""
        menu, (layouts, recipe, traits) = layer.menu, choice
        offer = menu.choices[0].layouts, layouts, traits, layer.node and menu.constant
        if (verdict := self._judged.get(offer)) is None:
            verdict = self._judged[offer] = self._judge(layer, choice)
        if verdict.penalty != FORBIDDEN:
            faults = FAULT * self.limits.faults(layer.node, layer.rule.signature, layouts)
            if verdict.traits != traits:
                choice = Choice(layouts, recipe, verdict.traits)
            if faults <= menu.penalties[0]:
                menu.add(choice, verdict.penalty + faults)
        return verdict

    def _judge(self, layer: Layer, choice: Choice) -> _Verdict:
        own, traits = layer.menu.choices[0].layouts, choice.traits
        ranks = [len(each.shape) for each in choice.layouts]
        highest, limit = max(ranks), self.context.max_rank
        rank = min(self.limits.wanted_rank, highest - (self.costs.penalty(traits) == FORBIDDEN))
        lower_rank = rank if 3 <= rank < highest else None
        if highest > limit and any(a > max(limit, len(b.shape)) for a, b in zip(ranks, own)):
            return _Verdict(traits, FORBIDDEN, lower_rank)
        if layer.node:
            traits += self.limits.traits(own, choice, layer.menu.constant)
        return _Verdict(traits, self.costs.penalty(traits), lower_rank)


def _shares_menu(rule: Rule, ports: Sequence[Port]) -> bool:
    return rule.is_shared and len(ports) <= _MANY_PORTS


def _is_idle(layer: Layer, own: Shape, proposed: Shape) -> bool:
    """Whether taking on another shape in the same order is not worth a candidate.

    Merged or split axes could save at most a Reshape, and would spread through the whole graph.
    Only a quantized group needs them, as it may have no Reshape inside.
    """
    if (
        layer.menu.penalties[0]
        or layer.node is None
        or OPS[layer.node.op].quantizes
        or OPS[layer.node.op].dequantizes
    ):
        return False
    return len(own) != len(proposed) and 1 not in own[1:]


_STORED = Rule((), (0,), (lambda port, layout: [Choice((layout,), Recipe)],), is_shared=True)
"""A large constant can be stored in any layout."""

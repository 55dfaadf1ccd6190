"""Spreads candidate layouts from the Transposes outward, through the rules."""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count, groupby
from typing import NamedTuple

from layoutopt.ir.blame import blame
from layoutopt.ir.dims import Shape, numel
from layoutopt.ir.dtypes import is_packed
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown
from layoutopt.ir.orders import (
    UNCHANGED,
    Layout,
    as_perm,
    between,
    compose,
    merged,
    natural,
    transposed,
)
from layoutopt.ops.custom import described
from layoutopt.ops.lookup import rule_for
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.plan.layers import (
    MAX_CANDIDATES,
    MAX_RATED_CANDIDATES,
    Domain,
    End,
    Layer,
    Port,
    Priced,
)
from layoutopt.plan.layout_traits import LayoutTraits, dims_in
from layoutopt.plan.price import FREE, CostModel, Data, Price, total
from layoutopt.plan.scopes import link_rule, scope_links
from layoutopt.plan.strip import LayerGraph, Slot, Source, is_known
from layoutopt.plan.trial import candidate_nodes
from layoutopt.rules.rule import Candidate, Context, Recipe, Rule
from layoutopt.rules.traits import Traits
from layoutopt.target.features import work_of
from layoutopt.target.kernels import can_stay_blocked, is_turned, turned, variables

_ANY_RANK = 99
_EDIT = Price(edits=1)
_MANY_PORTS = 16
_MAX_LAYOUTS = 48  # per source

_Spread = list[tuple[int, Layout]]
"""The layouts that new candidates have at the ports of their layer."""


class Verdict(NamedTuple):
    """What the target makes of a candidate that a rule offers."""

    traits: Traits
    """With those that follow from its layouts."""
    price: Price | None
    """None if it is forbidden."""
    turned_ports: tuple[int, ...] = ()
    lower_rank: int | None = None
    """The rank at which it is worth asking for again, with axes merged."""
    nodes: Sequence[Node] = ()
    """What the layer would become, if the price depends on that."""


class CandidateSearch:
    """The layers that candidates reach, each with its domain."""

    def __init__(self, stripped: LayerGraph, costs: CostModel) -> None:
        options = stripped.options
        self.stripped, self.costs, self.layout_traits = stripped, costs, LayoutTraits(stripped)
        self.context = Context(options.rewrites, stripped.max_rank)
        self.custom = described(options.elementwise, options.rules)
        usual = stripped.usual_rank if options.target.price("high-rank-layer") else _ANY_RANK
        self.wanted_rank = min(usual, options.max_rank or _ANY_RANK)
        self.most = MAX_RATED_CANDIDATES if costs.prices_layers else MAX_CANDIDATES
        self.readers: dict[Slot, End] = {}
        self.writers: dict[Value, End] = {}
        self.layers: list[Layer] = []
        self.reasons: dict[Node, str | None] = {}
        """For each node that was asked, why its layout is fixed; None if it has a rule."""
        self._ends: dict[Source, list[End]] = {}
        self._asked: set[object] = set()
        self._looks: dict[Node, object] = {}
        self._judged: dict[object, Verdict] = {}
        self._first_domains: dict[object, Domain] = {}
        self._answers: dict[tuple[Domain, int, Layout], tuple[Domain, _Spread]] = {}
        if stripped.seeds or costs.has_limits or costs.prices_layers:
            self._add_scope_links()
            self._spread()
            self._ends.clear()  # only a cache, and the planner needs the memory

    def is_seed(self, layer: Layer) -> bool:
        """Whether a layer has a candidate that is cheaper than it is, apart from any Transpose."""
        first, *others = layer.domain.entries
        return first.price is not FREE and any(e.price.rank < first.price.rank for e in others)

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
                raise Unknown(self.stripped.kept.get(node, "it is excluded"))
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
        aliases = self.stripped.aliases
        ports = [Port(v, aliases[v].source if v in aliases else None, *slot) for slot, v in reads]
        ports += [Port(value, aliases[value].source) for value in writes]
        values = [port.value for port in ports]
        own, constant = tuple(map(natural, values)), tuple(map(is_constant, values))
        views = tuple([aliases[value].order if value in aliases else UNCHANGED for value in values])
        graph = ports[-1].source.graph if ports[-1].source else self.stripped.model.graph
        runs, look = self.stripped.runs[graph], None
        if _shares_domain(rule, ports):
            look = rule, own, views, constant, self._look(node, runs)
        if (domain := self._first_domains.get(look)) is None:
            price = self.costs.layer_cost(node, runs) if node else FREE
            turns = _turned_ports([node] if node in self.stripped.turned else [], values)
            entries = self._variants(
                [node] if node else [], Priced(Candidate(own, Recipe), price, turns), constant
            )
            first, *others = reversed(entries) if node in self.stripped.blocked else entries
            domain = Domain.of(first, views, constant, self.costs.target.is_blocked)
            for entry in others:
                domain.add(entry)
            if look:
                self._first_domains[look] = domain
        layer = Layer(node, tuple(ports), rule, domain, runs)
        self.layers.append(layer)
        for index, port in enumerate(ports):
            if slot := port.slot:
                self.readers[slot] = layer, index
            else:
                self.writers[port.value] = layer, index

    def _look(self, node: Node | None, runs: int) -> object:
        """What the verdict on a candidate depends on, besides its layouts and traits."""
        if node is None or not (self.costs.by_rates or self.costs.sees_layers):
            return node and node.op
        if node not in self._looks:
            held = self.stripped.execution.pushed.get(node), node in self.stripped.blocked
            work = work_of(node, (), False) if self.costs.prices_layers else None
            types = node.reads()[-1].dtype, node.reads()[0].dtype
            self._looks[node] = node.op, node.stored, types, runs, held, work
        return self._looks[node]

    def _variants(
        self, nodes: Sequence[Node], entry: Priced, constant: Sequence[bool]
    ) -> list[Priced]:
        """The entry, and then the same on blocked tensors if the runtime can run it so."""
        stays = nodes and all(can_stay_blocked(node, self.costs.target) for node in nodes)
        if entry.turned_ports or not stays:
            return [entry]
        ports = tuple(port for port, fixed in enumerate(constant) if not fixed)
        return [entry, entry._replace(turned_ports=ports)]

    def _spread(self) -> None:
        """Each layout that one end of a source can have is proposed to its other ends.

        An operand that lacks some of a layer's axes can only guess where those go, and a wrong
        guess would spread too. So it speaks last, and only if no candidate suits it by then.

        A layer holds a bounded number of candidates, and a source of layouts, so this ends.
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

        for source in self.stripped.seeds:
            layouts = dict.fromkeys([source.layout, *[use.held for use in source.uses]])
            for layout in layouts if len(layouts) > 1 else ():
                offer(source, layout)
        for node in self.stripped.model.nodes() if self.costs.has_limits else ():
            if not OPS[node.op].structural and self.costs.layer_cost(node).violations:
                for layer, index, layout in self._remedies(node):
                    propose(layer, index, layout)
        while queue or postponed:
            if queue:
                _, _, source, layout = heapq.heappop(queue)
                for layer, index in self.ends(source):
                    if not layer.domain.sees_all[index]:
                        postponed.append((layer, index, layout))
                    elif layout is not layer.domain.layouts[0][index]:
                        propose(layer, index, layout)
            else:
                layer, index, layout = postponed.popleft()
                if layout.order not in [each[index].order for each in layer.domain.layouts]:
                    propose(layer, index, layout)

    def _remedies(self, node: Node) -> Iterator[tuple[Layer, int, Layout]]:
        """Layouts, relative to the source, that may bring a node within the target's limits."""
        if node in self.stripped.graph:
            self._ask(node)
        end = next(filter(None, map(self.writers.get, filter(None, node.outputs))), None)
        if not end:
            return
        layer, domain, target = end[0], end[0].domain, self.costs.target
        if not (signature := layer.rule.signature):  # a window, which knows its own lower ranks
            yield layer, 0, Layout(domain.views[0], (numel(domain.own[0].shape),))
            return
        port = max(
            range(len(layer.ports)), key=lambda i: (len(domain.own[i].shape), domain.sees_all[i])
        )
        labels, shape, _ = signature.operands[port]
        is_between = not OPS[node.op].channels_first and node.op not in target.axes
        if is_between and dims_in(shape) in self._volumes:
            return
        named = [axis for axis, label in enumerate(labels) if label in signature.named]
        others = [axis for axis in range(len(shape)) if axis not in named]
        places = (
            max(at + len(others) + 1, 0) if at < 0 else at for at in target.axes.get(node.op, ())
        )
        perms = [tuple(range(len(shape))), *((*others[:at], *named, *others[at:]) for at in places)]
        # Only axes that the op treats alike can be merged, so those may have to meet first.
        roles = {a: (a in named, signature.presence[labels[a]]) for a in perms[0] if shape[a] != 1}
        if len([*groupby(roles.values())]) > (target.max_rank or len(shape)):
            firsts = list(roles.values())
            perms.append(tuple(sorted(roles, key=lambda axis: firsts.index(roles[axis]))))
        for perm in perms:
            for each in merged(transposed(shape, perm), target.max_rank or len(shape)):
                if (order := compose(domain.views[port], each.order)) is not None:
                    yield layer, port, Layout(order, each.shape)

    @cached_property
    def _volumes(self) -> set[object]:
        """The dims of what kernels read and write. While a 3-D Conv has its rank, wrapping the
        layers around it in Reshapes would only add nodes past the limit."""
        values = (v for node in self.stripped.kernels for v in (node.input(0), node.output(0)) if v)
        return {dims_in(value.shape) for value in values if value.shape}

    def _propose(self, layer: Layer, index: int, layout: Layout) -> _Spread:
        """Gives `layer` the candidates that suit `layout` at one port.

        Models repeat one block many times, so a shared domain answers each question once.
        """
        if not _shares_domain(layer.rule, layer.ports):
            return self._extend(layer, index, layout)
        question = layer.domain, index, layout
        if (answer := self._answers.get(question)) is None:
            before, layer.domain = layer.domain, layer.domain.copy()
            spread = self._extend(layer, index, layout)
            changed = layer.domain.entries != before.entries
            answer = self._answers[question] = layer.domain if changed else before, spread
        layer.domain, spread = answer
        return spread

    def _extend(self, layer: Layer, index: int, layout: Layout) -> _Spread:
        domain, signature = layer.domain, layer.rule.signature
        own, count = domain.layouts[0], len(domain.entries)
        if layout is own[index] or count >= self.most:
            return []
        if len(layer.ports) > _MANY_PORTS and signature:
            # An answer takes time for every port, so ports that would get the same do not ask.
            question = layer, signature.operands[index], domain.views[index], layout
            if layout in [each[index] for each in domain.layouts] or question in self._asked:
                return []
            self._asked.add(question)
        try:
            for each in self.in_the_file(layer, layout):
                order = between(domain.views[index], each.order)
                if order or (order is not None and not self._is_idle(layer, index, each.shape)):
                    self._take_offers(layer, index, Layout(order, each.shape), layout.is_blocked)
        except Exception as error:
            raise blame(layer.node, error) if layer.node else error from error
        added = domain.layouts[count:]
        return [(i, each) for new in added for i, each in enumerate(new) if each is not own[i]]

    def _is_idle(self, layer: Layer, port: int, proposed: Shape) -> bool:
        """Whether taking on another shape in the same order is not worth a candidate.

        Merged or split axes could save at most a Reshape, and would spread through the whole graph.
        A quantized group needs them, as it may have no Reshape inside. And a consumer that minds
        Reshapes holds tokens best as the image that they came from.
        """
        family, own = layer.node and OPS[layer.node.op], layer.domain.own[port].shape
        if not family or family.quantizes or family.dequantizes:
            return False
        traits = self.layout_traits
        to_image = traits.minds_reshaping and traits.is_to_image(own, proposed)
        is_wanted = to_image or layer.domain.entries[0].price.violations
        return not is_wanted and len(own) != len(proposed) and 1 not in own[1:]

    def in_the_file(self, layer: Layer, layout: Layout) -> list[Layout]:
        """The layouts that a port may have in the file, for the consumer to hold it in `layout`."""
        node, target = layer.node, self.costs.target
        may_become_one = (
            node and OPS[node.op].mult_adds and "matmul-to-conv" in self.context.rewrites
        )
        may_turn = node and target.turned_ops and (node.op in target.turned_ops or may_become_one)
        back = turned(layout, back=True) if may_turn or layout.is_blocked else None
        return [each for each in (layout, back) if each and not each.is_blocked]

    def _take_offers(self, layer: Layer, index: int, layout: Layout, is_blocked: bool) -> None:
        """Takes what the rule has for `layout`. If the target forbids that, axes are merged."""
        for proposer in layer.rule.proposers:
            for candidate in proposer(index, layout):
                lower_rank = self._admit(layer, candidate, is_blocked).lower_rank
                if lower_rank and layer.rule.signature:
                    ranks = [len(each.shape) for each in candidate.layouts]
                    port = index if ranks[index] == max(ranks) else ranks.index(max(ranks))
                    for lower in merged(candidate.layouts[port], lower_rank):
                        for each in proposer(port, lower):
                            self._admit(layer, each, is_blocked)

    def _admit(self, layer: Layer, candidate: Candidate, is_blocked: bool) -> Verdict:
        """Layers that look alike get the same offers, so each offer is judged once."""
        domain, (layouts, recipe, traits) = layer.domain, candidate
        offer = domain.own, layouts, traits, domain.constant, self._look(layer.node, layer.runs)
        if (verdict := self._judged.get(offer)) is None:
            verdict = self._judged[offer] = self.judge(layer, candidate)
        if verdict.price and verdict.price.violations <= domain.entries[0].price.violations:
            candidate = Candidate(layouts, recipe, verdict.traits)
            entry = Priced(candidate, verdict.price, verdict.turned_ports)
            for each in self._variants(verdict.nodes if is_blocked else (), entry, domain.constant):
                domain.add(each)
        return verdict

    def judge(self, layer: Layer, candidate: Candidate) -> Verdict:
        node, own, costs = layer.node, layer.domain.own, self.costs
        traits, ranks = candidate.traits, [len(each.shape) for each in candidate.layouts]
        rank = min(self.wanted_rank, max(ranks) - any(map(costs.target.forbids, traits)))
        lower_rank = rank if 3 <= rank < max(ranks) else None
        if any(new > max(self.context.max_rank, len(old.shape)) for new, old in zip(ranks, own)):
            return Verdict(traits, None, lower_rank=lower_rank)
        if node:
            is_pushed = self._is_pushed_there(node, candidate.layouts[-1])
            traits += self.layout_traits.of(
                own, candidate.layouts, layer.domain.constant, is_pushed
            )
        surcharge = costs.surcharge(traits, Data.of(layer.ports[-1].value, layer.runs))
        if surcharge is None:
            return Verdict(traits, None, lower_rank=lower_rank)
        nodes = candidate_nodes(node, layer.rule, candidate) if node and costs.sees_layers else []
        doubt = costs.doubt([node] if node else [], nodes, layer.runs)
        price = total([_EDIT, surcharge, doubt, *(costs.node_cost(n, layer.runs) for n in nodes)])
        ports = (Data.of(p.value, layer.runs) for p in layer.ports if not is_constant(p.value))
        if node and costs.is_hopeless(price, layer.domain.entries[0].price, ports):
            return Verdict(traits, None)
        kernels = [each for each in nodes if is_turned(each, costs.target)]
        turns = _turned_ports(kernels, [port.value for port in layer.ports])
        return Verdict(traits, price, turns, lower_rank, nodes)

    def _is_pushed_there(self, node: Node, layout: Layout) -> bool:
        """Whether the consumer would give the node's result this layout by itself.

        A join does not count. Moved for free, it invites a Reshape that cuts up the last axis,
        which cost Qualcomm's compiler more in EfficientViT than the Transpose that it saved.
        """
        if OPS[node.op].copies and len(variables(node.inputs)) > 1:
            return False
        perm = self.stripped.execution.pushed.get(node) if self.costs.sees_layers else None
        shape = natural(node.outputs[-1]).shape if perm and node.outputs[-1] else ()
        return bool(perm) and as_perm(shape, layout) == perm


def _turned_ports(kernels: Sequence[Node | None], ports: Sequence[Value]) -> tuple[int, ...]:
    """The ports that are the first input or the result of one of these nodes."""
    ends = {v.name for node in kernels if node for v in (node.input(0), node.output(0)) if v}
    return tuple([port for port in (0, len(ports) - 1) if ports[port].name in ends])


def _shares_domain(rule: Rule, ports: Sequence[Port]) -> bool:
    return rule.is_shared and len(ports) <= _MANY_PORTS


_STORED = Rule((), (0,), (lambda port, layout: [Candidate((layout,), Recipe)],), is_shared=True)
"""A large constant can be stored in any layout."""

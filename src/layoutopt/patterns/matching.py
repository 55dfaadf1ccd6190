"""What patterns are written with, and the search for them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from onnx import TensorProto as Types

from layoutopt.ir.blame import blame
from layoutopt.ir.model import Graph, Model, Node, Value, readers_of
from layoutopt.ir.operands import Unknown, operand
from layoutopt.ops.constants import has_contents, is_quantized
from layoutopt.ops.registry import OPS
from layoutopt.plan.strip import LayerGraph
from layoutopt.rules.rule import Recipe

SAME_OPS = ""
"""The kind of a pattern that brings in no other op, and so is always allowed."""


@dataclass
class Site:
    """One match in the making. It notes the nodes that it takes in."""

    stripped: LayerGraph
    graph: Graph
    readers: Mapping[Value, list[Node]]
    kind: str
    is_lenient: bool = False
    """In the search for near misses, matching goes on past obstacles, to see what lies behind."""
    taken: set[Node] = field(default_factory=set, init=False)
    obstacle: str = field(default="", init=False)

    def overlooks(self, obstacle: str) -> bool:
        """Notes the first obstacle, and says whether matching goes on."""
        self.obstacle = self.obstacle or obstacle
        return self.is_lenient

    def writer(self, value: Value | None, *ops: str, shared: bool = False) -> Node | None:
        """The node of one of `ops` that writes `value`: unless `shared`, for one reader only."""
        node = value.producer if value else None
        if value is None or node is None or node.op not in ops or not self.may_change(node):
            return None
        is_free = shared or self.is_private(value)
        if not is_free and not self.overlooks(f"the result of its {node.op} is needed elsewhere"):
            return None
        self.taken.add(node)
        return node

    def may_change(self, node: Node) -> bool:
        """A pattern may read any attribute, so none may be one that a function's caller sets."""
        is_open = any(each.ref_attr_name for each in node.stored.protos.values())
        if node.opaque or is_open:
            return False
        return self.stripped.may_change(node) or self.overlooks(f"its {node.op} must stay as it is")

    def is_private(self, value: Value, readers: int = 1) -> bool:
        named = value.name in self.stripped.keep or value in self.graph.outputs
        return not named and len(set(self.readers[value])) == readers


class _Refusal(Exception):
    """A match has failed its check. The message says why."""


def require(condition: object, reason: str) -> None:
    """Refuses the match unless `condition` holds. `explain` shows `reason` to the user."""
    if not condition:
        raise _Refusal(reason)


def require_float(node: Node) -> None:
    require(not is_quantized(node), "it is quantized")
    require(operand(node, 0).dtype == Types.FLOAT, "its type is not float32")


def require_own(weight: Value, site: Site) -> None:
    require(has_contents(weight), "its weight is quantized, computed or cannot be read")
    require(not weight.outer, "its weight belongs to an enclosing scope")
    require(site.is_private(weight), "its weight is needed elsewhere")


Replacement = dict[Node, Callable[[], Recipe]]
"""For each node to replace, a function that writes its recipe. An empty recipe drops the node."""

Matcher = Callable[[Node, Site], Replacement | None]
"""Matches the nodes round one node, or gives None; checks them with `require`; and says how to
replace them. Those functions run later, if at all, so they must not refuse or use the site."""


class _Pattern(NamedTuple):
    matcher: Matcher
    kind: str
    after: list[str]
    since: int
    always_pays: bool

    def fits(self, node: Node) -> bool:
        if node.opset < self.since:
            return False
        return not self.after or any(_op_behind_activations(v) in self.after for v in node.reads())


PATTERNS: dict[str, list[_Pattern]] = defaultdict(list)


def pattern(
    ops: str, kind: str, after: str = "", since: int = 0, always_pays: bool = False
) -> Callable[[Matcher], Matcher]:
    """Registers a matcher for the nodes of these `ops`. It matches only from the opset `since`,
    and with `after`, only a node that reads the result of such an op, perhaps past activations."""

    def register(matcher: Matcher) -> Matcher:
        for op in ops.split():
            PATTERNS[op].append(_Pattern(matcher, kind, after.split(), since, always_pays))
        return matcher

    return register


def _op_behind_activations(value: Value | None) -> str:
    while (node := value.producer if value else None) and OPS[node.op].activation:
        value = node.input(0)
    return node.op if node else ""


def may_match(model: Model, kinds: Collection[str]) -> bool:
    """A quick look, which saves stripping a model in which no pattern of these kinds can match."""
    ops = {op for op, listed in PATTERNS.items() if any(each.kind in kinds for each in listed)}
    nodes = (node for node in (model.nodes() if ops else ()) if node.op in ops)
    return any(each.kind in kinds and each.fits(n) for n in nodes for each in PATTERNS[n.op])


@dataclass(eq=False, frozen=True)
class Match:
    """A pattern that has passed its check. Its `kind` and `node` are the ones to report."""

    kind: str
    node: Node
    graph: Graph
    nodes: set[Node]
    """Every node that it takes in or replaces."""
    always_pays: bool
    """Whether replacing it can only remove work."""
    recipes: Callable[[], dict[Node, Recipe]]
    """Works out the recipes at the first call. Only then are weights rearranged."""


class NearMiss(NamedTuple):
    kind: str
    node: Node
    reason: str


def find_matches(stripped: LayerGraph, kinds: Collection[str]) -> list[Match]:
    """All matches of these kinds that pass their check, in graph order. They may overlap."""
    matches = []
    for each, node, site in _places(stripped, kinds):
        if each.fits(node) and isinstance(found := _attempt(each, node, site), dict):
            nodes, recipes = {*site.taken, *found}, cache(partial(_recipes, node, found))
            matches.append(Match(site.kind, node, site.graph, nodes, each.always_pays, recipes))
    return matches


def near_misses(stripped: LayerGraph, kinds: Collection[str]) -> list[NearMiss]:
    """The places that look like a pattern of these kinds and are no match, each with a reason.

    The opset is the reason only where nothing else stands in the way.
    """
    misses = []
    for each, node, site in _places(stripped, kinds):
        lenient = replace(site, is_lenient=True)
        if not isinstance(_attempt(each, node, site), dict):
            if found := _attempt(each, node, lenient):
                reason = found if isinstance(found, str) else lenient.obstacle
                misses.append(NearMiss(each.kind, node, reason))
        elif node.opset < each.since:
            reason = f"the opset is {node.opset}, and {each.kind} needs {each.since}"
            misses.append(NearMiss(each.kind, node, reason))
    return misses


def _places(stripped: LayerGraph, kinds: Collection[str]) -> Iterator[tuple[_Pattern, Node, Site]]:
    for graph in stripped.model.scopes():
        readers = readers_of(graph.nodes)
        for node in graph.nodes:
            for each in PATTERNS.get(node.op, ()):
                if each.kind in kinds:
                    yield each, node, Site(stripped, graph, readers, each.kind)


def _attempt(each: _Pattern, node: Node, site: Site) -> Replacement | str | None:
    """The replacement, or the reason why the check failed, or None if nothing matched."""
    try:
        return each.matcher(node, site) if site.may_change(node) else None
    except _Refusal as refusal:
        return str(refusal)
    except Unknown:
        return None
    except Exception as error:
        raise blame(node, error) from error


def _recipes(node: Node, replacement: Replacement) -> dict[Node, Recipe]:
    try:
        return {each: write() for each, write in replacement.items()}
    except Exception as error:
        raise blame(node, error) from error

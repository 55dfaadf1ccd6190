"""What patterns are written with, and the search for them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from layoutopt.files.payload import Array
from layoutopt.ir.blame import blame
from layoutopt.ir.dims import numel
from layoutopt.ir.dtypes import NUMPY_TYPES
from layoutopt.ir.model import Graph, Model, Node, Value, readers_of
from layoutopt.ir.operands import Unknown
from layoutopt.ops.registry import OPS
from layoutopt.plan.strip import LayerGraph
from layoutopt.rules.choices import Recipe


class Site:
    """One match in the making. It notes the nodes that it takes in, so that none overlap."""

    def __init__(
        self, stripped: LayerGraph, graph: Graph, readers: Mapping[Value, list[Node]]
    ) -> None:
        self.stripped, self.graph, self.readers = stripped, graph, readers
        self.kinds, self.kind = stripped.options.rewrites, SAME_OPS
        """The kinds of rewrite that are allowed, and the one to report if not the pattern's own."""
        self.taken: set[Node] = set()
        self.others: dict[Node, Recipe] = {}
        """The recipes of further nodes. An empty one drops its node."""

    def writer(self, value: Value | None, *ops: str, shared: bool = False) -> Node | None:
        """The node of one of `ops` that writes `value`: unless `shared`, for one reader only."""
        node = value.producer if value else None
        if value is None or node is None or node.op not in ops or not self.may_change(node):
            return None
        if not shared and not self.is_private(value):
            return None
        self.taken.add(node)
        return node

    def may_change(self, node: Node) -> bool:
        """A pattern may read any attribute, so none may be one that a function's caller sets."""
        is_open = any(each.ref_attr_name for each in node.stored.protos.values())
        return not node.opaque and not is_open and self.stripped.may_change(node)

    def is_private(self, value: Value, readers: int = 1) -> bool:
        named = value.name in self.stripped.keep or value in self.graph.outputs
        return not named and len(set(self.readers[value])) == readers

    def with_constant(self, value: Value, *ops: str) -> tuple[Value, Value] | None:
        """The other operand and the constant, if one of `ops` makes `value` of those two."""
        node = value.producer
        for data, constant in (
            (node.inputs, node.inputs[::-1]) if node and len(node.inputs) == 2 else ()
        ):
            assert node is not None
            in_order = data is node.inputs[0] or node.op in ("Add", "Mul")
            if (
                data
                and constant
                and in_order
                and has_contents(constant)
                and self.writer(value, *ops)
            ):
                return data, constant
        return None


def has_contents(value: Value) -> bool:
    if value.data is not None:
        return not value.data.dtype.hasobject
    return bool(value.weight and value.weight.readable and value.dtype in NUMPY_TYPES)


def contents(value: Value) -> Array:
    """Those of a value that `has_contents`."""
    if value.data is not None:
        return value.data
    assert value.weight is not None
    return value.weight.read()


def scalar(value: Value) -> float | None:
    known = has_contents(value) and numel(value.shape or ()) == 1
    return float(contents(value).item()) if known else None


def is_quantized(node: Node) -> bool:
    return any(v.producer and OPS[v.producer.op].dequantizes for v in node.reads())


Matcher = Callable[[Node, Site], Recipe | None]
"""Takes the last node of a pattern, and gives the recipe that replaces it, if it matches."""

PATTERNS: dict[str, list[tuple[str, Matcher]]] = defaultdict(list)
"""For an op, the patterns that end in it, each with the kind of rewrite that must be allowed."""

SAME_OPS = ""
"""The kind of a pattern that brings in no other op, and so is always allowed."""


_NEEDS: dict[Matcher, tuple[list[str], int]] = {}
_SURE: set[Matcher] = set()


def pattern(
    ops: str, kind: str, after: str = "", since: int = 0, is_sure: bool = False
) -> Callable[[Matcher], Matcher]:
    """It can match only from the opset `since`, and with `after`, only a node that reads the result
    of one of those ops, as it is or after activations."""

    def register(matcher: Matcher) -> Matcher:
        _NEEDS[matcher] = after.split(), since
        if is_sure:
            _SURE.add(matcher)
        for op in ops.split():
            PATTERNS[op].append((kind, matcher))
        return matcher

    return register


def may_match(model: Model, kinds: Collection[str]) -> bool:
    """A quick look, which saves stripping a model in which no pattern of these kinds can match."""
    ops = {op for op, listed in PATTERNS.items() if any(kind in kinds for kind, _ in listed)}
    return any(
        kind in kinds and _fits(node, *_NEEDS[matcher])
        for node in (model.nodes() if ops else ())
        if node.op in ops
        for kind, matcher in PATTERNS[node.op]
    )


def _fits(node: Node, after: Collection[str], since: int) -> bool:
    if node.opset < since:
        return False
    return not after or any(_op_behind_activations(value) in after for value in node.reads())


def _op_behind_activations(value: Value | None) -> str:
    while (node := value.producer if value else None) and OPS[node.op].activation:
        value = node.input(0)
    return node.op if node else ""


@dataclass(eq=False, frozen=True)
class Match:
    """A place where a pattern can be replaced."""

    kind: str
    """The kind of rewrite to price and report, or `SAME_OPS`."""
    node: Node
    """The node to name in the report."""
    graph: Graph
    nodes: set[Node]
    """Every node that it takes in or replaces."""
    is_sure: bool
    """Whether replacing it can only remove work."""
    recipes: Callable[[], dict[Node, Recipe]]
    """Gives the recipe of each node that is replaced. An empty recipe drops its node."""


class NearMiss(NamedTuple):
    """A place that looks like a pattern, and the reason why it cannot be replaced."""

    kind: str
    node: Node
    reason: str


def find_matches(stripped: LayerGraph, kinds: Collection[str]) -> list[Match]:
    """All matches of these kinds that pass their check, in graph order. They may overlap."""
    matches = []
    for graph in stripped.model.scopes():
        readers = readers_of(graph.nodes)
        for node in graph.nodes:
            for kind, matcher in PATTERNS.get(node.op, ()):
                if kind not in kinds or not _fits(node, *_NEEDS[matcher]):
                    continue
                site = Site(stripped, graph, readers)
                try:
                    recipe = matcher(node, site) if site.may_change(node) else None
                except Unknown:
                    continue
                except Exception as error:
                    raise blame(node, error) from error
                if recipe:
                    recipes, is_sure = {node: recipe, **site.others}, matcher in _SURE
                    nodes = {*site.taken, *recipes}
                    matches.append(
                        Match(site.kind or kind, node, graph, nodes, is_sure, recipes.copy)
                    )
    return matches


def near_misses(stripped: LayerGraph, kinds: Collection[str]) -> list[NearMiss]:
    """The places that look like a pattern of these kinds, but fail its check."""
    return []

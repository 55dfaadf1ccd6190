"""Puts into words why a layer, an input, an output or a weight keeps its layout."""

from copy import copy

from onnx import TensorProto

from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node, Value, readers_of
from layoutopt.ir.orders import Layout, between, dims_of, shape_after
from layoutopt.ops.lookup import rule_for
from layoutopt.ops.registry import OPS
from layoutopt.plan.candidates import CandidateSearch
from layoutopt.plan.layers import End
from layoutopt.plan.strip import KEPT, Source, Use
from layoutopt.rules.rule import Candidate, Context
from layoutopt.rules.traits import REWRITES
from layoutopt.tools.explain.result import Blocker
from layoutopt.tools.graphs import scope_titles

_INTERFACE = "its layout is part of the model's interface"
_EXCLUDED = "--include, --exclude or --exclude-op keeps it as it is"
_BOUNDARY = "the other layout cannot pass in or out"
_WHOLE = "is not rewritten, so that its quantized group stays whole"


class Reasons:
    """Makes the blockers for one model, from what the search for candidates has found in it."""

    def __init__(self, candidates: CandidateSearch) -> None:
        self.candidates, self.stripped = candidates, candidates.stripped
        self.model = self.stripped.model
        self.titles = scope_titles(self.model)
        self.readers = readers_of(self.model.nodes())
        self.rewriting = copy(candidates)
        """This search tells what each layer would be allowed under ``--rewrite-ops``."""
        self.rewriting.context = candidates.context._replace(rewrites=frozenset(REWRITES))

    def blocker(self, source: Source, use: Use | None, end: End | None, layout: Layout) -> Blocker:
        """Says why the reader at `use`, or else the writer of `source`, cannot take `layout`."""
        value = source.value
        owner = use.reader if use else value.producer
        if value.weight and use is None:
            return Blocker(
                "weight", value.name, None, "is stored in a form that cannot be permuted"
            )
        if isinstance(owner, Node) and owner in self.stripped.turned:
            return _layer(owner, "runs channels last on the target")
        if isinstance(owner, Node):
            reason = self._limit(owner, end, layout) if end else self._fixed(owner)
        elif use and use.position == KEPT:
            reason = "--keep or a quantization annotation holds it to its name and layout"
        elif source.graph is not self.model.graph:
            reason = f"belongs to {self.titles[source.graph]}, where {_BOUNDARY}"
        elif isinstance(owner, Value):
            reason = f"is read inside a body, where {_BOUNDARY}"
        elif use is None and value in source.graph.initializers:
            reason = "is an initializer that a caller can override, so it is no constant"
        else:
            reason = _INTERFACE
        return self.end(source, use, reason)

    @staticmethod
    def on_the_way(node: Node, end: Blocker) -> Blocker:
        """Blames a product that could follow only if the input or output `end` turned too."""
        need = OPS[node.op].needs(node) or "binds the axes of its operands"
        return _layer(node, f"{need}, unless the model's {end.kind}s turn too")

    @staticmethod
    def tied(weight: Value) -> Blocker:
        reason = "is also needed as it is, and is too large to store twice"
        return Blocker("weight", weight.name, None, reason)

    def end(self, source: Source, use: Use | None, reason: str) -> Blocker:
        """Names the reader at `use`, or else the writer of `source`, as a blocker."""
        if use is None:
            return self._writer(source.value, reason)
        owner = use.reader
        if isinstance(owner, Node):
            return _layer(owner, reason)
        return Blocker(
            "output" if owner is self.model.graph else "tensor", use.value.name, None, reason
        )

    def _writer(self, value: Value, reason: str) -> Blocker:
        if value.weight:
            return Blocker("weight", value.name, None, reason)
        if value.producer:
            return _layer(value.producer, reason)
        return Blocker(
            "input" if value in self.model.graph.inputs else "tensor", value.name, None, reason
        )

    def _fixed(self, node: Node) -> str:
        """Says why a node has no rule."""
        if node.sealed:
            return "is left as it is, since something refers to its tensors by name"
        if not self.stripped.may_change(node):
            return self.stripped.kept.get(node, _EXCLUDED)
        if node.callee or node.bodies:
            return _BOUNDARY
        if OPS[node.op].reshapes and not node.opaque:
            read, written = (v.shape if v else None for v in (node.input(0), node.output(0)))
            if read is None or written is None or numel(read) != numel(written):
                return "its sizes are not known well enough to tell which axes it splits or merges"
            return "regroups the elements across the axes that move"
        if node.op == "Transpose" and not node.opaque:
            return "cannot be merged with it"
        return (self.candidates.reasons.get(node) or _BOUNDARY).removeprefix("it ")

    def _limit(self, node: Node, end: End, layout: Layout) -> str:
        """Says why a node that has a rule has no candidate with `layout` at this end."""
        if node.callee or node.bodies:
            stacks = len({len(port.value.shape or ()) for port in end[0].ports}) > 1
            return "keeps the axis of its trips whole and first" if stacks else _BOUNDARY
        offers = self._offers(node, end, layout, self.candidates.context)
        limit = self.stripped.max_rank
        if not offers:
            need = OPS[node.op].needs(node) or _misfit(end, layout)
            if _is_integer_product(node):
                return f"{need}, and being quantized it has no other form"
            return need + f", and {_WHOLE}" * self._is_held_by_its_group(node, end, layout)
        target = self.candidates.costs.target
        verdicts = [self.candidates.judge(end[0], each) for each in offers]
        if all(any(map(target.forbids, each.traits)) for each in verdicts):
            trait = next(filter(target.forbids, verdicts[0].traits))
            return f"has a form for the other layout, but {target.name} forbids {trait}"
        if all(choice.rewrites for choice in offers) and self.candidates.context_of(node).one_node:
            return ", and ".join(filter(None, (OPS[node.op].needs(node), _WHOLE)))
        rank = min(max(len(each.shape) for each in choice.layouts) for choice in offers)
        if rank > limit:
            return f"would need rank {rank} in the other layout, and the limit is {limit}"
        if (axes := target.axes.get(node.op)) is not None:
            return f"{target.name} lets it work only along the axes {list(axes)}"
        if len(end[0].domain.entries) >= (most := self.candidates.most):
            return f"holds its limit of {most} candidate layouts, without the other one"
        return "has no candidate in the other layout that its other operands can reach"

    def _is_held_by_its_group(self, node: Node, end: End, layout: Layout) -> bool:
        """Tells whether some rewrite would give the node `layout` if it were not quantized."""
        free, held = self.rewriting.context, self.rewriting.context_of(node)
        return (
            held != free
            and bool(self._offers(node, end, layout, free))
            and not self._offers(node, end, layout, held)
        )

    def _offers(self, node: Node, end: End, layout: Layout, context: Context) -> list[Candidate]:
        """Asks the node's rule for its candidates with `layout`, and applies no limits to them."""
        layer, index = end
        order = between(layer.domain.views[index], layout.order)
        if order is None:
            return []
        rule = rule_for(node, context, self.candidates.custom)
        return [
            choice
            for proposer in rule.proposers
            for choice in proposer(index, Layout(order, layout.shape))
            if choice.layouts[index].order == order
        ]

    def neighbours(self, transpose: Node) -> tuple[Blocker, Blocker]:
        """Names what lies on either side of a Transpose that takes no part in planning."""
        read, written = transpose.reads()[0], transpose.output(0)
        before, reads = self._writer(read, "gives its input"), "takes its result"
        if written and self.readers[written]:
            return before, _layer(self.readers[written][0], reads)
        name = written.name if written else ""
        if written in self.model.graph.outputs:
            return before, Blocker("output", name, None, _INTERFACE)
        return before, Blocker("tensor", name, None, "is its result")

    def unmoved(self, transpose: Node) -> str:
        """Says why a Transpose takes no part in planning."""
        written = transpose.output(0)
        if not self.stripped.may_change(transpose):
            return self.stripped.kept.get(transpose, _EXCLUDED)
        if transpose.opaque:
            return "no rule covers this version of it, or a caller sets its perm"
        if written is None or written.shape is None:
            return "the rank of its input is not known"
        alias = self.stripped.aliases.get(written)
        if alias and alias.source.value is not written:
            return "nothing reads its result"
        if alias is None:
            return "its result is known, but cannot be written down as a constant"
        return (
            f"it cannot be merged with the Transpose before it within rank {self.stripped.max_rank}"
        )


def _is_integer_product(node: Node) -> bool:
    factors = map(node.input, OPS[node.op].weights if OPS[node.op].mult_adds else ())
    return any(each and each.dtype in (TensorProto.INT8, TensorProto.UINT8) for each in factors)


def _misfit(end: End, layout: Layout) -> str:
    """Says why an op that takes its axes in any order still cannot take `layout`."""
    port = end[0].ports[end[1]]
    order = between(end[0].domain.views[end[1]], layout.order)
    if order is None or shape_after(dims_of(port.value), order) is None:
        return "needs an axis whole that the other layout breaks up"
    return "its rule has no form for the other layout"


def _layer(node: Node, reason: str) -> Blocker:
    return Blocker("layer", node.label, node.op, reason)

"""Lays the edges of one source anew: each layout that is read is made once, when first needed."""

from collections.abc import Collection, Iterator

from layoutopt.files.weights import PermutedWeight
from layoutopt.ir.dims import static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.names import Perm, moved
from layoutopt.ir.orders import (
    Layout,
    Move,
    Order,
    as_perm,
    between,
    compose,
    dims_of,
    finest_move,
    permuted,
    real_dims,
)
from layoutopt.ops.blocks import BLOCK_OPS
from layoutopt.ops.registry import OPS
from layoutopt.plan.edges import limits_of
from layoutopt.plan.routes import route
from layoutopt.plan.strip import LayerGraph, Source
from layoutopt.report import Rewritten
from layoutopt.rewrite.dim_writer import DimWriter, Unbuildable
from layoutopt.rewrite.reshapes import reshape

_MAX_REVIVED = 16


class Edges:
    """The tensors that hold one source. All layouts are relative to that source."""

    def __init__(
        self, source: Source, stripped: LayerGraph, sizes: DimWriter, named: Collection[Value]
    ) -> None:
        """Of old tensors that are equal, one that is in `named` lives on."""
        self.source, self.aliases, self.limits = (
            source,
            stripped.aliases,
            limits_of(source, stripped),
        )
        self.sizes, self.builder = sizes, sizes.builder
        self.old = [
            source.value,
            *(value for node in source.nodes for value in node.outputs if value),
        ]
        self.originals: dict[tuple[Value, Layout], Value] = {}
        for value in sorted(self.old, key=lambda value: value not in named):
            self.originals.setdefault((self.aliases[value].stage, self.layout_of(value)), value)
        self.stage = source.value
        """Activations run one after another, and everything else reads the last."""
        self.written: Layout = self.layout_of(source.value)
        self.held: dict[Layout, Value] = {}
        self.by_order: dict[Order, Value] = {}
        self.stages: dict[Value, Value] = {}
        """For each stage, the tensor that is written in its place."""
        self.rewritten: list[Rewritten] = []
        self.max_rank, self.traits = stripped.options.max_rank, list[str]()

    def layout_of(self, value: Value) -> Layout:
        return Layout(self.aliases[value].order, dims_of(value))

    def forget(self, values: Collection[Value]) -> None:
        """Keeps new tensors from taking the place of these old ones."""
        self.originals = {key: old for key, old in self.originals.items() if old not in values}

    def start(self, stage: Value, layout: Layout | None = None, fixed: bool = False) -> Value:
        """The tensor to write for `stage`. If `fixed` and in its old layout, it is the old one."""
        self.stage, self.written = stage, layout or self.written
        self.held, self.by_order = {}, {}
        unchanged = fixed and self.written == self.layout_of(stage)
        value = stage if unchanged else self._tensor(self.written)
        self.stages[stage] = value
        return self._hold(self.written, value)

    def start_weight(self, layout: Layout) -> None:
        """Stores a large constant in a new layout. It is permuted when the model is written."""
        old, shape = self.source.value, static(real_dims(layout.shape))
        assert old.weight is not None and shape is not None
        step = finest_move(layout.order) if layout.order else None
        split, perm = (static(real_dims(step.shape)), step.perm) if step else ((-1,), (0,))
        weight = PermutedWeight(old.weight, split or (), perm, shape)
        value = self.builder.store(self.builder.namer.fresh(self._name(layout)), weight)
        self.builder.defined.remove(old)  # were it read again, it would be stored twice
        self.forget([old])
        self.written, self.stages[old] = layout, value
        self._hold(layout, value)

    def fetch(self, layout: Layout, old: Value | None = None) -> Value:
        """The source in `layout`. `old` is the tensor that had that layout before, if any."""
        if old in self.builder.defined and old and self.aliases[old].stage is self.stage:
            return old
        if layout in self.held:
            return self.held[layout]
        old = old or self.originals.get((self.stage, layout))
        if old and self._revive(old):
            return old
        if layout.order not in self.by_order:
            self._reorder(layout)
        return self._reshaped(self.by_order[layout.order], layout)

    def _reorder(self, target: Layout) -> None:
        data, order = self.held[self.written], self.written.order
        if (found := route(self.written, target, self.limits)) is None:
            raise Unbuildable
        for step in found.steps:
            data = self._reshaped(data, Layout(order, step.shape))
            if isinstance(step, Move):
                op, attributes = "Transpose", {"perm": [*step.perm]}
                after = compose(order, permuted(*step))
                self.traits += ["high-rank-transpose"] * (len(step.perm) > self.limits.usual_rank)
            else:
                op, attributes, after = step.op, step.attributes, target.order
                replaced = (node.label for node in self.source.nodes if node.op == "Transpose")
                self.rewritten.append(
                    Rewritten(next(replaced, data.name), "Transpose", "depth-to-space")
                )
            if after is None:
                raise Unbuildable
            result, order = (
                Layout(target.order if step is found.steps[-1] else after, step.result),
                after,
            )
            data = self.held.get(result) or self._hold(
                result, self.builder.add(op, [data], self._tensor(result), attributes)
            )

    def _reshaped(self, data: Value, layout: Layout) -> Value:
        if layout not in self.held:
            self._hold(layout, reshape(self.sizes, data, self._tensor(layout)))
        return self.held[layout]

    def _revive(self, old: Value) -> bool:
        """Puts back the nodes that made `old`, if they start from a tensor that still exists and
        move the data no more often than the plan does."""
        defined, chain, value = self.builder.defined, list[Node](), old
        while value not in defined:
            node = value.producer
            if value is self.stage or node is None or len(chain) == _MAX_REVIVED:
                return False
            value, *arguments = node.reads()
            if not defined.issuperset(arguments):
                return False
            chain.append(node)
        layout = self.layout_of(old)
        movers = [node.op for node in chain if not OPS[node.op].reshapes]
        found = route(self.written, layout, self.limits)
        if found and len(movers) > len(found.steps) * (layout.order not in self.by_order):
            return False
        if found and found.steps and "Transpose" in movers and not found.transposes:
            return False
        if found and self.aliases[old].rank > (self.max_rank or self.aliases[old].rank):
            return False
        for node in reversed(chain):
            self.builder.append(node)
            for output in filter(None, node.outputs):
                self._hold(self.layout_of(output), output)
        return True

    def _hold(self, layout: Layout, value: Value) -> Value:
        self.held.setdefault(layout, value)
        self.by_order.setdefault(layout.order, value)
        return value

    def _tensor(self, layout: Layout) -> Value:
        """The old tensor that equals the present stage in `layout`, or else a new one."""
        old = self.originals.get((self.stage, layout))
        if old is not None and old not in self.builder.defined:
            return old
        return self.builder.value(self._name(layout), self.stage.dtype, real_dims(layout.shape))

    def _name(self, layout: Layout) -> str:
        return moved(self.stage.name, self._perm(self.stage, layout))

    def _perm(self, old: Value, layout: Layout) -> Perm | None:
        order = between(self.aliases[old].order, layout.order)
        return None if order is None else as_perm(dims_of(old), Layout(order, layout.shape))

    def gone(self) -> Iterator[tuple[Value, Value, Perm | None]]:
        """Each old tensor that no longer exists, the one that holds its elements, and the perm."""
        for old in self.old:
            if old not in self.builder.defined:
                yield old, self.stages[self.aliases[old].stage], self._perm(old, self.written)

    def dissolved(self) -> Iterator[Rewritten]:
        """The DepthToSpace and SpaceToDepth nodes that are now part of a Transpose."""
        for node in self.source.nodes:
            if node.op in BLOCK_OPS and node.outputs[0] not in self.builder.defined:
                yield Rewritten(node.label, node.op, "depth-to-space")

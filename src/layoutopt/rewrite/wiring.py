"""Lays the edges of one source anew: each layout that is read is made once, when first needed."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from layoutopt.files.weights import PermutedWeight
from layoutopt.ir.dims import static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.names import Perm, inverse, moved, moves_one_axis
from layoutopt.ir.operands import transpose_perm
from layoutopt.ir.orders import (
    Layout,
    Move,
    Order,
    as_perm,
    between,
    compose,
    dims_of,
    finest_move,
    natural,
    permuted,
    real_dims,
)
from layoutopt.ops.blocks import BLOCK_OPS
from layoutopt.ops.registry import OPS
from layoutopt.plan.edges import limits_of
from layoutopt.plan.routes import route
from layoutopt.plan.strip import LayerGraph, Source
from layoutopt.report import Rewritten
from layoutopt.rewrite.builder import Builder
from layoutopt.rewrite.dim_writer import DimWriter, Unbuildable
from layoutopt.rewrite.reshapes import reshape
from layoutopt.target.kernels import as_tokens, channels_last_perm, turned

_MAX_REVIVED = 16


@dataclass(eq=False)
class WiringSite:
    """What the edges of one scope share."""

    stripped: LayerGraph
    sizes: DimWriter
    builder: Builder
    named: Collection[Value]
    """Of old tensors that are equal, one of these lives on."""
    originals: dict[tuple[Value, Layout], Value] = field(default_factory=dict)
    """The old tensor that holds a stage in a layout."""
    stages: dict[Value, Value] = field(default_factory=dict)
    """For each stage, the tensor that is written in its place."""
    traits: list[str] = field(default_factory=list)
    blocks: dict[Source, list[Rewritten]] = field(default_factory=dict)
    """The Transposes that have become a DepthToSpace or SpaceToDepth."""


class Wiring:
    """The tensors that hold one source. All layouts are relative to that source."""

    __slots__ = ("aliases", "held", "is_turned", "limits", "site", "source", "stage", "written")

    def __init__(self, source: Source, site: WiringSite, is_turned: bool) -> None:
        """`is_turned` says that the consumer holds the writer's result channels last."""
        self.is_turned = is_turned
        self.source, self.site, self.aliases = source, site, site.stripped.aliases
        self.limits = limits_of(source, site.stripped)
        for value in self._old():
            first = site.originals.setdefault(key := self._key(value), value)
            if value in site.named and first not in site.named:
                site.originals[key] = value
        self.stage = source.value
        """Activations run one after another, and everything else reads the last."""
        self.written: Layout = natural(source.value)
        self.held: dict[Layout, Value] = {}

    def _old(self) -> list[Value]:
        return [self.source.value, *filter(None, [node.outputs[0] for node in self.source.nodes])]

    def _key(self, old: Value) -> tuple[Value, Layout]:
        return self.aliases[old].stage, self.layout_of(old)

    def layout_of(self, value: Value) -> Layout:
        return Layout(self.aliases[value].order, dims_of(value))

    def forget(self, values: Collection[Value]) -> None:
        """Keeps new tensors from taking the place of these old ones."""
        for key in map(self._key, self._old()):
            if self.site.originals.get(key) in values:
                del self.site.originals[key]

    def start(self, stage: Value, layout: Layout | None = None, fixed: bool = False) -> Value:
        """The tensor to write for `stage`. If `fixed` and in its old layout, it is the old one."""
        self.stage, self.written = stage, layout or self.written
        self.held = {}
        unchanged = fixed and self.written == self.layout_of(stage)
        value = stage if unchanged else self._tensor(self.written)
        self.site.stages[stage] = value
        return self._hold(self.written, value)

    def start_weight(self, layout: Layout) -> None:
        """Stores a large constant in a new layout. It is permuted when the model is written."""
        old, shape = self.source.value, static(real_dims(layout.shape))
        assert old.weight is not None and shape is not None
        step = finest_move(layout.order) if layout.order else None
        split, perm = (static(real_dims(step.shape)), step.perm) if step else ((-1,), (0,))
        weight = PermutedWeight(old.weight, split or (), perm, shape)
        value = self.site.builder.store(self.site.builder.namer.fresh(self._name(layout)), weight)
        self.site.builder.defined.remove(old)  # were it read again, it would be stored twice
        self.forget([old])
        self.written, self.site.stages[old] = layout, value
        self._hold(layout, value)

    def fetch(self, layout: Layout, old: Value | None = None, is_turned: bool = False) -> Value:
        """The source in `layout`. `old` is the tensor that had that layout before, if any.

        A consumer cancels its own Transposes only against those right beside a turned op. So a
        tensor leaves and enters such an op by way of the layout that the consumer holds it in.
        """
        if old in self.site.builder.defined and old and self.aliases[old].stage is self.stage:
            return old
        if layout in self.held:
            return self.held[layout]
        last = turned(layout) if is_turned else None
        start = self._start(last or layout)
        is_plain = not self.is_turned and layout.order == start.order
        if last and self.source.is_blocked:  # a reorder takes in no Transpose but its own
            is_plain = self.is_turned or last.order != start.order
        if last and not is_plain and route(start, last, self.limits):
            perm = inverse(channels_last_perm(len(layout.shape)))
            return self._moved("Transpose", self.fetch(last), layout, perm=[*perm])
        old = old or self.site.originals.get((self.stage, layout))
        if old and self._revive(old):
            return old
        if layout is start and not self.source.is_blocked and start is not self.written:
            self._reorder(layout)  # a Reshape might do, but would cancel nothing
            return self.held[layout]
        if (data := self._in_order(layout.order)) is None:
            self._reorder(layout)
            data = self._in_order(layout.order)
        assert data is not None
        return self._reshaped(data, layout)

    def _in_order(self, order: Order) -> Value | None:
        """The first tensor that was made in this order."""
        for layout, value in self.held.items():
            if layout.order == order:
                return value
        return None

    def _start(self, target: Layout) -> Layout:
        """The layout in which the consumer has what is written, on its way to `target`."""
        last = turned(self.written) if self.is_turned else None
        if not last or (self.source.is_blocked and last.order != target.order):
            return self.written
        return as_tokens(last) if self.site.stripped.options.target.exits_as_tokens else last

    def _moved(self, op: str, data: Value, layout: Layout, **attributes: Any) -> Value:
        if layout not in self.held:
            self._hold(
                layout, self.site.builder.add(op, [data], self._tensor(layout), **attributes)
            )
        return self.held[layout]

    def _reorder(self, target: Layout) -> None:
        data, start = self.held[self.written], self._start(target)
        if (found := route(start, target, self.limits)) is None:
            raise Unbuildable
        if start is not self.written:
            data = self._reshaped(data, turned(start, back=True) or self.written)
            data = self._moved(
                "Transpose", data, start, perm=[*channels_last_perm(len(start.shape))]
            )
        order = start.order
        for step in found.steps:
            data = self._reshaped(data, Layout(order, step.shape))
            if isinstance(step, Move):
                attributes: dict[str, Any]
                op, attributes = "Transpose", {"perm": [*step.perm]}
                after = compose(order, permuted(*step))
                if len(step.perm) > self.limits.usual_rank:
                    self.site.traits.append("high-rank-transpose")
            else:
                op, attributes, after = step.op, dict(step.attributes), target.order
                replaced = (node.label for node in self.source.nodes if node.op == "Transpose")
                self.site.blocks.setdefault(self.source, []).append(
                    Rewritten(next(replaced, data.name), "Transpose", "depth-to-space")
                )
            if after is None:
                raise Unbuildable
            order = target.order if step is found.steps[-1] else after
            data = self._moved(op, data, Layout(order, step.result), **attributes)

    def _reshaped(self, data: Value, layout: Layout) -> Value:
        if layout not in self.held:
            self._hold(layout, reshape(self.site.sizes, data, self._tensor(layout)))
        return self.held[layout]

    def _revive(self, old: Value) -> bool:
        """Puts back the nodes that made `old`, if they start from a tensor that still exists and
        move the data no more often than the plan does."""
        defined, chain, value = self.site.builder.defined, list[Node](), old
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
        found = route(self._start(layout), layout, self.limits)
        perms = (transpose_perm(node) for node in chain if node.op == "Transpose")
        is_slow = self.limits.plainest and not all(map(moves_one_axis, perms))
        if found and movers and (self.is_turned or is_slow):
            return False
        if found and len(movers) > len(found.steps) * (self._in_order(layout.order) is None):
            return False
        if found and found.steps and "Transpose" in movers and not found.transposes:
            return False
        rank = self.aliases[old].rank
        if found and rank > (self.site.stripped.options.max_rank or rank):
            return False
        for node in reversed(chain):
            self.site.builder.append(node)
            for output in filter(None, node.outputs):
                self._hold(self.layout_of(output), output)
        return True

    def _hold(self, layout: Layout, value: Value) -> Value:
        self.held.setdefault(layout, value)
        return value

    def _tensor(self, layout: Layout) -> Value:
        """The old tensor that equals the present stage in `layout`, or else a new one."""
        old = self.site.originals.get((self.stage, layout))
        if old is not None and old not in self.site.builder.defined:
            return old
        return self.site.builder.value(
            self._name(layout), self.stage.dtype, real_dims(layout.shape)
        )

    def _name(self, layout: Layout) -> str:
        return moved(self.stage.name, self._perm(self.stage, layout))

    def _perm(self, old: Value, layout: Layout) -> Perm | None:
        order = between(self.aliases[old].order, layout.order)
        return None if order is None else as_perm(dims_of(old), Layout(order, layout.shape))

    def gone(self) -> Iterator[tuple[Value, Value, Perm | None]]:
        """Each old tensor that no longer exists, the one that holds its elements, and the perm."""
        for old in self._old():
            if old not in self.site.builder.defined:
                yield old, self.site.stages[self.aliases[old].stage], self._perm(old, self.written)

    def rewritten(self) -> Iterator[Rewritten]:
        """The Transposes that are now a DepthToSpace or SpaceToDepth, and the other way round."""
        yield from self.site.blocks.get(self.source, ())
        for node in self.source.nodes:
            if node.op in BLOCK_OPS and node.outputs[0] not in self.site.builder.defined:
                yield Rewritten(node.label, node.op, "depth-to-space")

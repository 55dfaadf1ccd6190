"""Predicts which moves a consumer executes for a model, once it has added and cancelled its own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from layoutopt.ir.dims import Shape, numel
from layoutopt.ir.model import Graph, Model, Node, Value, readers_of
from layoutopt.ir.names import Perm, inverse
from layoutopt.ir.operands import transpose_perm
from layoutopt.ir.orders import Move, Regroup, dims_of, permuted
from layoutopt.ops.blocks import BLOCK_OPS, BlockMove
from layoutopt.ops.elementwise import is_elementwise
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.target.features import Reorder, Step
from layoutopt.target.fusions import is_absorbed
from layoutopt.target.kernels import can_stay_blocked, channels_last_perm, is_turned, variables
from layoutopt.target.limits import is_folded
from layoutopt.target.model import Target


class ExecutedMove(NamedTuple):
    step: Step
    value: Value
    """A tensor of the model that holds the elements which it moves."""
    graph: Graph
    is_absorbed: bool = False
    """Its reader runs it at no cost."""


@dataclass
class Execution:
    moves: list[ExecutedMove] = field(default_factory=list)
    pushed: dict[Node, Perm] = field(default_factory=dict)
    """For each layer that the consumer runs in another layout, the perm that leads there."""
    blocked: set[Node] = field(default_factory=set)
    """The nodes other than kernels that run on blocked tensors."""


def step_of(node: Node) -> Step | None:
    """What a node does, if it only moves data."""
    is_move = node.op == "Transpose" or node.op in BLOCK_OPS
    if not is_move and (not OPS[node.op].reshapes or node.op == "Identity"):
        return None
    before, after = (dims_of(v) if v and v.shape else () for v in (node.input(0), node.output(0)))
    if node.op == "Transpose":
        return Move(before, transpose_perm(node) if before and after else ())
    return BlockMove(node.op, (), before, after) if is_move else Regroup(before, after)


def execution_of(model: Model, target: Target) -> Execution:
    """The model's shapes have been inferred. It takes one pass over the nodes."""
    execution = Execution()
    for graph in model.scopes():
        if target.is_blocked:
            _Blocker(graph, target, execution).run()
        elif target.pushes_through or target.turned_ops:
            _Pusher(graph, target, execution).run()
        else:
            execution.moves += _as_written(graph, target)
    return execution


def _as_written(graph: Graph, target: Target) -> Iterator[ExecutedMove]:
    readers = None
    for node in graph.nodes:
        if (step := step_of(node)) and (result := node.output(0)):
            if isinstance(step, Move) and target.absorbs:
                readers = readers or readers_of(graph.nodes)
                yield ExecutedMove(step, result, graph, is_absorbed(node, readers, target))
            elif isinstance(step, Move) or result.data is None:
                yield ExecutedMove(step, result, graph)


class _Pusher:
    """Carries each Transpose forward, as onnxruntime's optimizer does, until some node needs it."""

    def __init__(self, graph: Graph, target: Target, execution: Execution) -> None:
        self.graph, self.target, self.execution = graph, target, execution
        self.owed: dict[Value, tuple[Value, Perm]] = {}
        """For a tensor that has not been made: the stored one, and the perm that would make it."""
        self.made: set[tuple[Value, Perm]] = set()
        self.nodes = [n for n in graph.nodes if n.outputs and not is_folded(n) and n.op != "Shape"]
        self.leading: set[Value | None] = set()
        """The tensors from which a Transpose could be pushed until it meets another."""
        for node in reversed(self.nodes):
            leads = not self.leading.isdisjoint(node.outputs) and self._passes(node)
            if leads or node.op == "Transpose" or is_turned(node, target):
                self.leading.update(node.inputs)

    def run(self) -> None:
        turns_images = "image-interface" in self.target.absorbs and not self.graph.captures
        for value in self.graph.inputs if turns_images else ():
            if _rank(value) == 4 and dims_of(value)[1] in (1, 2, 3, 4):
                self.owed[value] = value, _FIRST[4]
        moves = _as_written(self.graph, self.target)
        absorbed = {move.value: move for move in moves if move.is_absorbed}
        for node in self.nodes:
            data, result = node.input(0), node.output(0)
            if not data or not result:
                self._run(node, [], (), ())
            elif result in absorbed and data not in self.owed:
                self.execution.moves.append(absorbed[result])
            elif node.op == "Transpose" and data.shape and result.shape:
                self.owed[result] = self._owed(data, transpose_perm(node))
            elif is_turned(node, self.target):
                last = channels_last_perm(_rank(result))
                self._run(node, [data], last, last)
            elif OPS[node.op].reshapes and (perm := self._perm_past_reshape(data, result)):
                self._run(node, [data], inverse(self._owed(data)[1]), perm)
            elif perm := self._perm_to_push(node):
                self.execution.pushed[node] = perm
                self._run(node, node.reads(), perm, perm)
            else:
                self._run(node, [], (), ())
        for value in self.graph.outputs:
            if not turns_images or self._owed(value)[1] != _FIRST[4]:
                self._make(value, ())

    def _passes(self, node: Node) -> bool:
        listed = self.target.pushes_through
        if node.op in listed or OPS[node.op].activation:
            return True
        if node.op == "ReduceMean" and "pixel-mean" in listed:
            before, after = (v.shape or () for v in (node.reads()[0], *node.outputs) if v)
            return before[1:2] == after[1:2]
        return "elementwise" in listed and is_elementwise(node.op)

    def _perm_to_push(self, node: Node) -> Perm | None:
        """The layout to run in, if the consumer finds that worth it."""
        values = [value for value in node.reads() if not is_constant(value)]
        rank = max(map(_rank, values), default=0)
        perms = [self._owed(value)[1] for value in values if _rank(value) == rank]
        moved = [perm for perm in perms if perm != tuple(range(rank))]
        if not moved or not self._passes(node):
            return None
        best = max(moved, key=moved.count)
        is_usual = _FIRST.get(rank) in (best, inverse(best)) and node.op != "Concat"
        meets = 2 * perms.count(best) > len(perms) and not self.leading.isdisjoint(node.outputs)
        is_eager = is_usual and "eagerly" in self.target.pushes_through
        return inverse(best) if is_eager or meets or len(perms) == perms.count(best) > 1 else None

    def _perm_past_reshape(self, data: Value, result: Value) -> Perm | None:
        """The layout of a Reshape's result, if the consumer lets its input stay as it is stored."""
        listed, perm = self.target.pushes_through, self._owed(data)[1]
        if data not in self.owed or _rank(result) not in _FIRST or _rank(data) not in _FIRST:
            return None
        old, new, leads = dims_of(data), dims_of(result), result in self.leading
        either_way = "pixel-reshape" in listed and leads and old[0] == new[0]
        to_tokens = "pixel-merge" in listed and leads and old[0] == new[0] and len(new) == 3
        if (either_way or to_tokens) and perm == _FIRST[len(old)] and old[1] == new[1]:
            return inverse(_FIRST[len(new)])
        if either_way and inverse(perm) == _FIRST[len(old)] and old[-1] == new[-1]:
            return _FIRST[len(new)]
        if "axis-split" in listed and (leads or _FIRST[len(old)] in (perm, inverse(perm))):
            parts = _split_axes(old, new)
            return tuple(part for axis in inverse(perm) for part in parts[axis]) if parts else None
        return None

    def _run(self, node: Node, moved: list[Value], before: Perm, after: Perm) -> None:
        """Runs a node with some inputs transposed by `before`, and its results by `after`."""
        for value in node.reads():
            fits = value in moved and _rank(value) == len(before)
            if (fits or value in self.owed) and not is_constant(value):
                self._make(value, before if fits else ())
        for value in filter(None, node.outputs):
            if after and _rank(value) == len(after):
                self.owed[value] = value, inverse(after)
        is_run = before == after == () or OPS[node.op].reshapes
        if (step := step_of(node)) and (result := node.output(0)) and is_run:
            self.execution.moves.append(ExecutedMove(step, result, self.graph))

    def _owed(self, value: Value, perm: Perm = ()) -> tuple[Value, Perm]:
        """The stored tensor, and the one perm that gives `value` transposed by `perm`."""
        stored, first = self.owed.get(value) or (value, tuple(range(_rank(value))))
        return stored, tuple(first[axis] for axis in perm) if perm else first

    def _make(self, value: Value, perm: Perm) -> None:
        _, total = wanted = self._owed(value, perm)
        if total != tuple(range(len(total))) and wanted not in self.made:
            self.made.add(wanted)
            shape = tuple(dims_of(value)[axis] for axis in inverse(self._owed(value)[1]))
            step = Move(shape, total)
            is_idle = "size-one-axes" in self.target.absorbs and not permuted(*step)
            self.execution.moves.append(
                ExecutedMove(Regroup(shape, step.result) if is_idle else step, value, self.graph)
            )


class _Blocker:
    """Keeps the results of kernels blocked for as long as their readers can take them so."""

    def __init__(self, graph: Graph, target: Target, execution: Execution) -> None:
        self.graph, self.target, self.execution = graph, target, execution
        self.blocked: set[Value] = set()
        self.reordered: set[tuple[Value, Reorder]] = set()
        self.readers = readers_of(node for node in graph.nodes if node.op != "Shape")
        self.taken_in: set[Node] = set()
        """The moves that a reorder does on its way."""

    def run(self) -> None:
        for node in self.graph.nodes:
            if is_folded(node) or node.op == "Shape":
                continue
            reads, wanted = variables(node.reads()), list[Value]()
            held = [value in self.blocked for value in reads]
            if is_turned(node, self.target):
                wanted = reads[:1]
            elif any(held) and can_stay_blocked(node, self.target):
                wanted = reads if all(held) or "eagerly" in self.target.pushes_through else []
                self.execution.blocked.update([node] if wanted else [])
            self.blocked.update(filter(None, node.outputs if wanted else ()))
            for value in reads:
                if (value in self.blocked) != (value in wanted):
                    self._reorder(value, node)
        for value in self.graph.outputs:
            if value in self.blocked:
                self._reorder(value, None)
        moves = _as_written(self.graph, self.target)
        self.execution.moves += [m for m in moves if m.value.producer not in self.taken_in]

    def _reorder(self, value: Value, reader: Node | None) -> None:
        is_leaving = value in self.blocked
        beside, taken = reader if is_leaving else value.producer, list[Node]()
        if beside and "pixel-merge" in self.target.pushes_through and _merges_pixels(beside):
            taken, after = [beside] * is_leaving, self.readers[beside.outputs[0] or value]
            further = after if is_leaving else [beside.reads()[0].producer]
            beside = further[0] if len(further) == 1 else None
        perm = transpose_perm(beside) if beside and beside.op == "Transpose" else ()
        is_last = _FIRST.get(len(perm)) == (inverse(perm) if is_leaving else perm)
        if beside and is_last:
            self.taken_in.update([beside, *taken])
        step = Reorder(dims_of(value), is_last, is_last and is_leaving and not taken)
        if (value, step) not in self.reordered:
            self.reordered.add((value, step))
            self.execution.moves.append(ExecutedMove(step, value, self.graph))


def _merges_pixels(node: Node) -> bool:
    """Whether it is a Reshape between a channels-first image and the same with flat pixels."""
    old, new = ((value and value.shape) or () for value in (node.input(0), node.output(0)))
    return bool(OPS[node.op].reshapes) and {len(old), len(new)} == {3, 4} and old[:2] == new[:2]


_FIRST = {rank: inverse(channels_last_perm(rank)) for rank in range(3, 7)}
"""For each rank, the perm from channels last to channels first."""


def _rank(value: Value) -> int:
    return len(value.shape or ())


def _split_axes(old: Shape, new: Shape) -> list[range] | None:
    """For each old axis the new ones that it becomes, if a Reshape only splits axes."""
    parts, start = [], 0
    for dim in old:
        ends = (end for end in range(start + 1, len(new) + 1) if numel(new[start:end]) == dim)
        if (end := next(ends, None)) is None:
            return None
        parts.append(range(start, start := end))
    return parts if start == len(new) > len(old) else None

"""Predicts which moves a consumer executes for a model, once it has added and cancelled its own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from layoutopt.ir.model import Graph, Model, Node, Value, readers_of
from layoutopt.ir.names import Perm, inverse
from layoutopt.ir.operands import transpose_perm
from layoutopt.ir.orders import Move, Regroup, dims_of
from layoutopt.ops.blocks import BLOCK_OPS, BlockMove
from layoutopt.ops.elementwise import is_elementwise
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.target.fusions import is_absorbed
from layoutopt.target.kernels import channels_last_perm, is_turned
from layoutopt.target.model import Target

Step = Move | BlockMove | Regroup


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
        if target.pushes_through or target.turned_ops:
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
                yield ExecutedMove(step, result, graph, is_absorbed(node, readers))
            elif isinstance(step, Move) or result.data is None:
                yield ExecutedMove(step, result, graph)


class _Pusher:
    """Carries each Transpose forward, as onnxruntime's providers do, until some node needs it."""

    def __init__(self, graph: Graph, target: Target, execution: Execution) -> None:
        self.graph, self.target, self.execution = graph, target, execution
        self.owed: dict[Value, tuple[Value, Perm]] = {}
        """For a tensor that has not been made: the stored one, and the perm that would make it."""
        self.made: set[tuple[Value, Perm]] = set()

    def run(self) -> None:
        for node in self.graph.nodes:
            data, result = node.input(0), node.output(0)
            if not result or result.data is not None or is_constant(result):
                continue
            if node.op == "Transpose" and data and data.shape and result.shape:
                self.owed[result] = self._owed(data, transpose_perm(node))
            elif is_turned(node, self.target):
                self._run_permuted(node, [*node.reads()[:1]], channels_last_perm(_rank(result)))
            elif perm := self._perm_to_push(node):
                self.execution.pushed[node] = perm
                self._run_permuted(node, node.reads(), perm)
            else:
                self._run_permuted(node, [], ())
                if step := step_of(node):
                    self.execution.moves.append(ExecutedMove(step, result, self.graph))
        for value in self.graph.outputs:
            self._make(value, ())

    def _perm_to_push(self, node: Node) -> Perm | None:
        """The layout to run in, if that spares more Transposes before the node than it needs."""
        listed = self.target.pushes_through
        if node.op not in listed and not ("elementwise" in listed and is_elementwise(node.op)):
            return None
        values = [value for value in node.reads() if _real_rank(value) > 1]
        perms = [self.owed.get(v, (v, None))[1] for v in values if not is_constant(v)]
        best = max(filter(None, perms), key=perms.count, default=None)
        return inverse(best) if best and perms.count(best) > perms.count(None) else None

    def _run_permuted(self, node: Node, permuted: list[Value], perm: Perm) -> None:
        for value in node.reads():
            fits = value in permuted and _rank(value) == len(perm)
            if (fits or value in self.owed) and not is_constant(value):
                self._make(value, perm if fits else ())
        for value in filter(None, node.outputs):
            if perm and _rank(value) == len(perm):
                self.owed[value] = value, inverse(perm)

    def _owed(self, value: Value, perm: Perm) -> tuple[Value, Perm]:
        """The stored tensor, and the one perm that gives `value` transposed by `perm`."""
        stored, first = self.owed.get(value) or (value, tuple(range(_rank(value))))
        return stored, tuple(first[axis] for axis in perm) if perm else first

    def _make(self, value: Value, perm: Perm) -> None:
        _, total = wanted = self._owed(value, perm)
        if total != tuple(range(len(total))) and wanted not in self.made:
            self.made.add(wanted)
            shape = tuple(dims_of(value)[axis] for axis in inverse(self._owed(value, ())[1]))
            step = Move(shape, total)
            moves = _real_rank(value) > 1
            self.execution.moves.append(
                ExecutedMove(step if moves else Regroup(shape, step.result), value, self.graph)
            )


def _rank(value: Value) -> int:
    return len(value.shape or ())


def _real_rank(value: Value) -> int:
    return _rank(value) - (value.shape or ()).count(1)

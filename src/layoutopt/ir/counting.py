"""Counts Transposes, nodes and the bytes that the Transposes move."""

from collections import Counter
from collections.abc import Iterator

from layoutopt.ir.dims import is_guess, static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import FunctionKey, Graph, Model, Node

LOOPS = frozenset({"Loop", "Scan", "SequenceMap"})


def runs_of_scopes(model: Model) -> dict[Graph, int]:
    """Counts how often each scope runs: once for each call, times a nominal number of trips."""
    runs: dict[Graph, int] = {}
    calls: Counter[FunctionKey | None] = Counter()
    for key, top in [(None, model.graph), *model.functions.items()]:
        pending = [(top, calls[key] or 1)]
        while pending:
            graph, count = pending.pop()
            runs[graph] = count = min(count, 2**20)
            for node in graph.nodes if model.has_bodies or model.functions else ():
                if node.callee:
                    calls[node.callee] += count
                for body in node.bodies:
                    pending.append((body, count * (nominal_trips(node) if node.op in LOOPS else 1)))
    return runs


def transposes(model: Model) -> Iterator[tuple[Node, int]]:
    """Each Transpose of a model whose shapes are inferred, and the bytes it moves in a run."""
    for graph, runs in runs_of_scopes(model).items():
        for node in graph.nodes:
            if node.op == "Transpose":
                output = node.output(0)
                yield node, runs * nominal_bytes(output) if output else 0


def rests_on_nominal_sizes(model: Model) -> bool:
    """Whether some Transpose has a dim that is not known, or runs in a loop."""
    looped = (body for node in model.nodes() if node.op in LOOPS for body in node.bodies)
    return any(node.op == "Transpose" for body in looped for node in body.nodes) or any(
        static(value.shape) is None for node, _ in transposes(model) for value in node.reads()
    )


def guessed_transposes(model: Model) -> int:
    """Counts the Transposes whose size does not follow from the sizes of the inputs."""
    read = (value for node, _ in transposes(model) for value in node.reads())
    return sum(value.shape is None or any(map(is_guess, value.shape)) for value in read)


def nominal_trips(loop: Node) -> int:
    """How often a Loop or Scan is taken to run its body when bytes are compared."""
    limit = loop.input(0) if loop.op == "Loop" else None
    count = limit.data.item() if limit and limit.data is not None and limit.data.size == 1 else 0
    return count if isinstance(count, int) and 0 < count < 2**20 else 16

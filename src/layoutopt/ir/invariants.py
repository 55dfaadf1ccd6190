"""What must hold of a model between stages. The tests and the fuzzer check it after each."""

import os
from collections.abc import Iterator

from layoutopt.errors import InternalError
from layoutopt.ir.dims import numel, static
from layoutopt.ir.model import Graph, Model, Node, Value

enabled = bool(os.environ.get("LAYOUTOPT_DEBUG"))


def check_invariants(model: Model, stage: str, earlier: Model | None = None) -> None:
    """Raises InternalError, naming the node at fault, if `stage` broke the model `earlier`."""
    if not enabled:
        return
    taken = {value for graph in earlier.scopes() for value in graph.values()} if earlier else set()
    for graph in model.scopes():
        for where, fault in _faults(graph, taken):
            raise InternalError(f"{where}, after the stage {stage!r}", fault)


def _faults(graph: Graph, taken: set[Value]) -> Iterator[tuple[object, str]]:
    defined = {*graph.inputs, *graph.initializers, *(inner for _, inner in graph.captures)}
    yield from ((value, "it belongs to another scope or model too") for value in defined & taken)
    taken |= defined
    for node in graph.nodes:
        for value in node.reads():
            if value not in defined:
                yield node, f"it reads {value.name!r}, which its scope has not defined by then"
        for value in filter(None, node.outputs):
            if value in taken:
                yield node, f"it writes {value.name!r}, which another node or model has too"
            if value.producer is not node:
                yield node, f"{value.name!r} does not name it as its producer"
            defined.add(value)
            taken.add(value)
        if node.proto is None and _loses_elements(node):
            yield node, "its result has another number of elements than its input"
    yield from ((value, "no node writes this output") for value in set(graph.outputs) - defined)


def _loses_elements(node: Node) -> bool:
    if node.op not in ("Reshape", "Transpose"):
        return False
    before, after = (
        static(value.shape) for value in (node.reads()[0], *filter(None, node.outputs))
    )
    return before is not None and after is not None and numel(before) != numel(after)

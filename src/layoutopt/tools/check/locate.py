"""Finds the first tensor that differs, by running both models with their inner tensors exposed.

A tensor of the second model is paired with the one of the first that has its name, or that its
name derives from (see `layoutopt.ir.names`).
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import networkx as nx
import numpy as np

from layoutopt.files.weights import Array
from layoutopt.ir.dtypes import NUMPY_TYPES, nominal_bytes
from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ir.names import Perm, compose_perms, inverse, origin
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.check.compare import compare
from layoutopt.tools.check.result import Comparison, Difference
from layoutopt.tools.check.shaking import Shaken
from layoutopt.tools.check.tolerance import Tolerance
from layoutopt.tools.runtime.clock import Clock
from layoutopt.tools.runtime.subject import Subject, Tensors

_BATCH_BYTES = 2**27
_SHAKEN_RUNS = 8


class _Pair(NamedTuple):
    """A tensor `value` of the second model, which `node` writes, and its `original` in the first.

    `perm` leads from `original` to `value`. It is empty for no change, and None if it is unknown.
    """

    node: Node
    value: Value
    original: str
    perm: Perm | None


def first_difference(
    first: Subject,
    second: Subject,
    feeds: Tensors,
    results: Sequence[Comparison],
    tolerance: Tolerance,
    clock: Clock,
) -> Difference | None:
    """Finds the earliest tensor that differs on `feeds` and leads to a wrong output.

    `results` compare the outputs. If no inner tensor is off, the answer is a wrong output itself.
    Raises RunError if a model does not run with its inner tensors exposed.
    """
    infer_shapes(second.model)
    outputs = {each.name: each.reason or "" for each in results if each.status == "differs"}
    # The caller's atol is in the units of the outputs, and says nothing about inner tensors.
    inner = replace(tolerance, atol=0 if tolerance.atol == 0 else None)
    shaken = Shaken(first)
    for batch in _batches(_pairs(first, second, outputs)):
        if not clock.has_time():
            return None
        originals = [pair.original for pair in batch]
        expected = first.run(feeds, originals)
        runs = list(islice(shaken.runs(feeds, originals), _SHAKEN_RUNS))
        actual = second.run(feeds, [pair.value.name for pair in batch])
        for pair in batch:
            name, node = pair.value.name, pair.node
            bounds = tolerance if name in outputs else inner
            samples = [_aligned(pair, run, actual)[0] for run in runs if bounds.atol is None]
            found = compare(name, *_aligned(pair, expected, actual), None, bounds, samples)
            if found.status == "differs":
                return Difference(name, pair.original, node.op, node.name, found.reason or "")
    for value in second.graph.outputs:
        if value.name in outputs and (writer := value.producer):
            return Difference(value.name, value.name, writer.op, writer.name, outputs[value.name])
    return None


def _pairs(first: Subject, second: Subject, outputs: Collection[str]) -> list[_Pair]:
    """Pairs the tensors that lead to `outputs`, in the running order of the second model."""
    names = [value.name for node in first.graph.nodes for value in node.outputs if value]
    known = {*names, *(value.name for value in first.graph.inputs)}
    relatives = {origin(name)[0]: name for name in names} | {name: name for name in known}
    pairs = []
    for node in _leading_to(second.graph, outputs):
        for value in filter(None, node.outputs):
            if value.weight is not None or value.dtype not in (0, *NUMPY_TYPES):
                continue
            base, perm = origin(value.name)
            if value.name in known:
                pairs.append(_Pair(node, value, value.name, ()))
            elif (original := relatives.get(base)) is not None:
                if original != base or value.name == base:
                    perm = _between(original, value.name)
                pairs.append(_Pair(node, value, original, None if base in second.perms else perm))
    return pairs


def _between(old: str, new: str) -> Perm | None:
    """Derives the perm from `old` to `new` from their names, which have the same origin."""
    base, there = origin(old)
    back = there and inverse(there)
    return back if new == base else compose_perms(back, origin(new)[1])


def _leading_to(graph: Graph, outputs: Collection[str]) -> list[Node]:
    writers = {value.producer for value in graph.outputs if value.name in outputs} - {None}
    upstream = nx.bfs_layers(graph.layers().reverse(copy=False), list(writers))
    reached = {node for layer in upstream for node in layer}
    return [node for node in graph.nodes if node in reached]


def _batches(pairs: list[_Pair]) -> list[list[_Pair]]:
    """Splits the pairs into batches whose tensors fit in memory together."""
    offsets = accumulate((nominal_bytes(pair.value) for pair in pairs), initial=0)
    return [list(batch) for _, batch in groupby(pairs, lambda _: next(offsets) // _BATCH_BYTES)]


def _aligned(pair: _Pair, expected: Tensors, actual: Tensors) -> tuple[Array, Array]:
    """Puts the elements of both tensors in one order. If no perm is known, it sorts them."""
    want, got = expected[pair.original], actual[pair.value.name]
    if pair.perm == ():
        return want, got
    if pair.perm is not None and len(pair.perm) == want.ndim == got.ndim:
        return want.transpose(pair.perm), got
    return np.sort(want, axis=None), np.sort(got, axis=None)

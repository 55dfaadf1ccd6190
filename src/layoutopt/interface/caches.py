"""Finds the caches of a model: the inputs into which its caller feeds back an output.

These are a decoder's keys and values, and the states of a recurrent or streaming model. Both sides
of a cache must have one layout, or the loop round the model breaks.
"""

import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import networkx as nx

from layoutopt.interface.declarations import declared_shape
from layoutopt.ir.model import Model, Node, Value, readers_of
from layoutopt.ir.names import Perm
from layoutopt.ir.operands import transpose_perm
from layoutopt.ops.registry import OPS, is_view
from layoutopt.plan.scopes import crossings
from layoutopt.target.fusions import is_absorbed
from layoutopt.target.model import Target
from layoutopt.util.text import families

_UPDATES = {
    **{op: {0: 0} for op in ("Concat", "ScatterElements", "ScatterND", "TensorScatter")},
    **{op: {1: 5, 2: 6} for op in ("GRU", "LSTM", "RNN")},
    "Attention": {1: 4, 2: 5},
    "com.microsoft.Attention": {1: 4},
    "com.microsoft.GroupQueryAttention": {1: 3, 2: 4},
    "com.microsoft.MultiHeadAttention": {1: 6, 2: 7},
}
"""For each op that can update a cache, the input that each of its outputs carries on."""
_SELECTIONS = ("Cast", "DequantizeLinear", "Gather", "QuantizeLinear", "Slice", "Split")
_STATE = re.compile(r"past|cache|state|hidden|^[hc]\d*(_|$)", re.IGNORECASE)
_SIDE = re.compile(
    r"key_values|(?<![a-z])(past|present|prev|next|new|input|output|in|out)(?![a-z])|[\W_]"
)


class Cache(NamedTuple):
    """The name of an input, and of the output that is fed back into it."""

    past: str
    present: str
    axis: int | None
    """The axis that grows with each token. A state of constant size has none."""


def find_caches(model: Model) -> list[Cache]:
    """Pairs inputs with outputs that fit them. It reads the declarations, and needs no inference.

    The best evidence is that an output is the input with new data joined to it. Names decide
    next, as ``past.0`` and ``present.0`` do. Last, an output is taken for the state of a recurrent
    cell if it has the shape of an input, and is computed from that and from the first input.
    """
    graph = model.graph
    fed = [value for value in graph.inputs if value not in graph.initializers]
    infos = dict(zip((*graph.inputs, *graph.outputs), (*graph.input_types, *graph.output_types)))
    shapes = {value: declared_shape(info) for value, info in infos.items()}
    outputs = [value for value in graph.outputs if value.producer]
    if len(fed) < 2:
        return []
    found: dict[Value, Cache] = {}

    def pair(past: Value, present: Value, joined_at: int | None = None) -> None:
        old, new = shapes[past] or (), shapes[present] or [None] * len(shapes[past] or ())
        types = {infos[each].type.tensor_type.elem_type for each in (past, present)} - {0}
        sizes = [{dim for dim in dims if isinstance(dim, int)} for dims in zip(old, new)]
        if len(types) > 1 or len(old) != len(new) or max(map(len, sizes), default=2) > 1:
            return
        free = [axis for axis, size in enumerate(sizes) if not size]
        growing = [axis for axis in free if joined_at in (axis, axis - len(old))]
        growing = growing or [axis for axis in free[::-1] if axis > 1 and old[axis] != new[axis]]
        if past in fed and past not in found and present in outputs:
            found[past] = Cache(past.name, present.name, next(iter(growing), None))
            outputs.remove(present)

    across = crossings(model).reverse()
    for present in [*outputs]:
        if len(origins := dict(_origins(present, across, fed))) == 1:
            past, axis = origins.popitem()
            pair(past, present, axis)
    states = {_stem(v): v for v in fed[1:] if _STATE.search(v.name) and v not in found}
    for present in [value for value in outputs if _stem(value) in states]:
        pair(states[_stem(present)], present)
    for past in fed[1:] if len(graph.outputs) > 1 else ():
        alike = (value for value in outputs if shapes[value] == shapes[past] != shapes[fed[0]])
        if past not in found and (state := next(alike, None)):
            sources = nx.ancestors(graph.layers(), state.producer) | {state.producer}
            if {fed[0], past} <= readers_of(sources).keys():
                pair(past, state)
    return [found[value] for value in fed if value in found]


def _stem(value: Value) -> str:
    return _SIDE.sub("", value.name.lower())


def _origins(
    present: Value, across: nx.DiGraph, fed: list[Value]
) -> Iterator[tuple[Value, int | None]]:
    """Yields the inputs of which `present` is an update, each with the axis of its Concat."""
    pending, seen = list[tuple[Value, Node | None]]([(present, None)]), set()
    while pending:
        value, update = place = pending.pop()
        if place in seen:
            continue
        seen.add(place)
        if value in across:
            pending += [(other, update) for other in across[value]]
        if (node := value.producer) is None:
            if update and value in fed:
                yield value, update.attribute("axis") if update.op == "Concat" else None
        elif (index := _UPDATES.get(node.op, {}).get(node.outputs.index(value))) is not None:
            pending += [(old, node)] if (old := node.input(index)) else []
        elif (is_view(node.op) or node.op in _SELECTIONS) and (old := node.input(0)):
            pending.append((old, update))


def perms_as_read(model: Model, target: Target) -> dict[str, Perm]:
    """For each cache that is transposed on its way to a product, the perm that would spare that.

    The layers of a model get one perm. A cache stays if the target's consumer reads it at no cost
    as it is, since appending along another axis is slower. Shapes must have been inferred.
    """
    if not (caches := find_caches(model)):
        return {}
    across, readers = crossings(model), readers_of(model.nodes())
    inputs = {value.name: value for value in model.graph.inputs}
    layers = [*families(cache.past for cache in caches).values()]
    if len(layers) == 1:  # where the names hold only a number, keys and values take turns
        layers = [layers[0][::2], layers[0][1::2]]
    perms: dict[str, Perm] = {}
    for names in layers:
        votes = Counter(filter(None, (_as_read(inputs[n], across, readers, target) for n in names)))
        for perm, _ in votes.most_common(1):
            perms |= {name: perm for name in names if len(inputs[name].shape or ()) == len(perm)}
    return perms


def _as_read(
    past: Value, across: nx.DiGraph, readers: Mapping[Value, list[Node]], target: Target
) -> Perm | None:
    """Composes the Transposes between a cache and the nearest product that reads it.

    Reshapes on the way mostly split or merge batch and heads, so axes are counted from the back.
    """
    unchanged = tuple(range(len(past.shape or ())))
    pending, seen = deque([(past, unchanged)]), {past}
    while pending:
        value, order = pending.popleft()
        steps = [(other, order) for other in across[value]] if value in across else []
        for node in readers[value]:
            if OPS[node.op].mult_adds:
                return None if order == unchanged else order
            perm = transpose_perm(node) if node.op == "Transpose" and not node.opaque else None
            if perm and target.consumer and is_absorbed(node, readers, target, past_reshape=False):
                return None
            last = [axis - len(perm) for axis in perm[-len(order) :]] if perm else []
            if not OPS[node.op].measures and not node.bodies and -min([0, *last]) <= len(order):
                moved = (*order[: len(order) - len(last)], *(order[axis] for axis in last))
                steps += [(result, moved) for result in node.outputs if result]
        pending += [step for step in steps if step[0] not in seen]
        seen.update(result for result, _ in steps)
    return None

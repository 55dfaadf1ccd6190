"""Tells when ``--channels-first`` or ``--channels-last`` would remove more Transposes.

Round each input and output lies a patch of ops that run in any layout. The flag turns the whole
patch: that cancels the Transposes at its rim, and needs a new one wherever the rim has none.
"""

import shlex
from collections.abc import Collection, Iterator

from layoutopt.interface.caches import find_caches
from layoutopt.interface.channels import ChannelFinder
from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ir.names import Perm, inverse
from layoutopt.ir.operands import transpose_perm
from layoutopt.ir.orders import Layout, dims_of, permuted
from layoutopt.ops.lookup import plain_rule, ports_of
from layoutopt.target.model import Target

_NO_LAYOUT = frozenset({"Shape", "Size"})


def layout_hints(model: Model, target: Target, turned: Collection[str]) -> Iterator[str]:
    """A line for each flag that would help, with the names to give it. Takes linear time.

    The model has been optimized and its shapes inferred. The caller has chosen the layouts of the
    `turned` inputs and outputs, so no hint names those, or one side of a cache.
    """
    graph, is_channels_last = model.graph, target.kernel_layout == "channels-last"
    if not is_channels_last and not any(node.op == "Transpose" for node in model.nodes()):
        return
    finder = ChannelFinder(model)
    held = {*turned, *(name for cache in find_caches(model) for name in cache[:2])}
    images = {
        value: layout
        for value in (*graph.inputs, *graph.outputs)
        if value.name not in held and value not in graph.initializers
        if (layout := finder.image_layout(value))
    }
    if is_channels_last:
        names = shlex.join(v.name for v, layout in images.items() if layout.perm_to(False))
        if names and "image-interface" not in target.absorbs:
            yield f"--channels-last {names} would give the target the layout of its kernels"
        return
    for flag, channels_first in (("--channels-first", True), ("--channels-last", False)):
        wanted = {value: layout.perm_to(channels_first) for value, layout in images.items()}
        values, removed = _gain(graph, finder, wanted, target)
        if removed:
            names = shlex.join(value.name for value in images if value in values)
            yield f"{flag} {names} would remove {removed} more Transpose{'s' * (removed > 1)}"


def _gain(
    graph: Graph, finder: ChannelFinder, perms: dict[Value, Perm | None], target: Target
) -> tuple[list[Value], int]:
    """The inputs and outputs that are worth turning, and how many Transposes then go."""
    interface = {*graph.inputs, *graph.outputs}
    turned: list[Value] = []
    seen: set[Value] = set()
    removed: set[Node] = set()
    added = 0
    for start, perm in perms.items():
        if perm is None or start in seen:
            continue
        patch = _Patch(start, perm, finder, target)
        seen |= patch.values
        ends = [value for value in patch.values if value in interface]
        needed = len(patch.held | {value for value in ends if perms.get(value) != perm})
        if len(patch.cancelled - removed) > needed:
            turned += [value for value in ends if perms.get(value) == perm]
            removed |= patch.cancelled
            added += needed
    return turned, len(removed) - added


class _Patch:
    """The tensors that turn together with `start`, and what lies at their rim."""

    def __init__(self, start: Value, perm: Perm, finder: ChannelFinder, target: Target) -> None:
        self.values = {start}
        self.cancelled: set[Node] = set()
        self.held: set[Value] = set()
        """Tensors that some op needs as they are, so that each costs a Transpose."""
        joined: set[Node] = set()
        pending = [start]
        while pending:
            value = pending.pop()
            twins = finder.twins[value]
            pending += [twin for twin in twins if twin not in self.values]
            self.values.update(twins)
            for node in filter(None, (value.producer, *finder.readers[value])):
                if twins and (node.bodies or node.callee):
                    continue
                if node.op == "Transpose":
                    if transpose_perm(node) == (inverse(perm) if node is value.producer else perm):
                        self.cancelled.add(node)
                elif node in joined or _turns(node, value, perm, target):
                    if node not in joined:
                        joined.add(node)
                        pending += self._join(node, len(perm))
                elif node.op not in _NO_LAYOUT:
                    self.held.add(value)

    def _join(self, node: Node, rank: int) -> Iterator[Value]:
        """The operands of `node` that are new to the patch. Constants and vectors turn for free."""
        for value in filter(None, (*node.inputs, *node.outputs)):
            if value in self.values or value.weight is not None:
                continue
            if value.shape is not None and len(value.shape) == rank:
                self.values.add(value)
                yield value
            elif value.shape is None or len(value.shape) > rank or _moves_data(value):
                self.held.add(value)


def _moves_data(value: Value) -> bool:
    return sum(dim != 1 for dim in value.shape or ()) > 1


def _turns(node: Node, value: Value, perm: Perm, target: Target) -> bool:
    """Whether the pass would run `node` with `value`, and all else of its rank, permuted."""
    if node.op == "Identity":
        return True
    rule = plain_rule(node)
    if rule is None or value not in (ports := ports_of(node, rule)):
        return False
    wanted = {
        port: Layout(permuted(dims, perm), tuple(dims[axis] for axis in perm))
        for port, dims in enumerate(map(dims_of, ports))
        if len(dims) == len(perm)
    }
    first = max(wanted, key=lambda port: len(wanted[port].order))  # it sees the most axes
    return not wanted[first].order or any(
        sum(map(target.price, choice.traits)) < 1
        and all(choice.layouts[port].order == layout.order for port, layout in wanted.items())
        for propose in rule.proposers
        for choice in propose(first, wanted[first])
    )

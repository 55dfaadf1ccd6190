"""Holds a layer's choices against the limits of the target, and suggests layouts that keep them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, pairwise, starmap

from layoutopt.ir.dims import Dim, Shape, divide, numel
from layoutopt.ir.model import Model, Node
from layoutopt.ir.orders import UNCHANGED, Layout, permuted
from layoutopt.ops.lookup import plain_rule
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.options import Options
from layoutopt.plan.strip import LayerGraph
from layoutopt.rules.choices import Choice
from layoutopt.rules.letters import Signature, holds
from layoutopt.rules.traits import Traits


class LayerLimits:
    def __init__(self, stripped: LayerGraph) -> None:
        options, inputs = stripped.options, stripped.model.graph.inputs
        self.max_rank, self.axes = options.max_rank, options.target.axes
        self.batch = next(
            (value.shape[0] for value in inputs if len(value.shape or ()) > 1 and value.shape), 1
        )
        self.usual_rank = stripped.usual_rank
        self.channels_last = options.target.kernel_layout == "channels-last"
        self.minds_moving = bool(options.target.price("layer-moved"))
        self.minds_reshaping = bool(options.target.price("layer-reshaped"))
        self.recurs = stripped.recurs
        flattens = options.target.forbids("high-rank-layer")
        self.wanted_rank = min(
            self.usual_rank if flattens else _ANY_RANK, self.max_rank or _ANY_RANK
        )
        self.applies = bool(self.max_rank or self.axes)
        kernels = stripped.kernels if self.max_rank else ()
        values = (value for node in kernels for value in (node.input(0), node.output(0)) if value)
        self.volumes = {_bag(value.shape) for value in values if value.shape}
        """The dims of what kernels read and write. A 3-D Conv keeps its rank, and wrapping the
        layers around it in Reshapes would only add nodes past the limit."""

    def traits(self, own: Sequence[Layout], choice: Choice, constant: Sequence[bool]) -> Traits:
        """Those of a choice that follow from its layouts alone.

        `own` are the input's layouts, and `constant` says which ports hold weights.
        """
        pairs = [(old, new) for old, new, fixed in zip(own, choice.layouts, constant) if not fixed]
        # Tokens that go back to being an image have the shape that such kernels want.
        to_image = self.channels_last and all(
            (len(a.shape), len(b.shape)) == (3, 4) for a, b in pairs
        )
        found: Traits = ("layer-moved",) if self.minds_moving and pairs and not to_image else ()
        if max([len(each.shape) for each in choice.layouts]) > self.usual_rank:
            found += ("high-rank-layer",)
        if self.minds_reshaping and not to_image and any(starmap(_regroups, pairs)):
            found += ("layer-reshaped",)
        if any(starmap(self._moves_batch, pairs)):
            found += ("batch-axis-moved",)
        return found

    def holds_group(self, node: Node) -> bool:
        """Whether it quantizes or dequantizes above the rank of NPUs, with no limit to lower it to.

        Moving it would leave some of its neighbours at that rank, and no Transpose between them.
        """
        if self.max_rank or self.wanted_rank == _ANY_RANK:
            return False
        family, result = OPS[node.op], node.output(0)
        rank = len(result.shape or ()) if result else 0
        return (family.quantizes or family.dequantizes) and rank > _NPU_RANK

    def _moves_batch(self, old: Layout, new: Layout) -> bool:
        if len(old.shape) < 3 or old.shape[0] != self.batch:
            return False
        if self.recurs and new.shape[1:2] == (self.batch,):
            return False  # time first, as consumers know it from recurrent layers
        if self.batch == 1:  # it may be dropped or merged, but not be put after a real axis
            same_rank = len(new.shape) == len(old.shape)
            return same_rank and new.shape[0] != 1 and new.shape[1] == 1 != old.shape[1]
        size, stride = new.order[0] if new.order else (numel(old.shape), 1)
        return size * stride != numel(old.shape) or divide(size, self.batch) is None

    def faults(
        self, node: Node | None, signature: Signature | None, layouts: Sequence[Layout]
    ) -> int:
        """How many limits a layer breaks in these layouts."""
        if node is None or not self.applies:
            return 0
        high = [each.shape for each in layouts if len(each.shape) > (self.max_rank or _ANY_RANK)]
        too_high = bool(high) and self.volumes.isdisjoint(map(_bag, high))
        allowed = self.axes.get(node.op)
        return too_high + bool(
            signature and allowed is not None and not _works_along(signature, layouts, allowed)
        )

    def remedies(self, node: Node, signature: Signature, port: int) -> Iterator[Layout]:
        """Layouts for one port in which the layer might keep the limits."""
        letters, shape, _ = signature.operands[port]
        named = [axis for axis, letter in enumerate(letters) if letter in signature.named]
        others = [axis for axis in range(len(shape)) if axis not in named]
        perms = [tuple(range(len(shape)))]
        for allowed in self.axes.get(node.op, ()):
            at = max(allowed + len(others) + 1, 0) if allowed < 0 else allowed
            perms.append((*others[:at], *named, *others[at:]))
        for perm in perms:
            layout = Layout(permuted(shape, perm), tuple(shape[axis] for axis in perm))
            yield from merged(layout, self.max_rank or len(shape))


def exceeds_rank(node: Node, limit: int | None) -> bool:
    for value in (*node.inputs, *node.outputs):
        if limit and value and value.shape and len(value.shape) > limit:
            return True
    return False


def _regroups(old: Layout, new: Layout) -> bool:
    return len(old.shape) > 1 and _bag(old.shape) != _bag(new.shape)


@lru_cache(maxsize=1 << 12)
def _bag(shape: Shape) -> frozenset[tuple[Dim, int]]:
    return frozenset(Counter(shape).items())


def _works_along(signature: Signature, layouts: Sequence[Layout], allowed: Collection[int]) -> bool:
    port = max(range(len(layouts)), key=lambda port: len(layouts[port].shape))
    axes = signature.deal(port, layouts[port]) or ()
    used = [index for index, axis in enumerate(axes) if holds(axis, signature.named)]
    return all(at in allowed or at - len(axes) in allowed for at in used)


def keeps_its_axes(node: Node, allowed: Collection[int]) -> bool:
    """Whether a node, as it stands, works only along these axes."""
    signature = rule.signature if (rule := plain_rule(node)) else None
    own = [Layout(UNCHANGED, each.shape) for each in signature.operands] if signature else []
    return signature is None or _works_along(signature, own, allowed)


def faults_of(model: Model, options: Options) -> int:
    """How far a model is past the limits. One layer or Transpose outweighs all Reshapes."""
    limit, axes, faults = options.max_rank or _ANY_RANK, options.target.axes, 0
    for node in model.nodes() if options.max_rank or axes else ():
        if node.cancelled or node.bodies or node.callee or node.op in ("Shape", "Size"):
            continue
        if exceeds_rank(node, limit):
            is_view = OPS[node.op].reshapes
            values = filter(None, node.outputs if is_view else (*node.inputs, *node.outputs))
            if any(len(v.shape or ()) > limit and not is_constant(v) for v in values):
                faults += 1 if is_view else _LAYER_FAULT
        if node.op in axes and not keeps_its_axes(node, axes[node.op]):
            faults += _LAYER_FAULT
    return faults


def merged(layout: Layout, rank: int) -> Iterator[Layout]:
    """The same order in shapes of at most `rank`, made by merging neighbouring axes."""
    dims = layout.shape
    cuts = list(combinations(range(1, len(dims)), max(min(rank, len(dims)) - 1, 0)))
    for each in cuts[:_MOST_MERGES]:
        yield Layout(layout.order, tuple(numel(dims[a:b]) for a, b in pairwise((0, *each, None))))


_MOST_MERGES, _LAYER_FAULT = 64, 1 << 24
_NPU_RANK, _ANY_RANK = 5, 99

"""The traits that a candidate has by its layouts alone, whatever its op."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap

from layoutopt.ir.dims import Dim, Shape, divide, numel
from layoutopt.ir.orders import Layout
from layoutopt.plan.strip import LayerGraph
from layoutopt.rules.traits import Traits


class LayoutTraits:
    def __init__(self, stripped: LayerGraph) -> None:
        target, inputs = stripped.options.target, stripped.model.graph.inputs
        self.batch = next((v.shape[0] for v in inputs if v.shape and len(v.shape) > 1), 1)
        self.usual_rank, self.recurs = stripped.usual_rank, stripped.recurs
        self.max_rank = stripped.max_rank
        self.channels_last = bool(target.turned_ops)
        self.minds_moving = bool(target.price("layer-moved"))
        self.minds_reshaping = bool(target.price("layer-reshaped"))

    def of(
        self,
        own: Sequence[Layout],
        new: Sequence[Layout],
        constant: Sequence[bool],
        is_pushed: bool,
    ) -> Traits:
        """`own` are the input's layouts, and `constant` says which ports hold weights. `is_pushed`
        says that the consumer would move the layer to the `new` layouts by itself."""
        pairs = [(a, b) for a, b, fixed in zip(own, new, constant) if not fixed]
        to_image = self.channels_last and all(self.is_to_image(a.shape, b.shape) for a, b in pairs)
        moves = self.minds_moving and pairs and not to_image and not is_pushed
        found: Traits = ("layer-moved",) if moves else ()
        rank, old_rank = (max([len(each.shape) for each in side]) for side in (new, own))
        is_high = rank > self.usual_rank and not rank <= self.max_rank < old_rank
        if is_high and not _carries_matrices(pairs):
            found += ("high-rank-layer",)
        if self.minds_reshaping and not to_image and any(starmap(_regroups, pairs)):
            found += ("layer-reshaped",)
        if any(starmap(self._moves_batch, pairs)):
            found += ("batch-axis-moved",)
        return found

    def is_to_image(self, old: Shape, new: Shape) -> bool:
        """Whether tokens go back to being an image, the shape that channels-last kernels want."""
        return self.channels_last and (len(old), len(new)) == (3, 4) and old[0] == new[0]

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


def _carries_matrices(pairs: Sequence[tuple[Layout, Layout]]) -> bool:
    """Whether a layer works on its leading axes, as for grouped keys, and only the last two turn.

    To a consumer it is then the node that it was, with two other sizes.
    """
    old, new = ([pair[side].shape[:-2] for pair in pairs] for side in (0, 1))
    return len(old) == 2 and old == new and old[0] != old[1]


def _regroups(old: Layout, new: Layout) -> bool:
    return len(old.shape) > 1 and dims_in(old.shape) != dims_in(new.shape)


@lru_cache(maxsize=1 << 12)
def dims_in(shape: Shape) -> frozenset[tuple[Dim, int]]:
    """The dims of a shape, in no order."""
    return frozenset(Counter(shape).items())

"""What it takes to get a tensor from the layout that it is written in to one that is read."""

from functools import lru_cache
from itertools import chain, combinations, pairwise, permutations
from typing import NamedTuple

from layoutopt.ir.dims import numel
from layoutopt.ir.names import Perm
from layoutopt.ir.orders import Layout, Move, Order, between, finest_move, move, moved_unknowns
from layoutopt.ops.blocks import BlockMove, block_move


class Reshapes(NamedTuple):
    nodes: int = 0
    computed: int = 0
    """Those whose target must be computed at run time."""


class Limits(NamedTuple):
    """What may be placed on the edges of one source."""

    rank: int
    """Of a new Transpose."""
    usual_rank: int = 4
    """A Transpose above this has the trait ``high-rank-transpose``."""
    barred_perms: tuple[Perm, ...] = ()
    block_opset: int = 0
    """The opset for DepthToSpace and SpaceToDepth; 0 if they are not to be used."""


class Route(NamedTuple):
    """The nodes that reorder the elements, in turn. Reshapes lie before, between and after them."""

    steps: tuple[Move | BlockMove, ...]
    reshapes: Reshapes

    @property
    def transposes(self) -> int:
        return sum(isinstance(step, Move) for step in self.steps)


@lru_cache(maxsize=1 << 15)
def route(written: Layout, read: Layout, limits: Limits) -> Route | None:
    """The way from one layout to another, or None if there is none within the limits."""
    steps = () if written.order == read.order else _steps(written, read, limits)
    if steps is None:
        return None
    shapes = [
        written.shape,
        *(end for step in steps for end in (step.shape, step.result)),
        read.shape,
    ]
    needed = [pair for pair in zip(shapes[::2], shapes[1::2]) if pair[0] != pair[1]]
    return Route(steps, Reshapes(len(needed), sum(moved_unknowns(*pair) > 1 for pair in needed)))


def _steps(written: Layout, read: Layout, limits: Limits) -> tuple[Move | BlockMove, ...] | None:
    if limits.block_opset and (blocks := block_move(written, read, limits.block_opset)):
        return (blocks,)
    step, order = move(written, read), between(written.order, read.order)
    if step is None or not order:
        return None
    if len(step.perm) <= limits.rank and step.perm not in limits.barred_perms:
        return (step,)
    shape, perm = finest_move(order)
    found = []
    for groups, each in _factored(perm, limits.rank, limits.barred_perms):
        found.append(Move(tuple(numel(shape[axis] for axis in group) for group in groups), each))
    return tuple(found) or None


_Groups = tuple[tuple[int, ...], ...]
_MOST_AXES = 8


@lru_cache(maxsize=1 << 10)
def _factored(perm: Perm, rank: int, barred: tuple[Perm, ...]) -> list[tuple[_Groups, Perm]]:
    """Transposes of at most `rank` that do `perm` between them, each with the axes that it merges.

    Each step is the one that brings the most pairs of axes together that end as neighbours.
    Moving one block of axes past another always gains a pair, so at rank 4 this ends with `perm`.
    """
    neighbours = set(pairwise((-1, *perm, -2)))

    def together(axes: tuple[int, ...]) -> int:
        return len(neighbours.intersection(pairwise((-1, *axes, -2))))

    axes, steps = tuple(range(len(perm))), []
    while axes != perm and len(perm) <= _MOST_AXES:
        options = (
            (tuple(chain(*(groups[i] for i in each))), groups, each)
            for size in range(2, min(rank, len(perm)) + 1)
            for cuts in combinations(range(1, len(axes)), size - 1)
            if (groups := tuple(axes[a:b] for a, b in pairwise((0, *cuts, None))))
            for each in permutations(range(size))
            if each not in barred
        )
        best = max(options, key=lambda option: together(option[0]), default=None)
        if best is None or together(best[0]) <= together(axes):
            return []
        axes = best[0]
        steps.append(best[1:])
    return steps


@lru_cache(maxsize=1 << 12)
def scatters(written: Order, read: Order) -> bool:
    """Whether a Transpose moves the innermost axis, and is more than a stack of 2-D ones.

    onnxruntime then copies element by element, which takes tens of times as long.
    """
    order = between(written, read)
    if not order or order[-1][1] == 1:
        return False
    return finest_move(order).perm not in ((1, 0), (0, 2, 1))

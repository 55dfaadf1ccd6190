"""What it takes to get a tensor from the layout that it is written in to one that is read."""

from functools import lru_cache
from itertools import chain, combinations, pairwise, permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layoutopt.ir.dims import numel
from layoutopt.ir.names import Perm, moves_one_axis
from layoutopt.ir.orders import Layout, Move, Order, Regroup, between, finest_move, move
from layoutopt.ops.blocks import BlockMove, block_move


class Limits(NamedTuple):
    """What may be placed on the edges of one source."""

    rank: int
    """Of a new Transpose."""
    usual_rank: int = 4
    """A Transpose above this has the trait ``high-rank-transpose``."""
    barred_perms: tuple[Perm, ...] = ()
    block_opset: int = 0
    """The opset for DepthToSpace and SpaceToDepth; 0 if they are not to be used."""
    turned_ops: tuple[str, ...] = ()
    """The consumer would put Transposes of its own round these, so no route holds one."""
    plainest: bool = False
    """A Transpose that moves several axes is so slow that Reshapes to a plainer one pay."""


class Route(NamedTuple):
    """The nodes that reorder the elements, in turn. Reshapes lie before, between and after them."""

    steps: tuple[Move | BlockMove, ...]
    transposes: int
    reshapes: tuple[Regroup, ...]


@lru_cache(maxsize=1 << 15)
def route(written: Layout, read: Layout, limits: Limits) -> Route | None:
    """The way from one layout to another, or None if there is none within the limits."""
    steps = () if written.order == read.order else _steps(written, read, limits)
    if steps is None:
        return None
    shape, reshapes = written.shape, []
    for step in (*steps, read):
        if shape != step.shape:
            reshapes.append(Regroup(shape, step.shape))
        if not isinstance(step, Layout):
            shape = step.result
    return Route(steps, sum(isinstance(step, Move) for step in steps), tuple(reshapes))


def _steps(written: Layout, read: Layout, limits: Limits) -> tuple[Move | BlockMove, ...] | None:
    if not (order := between(written.order, read.order)):
        return None
    opset = limits.block_opset
    blocks = block_move(order, written.shape, read.shape, opset) if opset else None
    if blocks and blocks.op not in limits.turned_ops:
        return (blocks,)
    step = move(written, read)
    if step and limits.plainest and not moves_one_axis(step.perm):
        step = next((m for m in [finest_move(order)] if moves_one_axis(m.perm)), step)
    if step and len(step.perm) <= limits.rank and step.perm not in limits.barred_perms:
        return (step,)
    return _in_several_moves(order, limits.rank, limits.barred_perms)


@lru_cache(maxsize=1 << 12)
def _in_several_moves(order: Order, rank: int, barred: tuple[Perm, ...]) -> tuple[Move, ...] | None:
    shape, perm = finest_move(order)
    found = []
    for groups, each in _factored(perm, rank, barred):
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
    count = len(perm)
    if count > _MOST_AXES or not (options := _block_moves(count, rank, barred))[0]:
        return []
    moves, places, pairs = options
    follower = np.empty(count + 1, int)  # `count` stands for both ends of the shape
    follower[[count, *perm]] = [*perm, count]
    axes, steps = np.arange(count + 1), []
    while (together := (follower[np.roll(axes, 1)] == axes).sum()) <= count:
        belongs_before = follower[axes, None] == axes  # for each two places
        scores = belongs_before.take(pairs).sum(axis=0, dtype=np.int8)
        if scores[best := scores.argmax()] <= together:
            return []
        cuts, each = moves[best]
        steps.append((tuple(tuple(axes[a:b].tolist()) for a, b in pairwise(cuts)), each))
        axes = axes[places[best]]
    return steps


@lru_cache(maxsize=1 << 5)
def _block_moves(
    count: int, rank: int, barred: tuple[Perm, ...]
) -> tuple[list[tuple[tuple[int, ...], Perm]], NDArray[np.intp], NDArray[np.intp]]:
    """Each way to cut `count` axes into blocks and permute those, the places that it takes axes
    from, and in a column, the pairs of places that it makes neighbours."""
    moves, places = [], []
    for size in range(2, min(rank, count) + 1):
        perms = [each for each in permutations(range(size)) if each not in barred]
        for inner in combinations(range(1, count), size - 1):
            cuts = 0, *inner, count
            blocks = [range(*ends) for ends in pairwise(cuts)]
            moves += [(cuts, each) for each in perms]
            places += [[*chain(*map(blocks.__getitem__, each)), count] for each in perms]
    table = np.array(places, np.intp).reshape(-1, count + 1)
    return moves, table, (np.roll(table, 1, axis=1) * (count + 1) + table).T.copy()


@lru_cache(maxsize=1 << 12)
def scatters(written: Order, read: Order) -> bool:
    """Whether a Transpose moves the innermost axis, and is more than a stack of 2-D ones.

    onnxruntime then copies element by element, which takes tens of times as long.
    """
    order = between(written, read)
    if not order or order[-1][1] == 1:
        return False
    return finest_move(order).perm not in ((1, 0), (0, 2, 1))

"""The algebra of layouts: in which order a tensor's elements are stored.

Number a tensor's elements as they lie in the input model. An *order* lists them anew, as nested
loops from the outermost in, each loop a ``(size, stride)`` over those numbers. Loops of size 1
are dropped and contiguous ones merged, so two orders are equal exactly when they store the same
sequence. A Reshape keeps the order. So does a Transpose that moves only axes of size 1.

>>> nhwc = permuted((2, 3, 4, 5), (0, 2, 3, 1))  # as in ONNX: new axis i is old axis perm[i]
>>> nhwc
((2, 60), (20, 1), (3, 20))
>>> compose(nhwc, permuted((2, 4, 5, 3), (0, 3, 1, 2))) == UNCHANGED
True
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import combinations, islice, pairwise
from threading import Lock
from typing import NamedTuple
from weakref import WeakValueDictionary

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Dim, Shape, divide, numel, static, symbol
from layoutopt.ir.model import Value
from layoutopt.ir.names import Perm

Factor = tuple[Dim, Dim]
"""One loop: its size and its stride."""
Order = tuple[Factor, ...]
UNCHANGED: Order = ()

EMPTY = symbol("0", nominal=0)
"""Layouts hold this in place of a dim of 0, which would make every outer stride 0."""

_MOST_MERGES = 64
_cached = lru_cache(maxsize=1 << 14)


class Layout:
    """How a tensor is stored: its elements' order, and the shape that they are given.

    Equal layouts are one object, which is never edited, so that looking one up is quick.

    >>> Layout(UNCHANGED, (2, 3)) is Layout(UNCHANGED, (2, 3))
    True
    """

    __slots__ = ("__weakref__", "is_blocked", "order", "shape")
    order: Order
    shape: Shape
    is_blocked: bool
    """A runtime holds it in blocks of channels, which no file can say. `order` is channels last."""

    def __new__(cls, order: Order, shape: Shape, is_blocked: bool = False) -> "Layout":
        return _layout(order, shape, is_blocked)

    def __reduce__(self) -> tuple[type, tuple[Order, Shape, bool]]:
        return Layout, (self.order, self.shape, self.is_blocked)

    def __repr__(self) -> str:
        return f"Layout({self.order}, {self.shape})"


_in_use = WeakValueDictionary[tuple[Order, Shape, bool], Layout]()
_in_use_lock = Lock()


@_cached
def _layout(order: Order, shape: Shape, is_blocked: bool = False) -> Layout:
    new = object.__new__(Layout)
    new.order, new.shape, new.is_blocked = order, shape, is_blocked
    with _in_use_lock:
        return _in_use.setdefault((order, shape, is_blocked), new)


class Move(NamedTuple):
    """Reshape to `shape`, then transpose by `perm`."""

    shape: Shape
    perm: Perm

    @property
    def result(self) -> Shape:
        return _reordered(self.shape, self.perm)


class Regroup(NamedTuple):
    """Reshape from `shape` to `result`."""

    shape: Shape
    result: Shape


@_cached
def _reordered(shape: Shape, perm: Perm) -> Shape:
    return tuple([shape[axis] for axis in perm])


def dims_of(value: Value) -> Shape:
    """The shape of a value of known rank, as layouts spell it."""
    shape = value.shape
    assert shape is not None
    return tuple(EMPTY if dim == 0 else dim for dim in shape) if 0 in shape else shape


@_cached
def real_dims(shape: Shape) -> Shape:
    """The inverse of `dims_of`. A dim that an empty axis was merged into is 0 too."""
    return tuple([dim if divide(dim, EMPTY) is None else 0 for dim in shape])


def natural(value: Value) -> Layout:
    """The layout that a value has in the input model."""
    return _layout(UNCHANGED, dims_of(value))


def simplify(factors: Iterable[Factor]) -> Order:
    merged: list[Factor] = []
    for size, stride in factors:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size = size * merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged) if len(merged) > 1 else UNCHANGED


@_cached
def strides(shape: Shape) -> Shape:
    result: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        result[axis - 1] = result[axis] * shape[axis]
    return tuple(result)


@_cached
def permuted(shape: Shape, perm: Perm) -> Order:
    """The order in which a Transpose writes the elements of its input."""
    steps = strides(shape)
    return simplify((shape[axis], steps[axis]) for axis in perm)


def transposed(shape: Shape, perm: Perm) -> Layout:
    """The layout in which a Transpose writes its input."""
    return Layout(permuted(shape, perm), _reordered(shape, perm))


@_cached
def cut(factor: Factor, shape: Shape) -> tuple[tuple[int, Dim, Dim], ...] | None:
    """A loop split at the axes of `shape`, as (axis, size, stride within that axis), outermost
    first. None if it does not split cleanly."""
    size, low = factor
    high, steps, pieces = size * low, strides(shape), []
    for axis in range(len(shape) - 1, -1, -1):
        top = steps[axis] * shape[axis]
        if divide(low, top) is not None:
            continue
        last = divide(top, high) is not None
        stride, length = divide(low, steps[axis]), divide(high if last else top, low)
        if stride is None or length is None:
            return None
        pieces.append((axis, length, stride))
        if last:
            return tuple(reversed(pieces))
        low = top
    return None


@_cached
def compose(first: Order, second: Order) -> Order | None:
    """The order after `first` and then `second`. None if no one Transpose gives it."""
    if not first or not second:
        return first or second
    sizes = tuple(size for size, _ in first)
    factors = []
    for factor in second:
        pieces = cut(factor, sizes)
        if pieces is None:
            return None
        factors += [(size, stride * first[index][1]) for index, size, stride in pieces]
    return simplify(factors)


def _nesting(order: Order) -> list[int]:
    """The indexes of an order's loops, from the largest stride to the smallest."""
    by_stride = {stride: index for index, (_, stride) in enumerate(order)}
    indexes: list[int] = []
    stride: Dim = 1
    for _ in order:
        indexes.append(by_stride[stride])
        stride = stride * order[indexes[-1]][0]
    return indexes[::-1]


@_cached
def invert(order: Order) -> Order:
    return permuted(tuple(size for size, _ in order), tuple(_nesting(order)))


@_cached
def between(source: Order, target: Order) -> Order | None:
    """What turns a tensor stored in the order `source` into one stored in the order `target`."""
    return UNCHANGED if source == target else compose(invert(source), target)


@_cached
def loops_by_axis(layout: Layout) -> tuple[Order, ...] | None:
    """The loops that make up each axis of a layout. None if an axis cuts across them."""
    if not layout.order:
        pairs = zip(layout.shape, strides(layout.shape))
        return tuple(() if size == 1 else ((size, stride),) for size, stride in pairs)
    sizes, axes = tuple(size for size, _ in layout.order), []
    for factor in zip(layout.shape, strides(layout.shape)):
        pieces = () if factor[0] == 1 else cut(factor, sizes)
        if pieces is None:
            return None
        axes.append(tuple((size, stride * layout.order[i][1]) for i, size, stride in pieces))
    return tuple(axes)


@_cached
def as_perm(shape: Shape, layout: Layout) -> Perm | None:
    """The perm that takes a tensor of `shape` to `layout`, if a plain Transpose does."""
    axes = loops_by_axis(layout) if len(shape) == len(layout.shape) else None
    if axes is None:
        return None
    known: dict[Order, int] = {
        ((size, stride),): axis for axis, (size, stride) in enumerate(zip(shape, strides(shape)))
    }
    units = (axis for axis, size in enumerate(shape) if size == 1)
    perm = [known.get(loops) if loops else next(units, None) for loops in axes]
    return None if None in perm else tuple(axis for axis in perm if axis is not None)


@_cached
def shape_after(shape: Shape, order: Order) -> Shape | None:
    """The shape after the whole axes of `shape` are put in `order`, with size-1 axes in place."""
    sizes = []
    for factor in order:
        pieces = cut(factor, shape)
        if pieces is None or any(size != shape[axis] for axis, size, _ in pieces):
            return None
        sizes += [size for _, size, _ in pieces]
    moved = iter(sizes)
    return tuple(1 if size == 1 else next(moved) for size in shape) if order else shape


def merged(layout: Layout, rank: int) -> Iterator[Layout]:
    """The same order in shapes of at most `rank`, made by merging neighbouring axes."""
    dims = layout.shape
    cuts = combinations(range(1, len(dims)), max(min(rank, len(dims)) - 1, 0))
    for each in islice(cuts, _MOST_MERGES):
        yield Layout(layout.order, tuple(numel(dims[a:b]) for a, b in pairwise((0, *each, None))))


@_cached
def finest_move(order: Order) -> Move:
    """The Transpose of lowest rank that writes `order`."""
    nesting = _nesting(order)
    return Move(tuple(order[i][0] for i in nesting), tuple(map(nesting.index, range(len(order)))))


def rearranged(array: Array, layout: Layout) -> Array:
    """The elements of an array in another layout."""
    if layout.order and array.size:
        step = finest_move(layout.order)
        array = array.reshape(static(step.shape) or ()).transpose(step.perm)
    return array.reshape(static(real_dims(layout.shape)) or ())


def move(source: Layout, target: Layout) -> Move | None:
    """The Transpose between two layouts of different order that needs the fewest Reshapes."""
    order = between(source.order, target.order)
    if order is None:
        return None
    first = _plain_move(source.shape, order, shape_after(source.shape, order))  # no Reshape before
    last = _plain_move(shape_after(target.shape, invert(order)), order, target.shape)  # none after
    if not first or not last:
        return first or last or finest_move(order)
    if direct := _plain_move(source.shape, order, target.shape):
        return direct
    after = moved_unknowns(first.result, target.shape)
    return last if moved_unknowns(source.shape, last.shape) < after else first


@_cached
def _plain_move(shape: Shape | None, order: Order, result: Shape | None) -> Move | None:
    """Returns the Transpose that writes `order` between these two shapes, if there is one."""
    perm = as_perm(shape, Layout(order, result)) if shape and result else None
    return Move(shape, perm) if shape and perm else None


@_cached
def moved_unknowns(before: Shape, after: Shape) -> int:
    """How many dynamic dims a Reshape cannot copy from their position."""
    return sum(
        not isinstance(dim, int) and before[axis : axis + 1] != (dim,)
        for axis, dim in enumerate(after)
    )

"""Einsum-like signatures: which axes of a node's operands correspond.

Each axis has a *label* (here a number), as in ``Add: n h w c, c -> n h w c``. An *arrangement*
assigns the labels to stored axes, and every operand takes its own labels in that order. Where
the op does not care, a label may be cut into pieces, and several labels may share an axis.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from layoutopt.ir.dims import Dim, Shape, divide
from layoutopt.ir.orders import EMPTY, Layout, cut, loops_by_axis, simplify, strides


class Kind(str, Enum):
    """How freely a label may be stored."""

    FREE = "the op treats every index alike, so any pieces may go anywhere"
    ONE_AXIS = "it needs an axis to itself, but its indexes may be shuffled"
    OUTER = "the op cuts or joins along it, so only inner pieces that it never parts may leave"
    WHOLE = "it needs an axis to itself, as it is"


class Fit(str, Enum):
    """What an operand does about the axes whose labels it lacks."""

    DROP = "it has no such axis"
    BROADCAST = "it has an axis of size 1 there, unless that would be a leading one"
    VECTOR = "it has no such axis, and no spare axis of size 1 either"


# Reading a member off its enum takes ten times as long as reading a name.
_FREE, _ONE_AXIS, _OUTER, _WHOLE = Kind.FREE, Kind.ONE_AXIS, Kind.OUTER, Kind.WHOLE
_DROP, _BROADCAST = Fit.DROP, Fit.BROADCAST


class Piece(NamedTuple):
    """Part of a label. The outermost piece has no size of its own: it is what remains."""

    label: int
    stride: Dim = 1
    size: Dim | None = None


Axis = tuple[Piece, ...]
"""A stored axis. With no pieces, it has size 1."""
Axes = tuple[Axis, ...]


class Operand(NamedTuple):
    labels: tuple[int, ...]
    shape: Shape
    fit: Fit = Fit.DROP


class Signature:
    """The operands of a layer. Labels are numbered in an order that the main operands share."""

    def __init__(
        self,
        operands: tuple[Operand, ...],
        kinds: tuple[tuple[int, Kind], ...],
        marked: frozenset[int],
        same_rank: bool,
    ) -> None:
        """`marked` labels are those that the op's arguments name; they keep to themselves.
        With `same_rank`, every label keeps exactly one axis."""
        self.operands, self.marked = operands, marked
        # A join may have thousands of operands, but few that differ.
        firsts = {operand: index for index, operand in reversed(list(enumerate(operands)))}
        self._alike_ports = [*map(firsts.__getitem__, operands)]
        self._distinct = sorted(firsts.values())
        sizes_of = {operand: dict(zip(operand.labels, operand.shape)) for operand in firsts}
        self.sizes = [*map(sizes_of.__getitem__, operands)]
        self.labels = sorted({label for operand in firsts for label in operand.labels})
        empty = any(EMPTY in operand.shape for operand in firsts)
        self.same_rank = same_rank or empty
        self.kinds: dict[int, Kind] = {}
        self.presence: dict[int, tuple[bool, ...]] = {}
        given = dict(kinds)
        for label in self.labels:
            sizes = [sizes.get(label, 1) for sizes in self.sizes]
            kind = given.get(label, _FREE)
            if empty or (kind is not _OUTER and len({1, *sizes}) > 2):
                kind = _WHOLE
            elif same_rank:
                kind = {_FREE: _ONE_AXIS, _OUTER: _WHOLE}.get(kind, kind)
            self.kinds[label] = kind
            self.presence[label] = tuple([size != 1 for size in sizes])
        self.named = marked | {label for label, _ in kinds} if len(kinds) < 3 else marked
        """The labels that the op works along."""
        self._pieces: dict[tuple[int, Layout], list[Axis] | None] = {}
        self._arranged: dict[tuple[int, Layout], tuple[Axes, tuple[Layout, ...]] | None] = {}
        self._layouts: dict[tuple[int, Axes, int | None], Layout | None] = {}

    def arrange(self, port: int, layout: Layout) -> tuple[Axes, tuple[Layout, ...]] | None:
        """The arrangement nearest to `layout` at `port`, with the layout of every operand."""
        question = self._alike_ports[port], layout
        if question not in self._arranged:
            axes = self.assign(*question)
            found = axes and (self._laid_out(axes) or self._laid_out(self._rejoined(axes)))
            self._arranged[question] = found or None
        return self._arranged[question]

    def _laid_out(self, axes: Axes) -> tuple[Axes, tuple[Layout, ...]] | None:
        layouts = {}
        for port in self._distinct:
            if (layout := self.layout(port, axes)) is None:
                return None
            layouts[port] = layout
        return axes, tuple(map(layouts.__getitem__, self._alike_ports))

    def _rejoined(self, axes: Axes) -> Axes:
        """With each label that the op cuts along whole again, where its innermost piece was.

        The writer of such an operand may be able to reorder the rest, as a Conv does its filters.
        """
        return tuple(
            (Piece(axis[0].label),) if axis and self.kinds[axis[0].label] is _OUTER else axis
            for axis in axes
            if not axis or self.kinds[axis[0].label] is not _OUTER or axis[-1].stride == 1
        )

    def pieces(self, port: int, layout: Layout) -> list[Axis] | None:
        """The labels of one operand, as `layout` assigns them and as their kinds allow."""
        if (port, layout) not in self._pieces:
            self._pieces[port, layout] = self._cut_up(port, layout)
        axes = self._pieces[port, layout]
        return None if axes is None else list(axes)

    def _cut_up(self, port: int, layout: Layout) -> list[Axis] | None:
        labels, shape, _ = self.operands[port]
        if (stored := _stored_pieces(labels, shape, layout)) is None:
            return None
        axes: list[Axis] = []
        for pieces in stored:
            if not pieces:
                axes.append(())
            for index, piece in enumerate(pieces):
                self._append(axes, piece, starts_axis=not index)
        return axes if self._allows(axes) else None

    def _append(self, axes: list[Axis], piece: Piece, starts_axis: bool) -> None:
        kind = self.kinds[piece.label]
        end = len(axes) - 1
        while end >= 0 and not axes[end]:
            end -= 1
        if end >= 0:
            last = axes[end][-1]
            if last.label == piece.label and (kind is not _FREE or not starts_axis):
                if piece.size is not None and last.stride == piece.size * piece.stride:
                    size = None if last.size is None else last.size * piece.size
                    axes[end] = (*axes[end][:-1], Piece(piece.label, piece.stride, size))
                    return
                if kind is not _OUTER:
                    axes[end] += (piece,)
                    return
            elif not starts_axis and self._alike(last.label, piece.label):
                axes[end] += (piece,)
                return
        axes.append((piece,))

    def _alike(self, first: int, second: int) -> bool:
        return (
            self.kinds[first] is self.kinds[second] is _FREE
            and self.presence[first] == self.presence[second]
            and (first in self.marked) == (second in self.marked)
        )

    def _allows(self, axes: list[Axis]) -> bool:
        seen = set()
        for axis in filter(None, axes):
            kind = self.kinds[label := axis[0].label]
            if (kind is _WHOLE and axis != (Piece(label),)) or (
                kind is _ONE_AXIS and label in seen
            ):
                return False
            seen.add(label)
        return True

    def assign(self, port: int, layout: Layout) -> Axes | None:
        """`pieces`, with a place found for each label that `layout` says nothing about."""
        axes = self.pieces(port, layout)
        if axes is None:
            return None
        placed = {piece.label for axis in axes for piece in axis}
        missing = [label for label in self.labels if label not in placed]
        if not missing:
            return tuple([axis for axis in axes if axis or not self.same_rank]) or None
        if not layout.order and any(any(self.presence[label]) for label in missing):
            return None  # a mere change of shape, of an operand that sees only some axes
        units = [label for label in missing if label in self.sizes[port]]
        gaps = [index for index, axis in enumerate(axes) if not axis]
        if len(units) == len(gaps):
            for label, index in zip(units, gaps):
                axes[index] = (Piece(label),)
                missing.remove(label)
        for label in missing:
            if not self._idle(label):
                self._insert(axes, label, label in units)
        axes = [() if axis and self._idle(axis[0].label) else axis for axis in axes]
        return tuple([axis for axis in axes if axis or not self.same_rank]) or None

    def _idle(self, label: int) -> bool:
        """Whether a label has size 1 everywhere, and nothing needs to know where it is."""
        free = self.kinds[label] is _FREE and label not in self.marked
        return free and not any(self.presence[label])

    def _insert(self, axes: list[Axis], label: int, fills_gap: bool) -> None:
        """Puts a label after the one that preceded it, or in the nearest axis of size 1."""
        earlier = [(p.label, i + 1) for i, axis in enumerate(axes) for p in axis if p.label < label]
        index = max(earlier, default=(0, 0))[1]
        gaps = [i for i, axis in enumerate(axes) if not axis] if fills_gap else []
        if gaps:
            axes[min(gaps, key=lambda gap: (abs(gap - index), -gap))] = (Piece(label),)
        else:
            axes.insert(index, (Piece(label),))

    def axes_of(self, port: int, axes: Sequence[Axis]) -> list[Axis]:
        """The stored axes that one operand has, before leading ones are trimmed."""
        fit, sizes = self.operands[port].fit, self.sizes[port]
        if fit is _BROADCAST or (fit is _DROP and len(sizes) == len(self.labels)):
            return list(axes)
        return [
            axis
            for axis in axes
            if any(piece.label in sizes for piece in axis) or (not axis and fit is _DROP)
        ]

    def layout(self, port: int, axes: Sequence[Axis], rank: int | None = None) -> Layout | None:
        """An operand's layout. A broadcast one drops leading axes of size 1, down to `rank`."""
        question = port, tuple(axes), rank
        if (found := self._layouts.get(question)) is None:
            found = self._layouts[question] = self._layout(*question)
        return found

    def _layout(self, port: int, axes: Axes, rank: int | None) -> Layout | None:
        labels, original, fit = self.operands[port]
        sizes, steps = self.sizes[port], dict(zip(labels, strides(original)))
        factors, shape = [], []
        for axis in self.axes_of(port, axes):
            length: Dim = 1
            for label, stride, size in axis:
                whole = sizes.get(label, 1)
                if whole == 1 and self.kinds[label] is not _OUTER:
                    continue
                if (
                    size is None
                    and (size := whole if stride == 1 else divide(whole, stride)) is None
                ):
                    return None
                length *= size
                factors.append((size, stride * steps[label]))
            shape.append(length)
        if fit is _BROADCAST:
            while len(shape) > (len(original) if rank is None else rank) and shape[0] == 1:
                del shape[0]
        return Layout(simplify(factors), tuple(shape))


@lru_cache(maxsize=1 << 12)
def _stored_pieces(labels: tuple[int, ...], shape: Shape, layout: Layout) -> Axes | None:
    """The pieces that make up each axis of `layout`, whatever the op allows."""
    if (loops := loops_by_axis(layout)) is None:
        return None
    axes = []
    for factors in loops:
        pieces = []
        for factor in factors:
            if (parts := cut(factor, shape)) is None:
                return None
            for index, size, stride in parts:
                outermost = size * stride == shape[index]
                pieces.append(Piece(labels[index], stride, None if outermost else size))
        axes.append(tuple(pieces))
    return tuple(axes)


@lru_cache(maxsize=1 << 12)
def signature(
    operands: tuple[Operand, ...],
    kinds: tuple[tuple[int, Kind], ...] = (),
    marked: frozenset[int] = frozenset(),
    same_rank: bool = False,
) -> Signature:
    """Layers that look alike share one signature, and with it the arrangements worked out."""
    return Signature(operands, kinds, marked, same_rank)


def holds(axis: Axis, labels: Iterable[int]) -> bool:
    """Whether a stored axis belongs to one of `labels`."""
    return bool(axis) and axis[0].label in labels

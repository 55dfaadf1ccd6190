"""Einsum-like signatures: which axes of a node's operands correspond.

Each axis has a *letter* (here a number), as in ``Add: n h w c, c -> n h w c``. An *arrangement*
deals the letters out to stored axes, and every operand takes its own letters in that order. Where
the op does not care, a letter may be cut into pieces, and several letters may share an axis.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from layoutopt.ir.dims import Dim, Shape, divide, numel
from layoutopt.ir.orders import EMPTY, Layout, cut, loops_by_axis, simplify, strides


class Kind(Enum):
    """How freely a letter may be stored."""

    FREE = "the op treats every index alike, so any pieces may go anywhere"
    ONE_AXIS = "it needs an axis to itself, but its indexes may be shuffled"
    OUTER = "the op cuts or joins along it, so only inner pieces that it never parts may leave"
    WHOLE = "it needs an axis to itself, as it is"


class Fit(Enum):
    """What an operand does about the axes whose letters it lacks."""

    DROP = "it has no such axis"
    BROADCAST = "it has an axis of size 1 there, unless that would be a leading one"
    VECTOR = "it has no such axis, and no spare axis of size 1 either"


class Piece(NamedTuple):
    """Part of a letter. The outermost piece has no size of its own: it is what remains."""

    letter: int
    stride: Dim = 1
    size: Dim | None = None


Axis = tuple[Piece, ...]
"""A stored axis. With no pieces, it has size 1."""
Axes = tuple[Axis, ...]


class Operand(NamedTuple):
    letters: tuple[int, ...]
    shape: Shape
    fit: Fit = Fit.DROP


class Signature:
    """The operands of a layer. Letters are numbered in an order that the main operands share."""

    def __init__(
        self,
        operands: tuple[Operand, ...],
        kinds: tuple[tuple[int, Kind], ...],
        marked: frozenset[int],
        same_rank: bool,
    ) -> None:
        """`marked` letters are those that the op's arguments name; they keep to themselves.
        With `same_rank`, every letter keeps exactly one axis."""
        self.operands, self.marked = operands, marked
        self.sizes = [dict(zip(operand.letters, operand.shape)) for operand in operands]
        self.letters = sorted({letter for operand in operands for letter in operand.letters})
        empty = any(EMPTY in operand.shape for operand in operands)
        self.same_rank = same_rank or empty
        self.kinds: dict[int, Kind] = {}
        self.presence: dict[int, tuple[bool, ...]] = {}
        for letter in self.letters:
            sizes = [sizes.get(letter, 1) for sizes in self.sizes]
            kind = dict(kinds).get(letter, Kind.FREE)
            if empty or (kind is not Kind.OUTER and len(set(sizes) - {1}) > 1):
                kind = Kind.WHOLE
            elif same_rank:
                kind = {Kind.FREE: Kind.ONE_AXIS, Kind.OUTER: Kind.WHOLE}.get(kind, kind)
            self.kinds[letter] = kind
            self.presence[letter] = tuple(size != 1 for size in sizes)
        self.named = marked | {letter for letter, _ in kinds} if len(kinds) < 3 else marked
        """The letters that the op works along."""
        self._distinct = {operand: index for index, operand in enumerate(operands)}
        self._pieces: dict[tuple[int, Layout], list[Axis] | None] = {}
        self._arranged: dict[tuple[int, Layout], tuple[Axes, tuple[Layout, ...]] | None] = {}

    def arrange(self, port: int, layout: Layout) -> tuple[Axes, tuple[Layout, ...]] | None:
        """The arrangement nearest to `layout` at `port`, with the layout of every operand."""
        port = self._distinct[self.operands[port]]  # operands that are alike answer alike
        if (port, layout) not in self._arranged:
            axes = self.deal(port, layout)
            found = axes and (self._laid_out(axes) or self._laid_out(self._rejoined(axes)))
            self._arranged[port, layout] = found or None
        return self._arranged[port, layout]

    def _laid_out(self, axes: Axes) -> tuple[Axes, tuple[Layout, ...]] | None:
        layouts = {each: self.layout(index, axes) for each, index in self._distinct.items()}
        if None in layouts.values():
            return None
        return axes, tuple(filter(None, map(layouts.get, self.operands)))

    def _rejoined(self, axes: Axes) -> Axes:
        """With each letter that the op cuts along whole again, where its innermost piece was.

        The writer of such an operand may be able to reorder the rest, as a Conv does its filters.
        """
        return tuple(
            (Piece(axis[0].letter),) if axis and self.kinds[axis[0].letter] is Kind.OUTER else axis
            for axis in axes
            if not axis or self.kinds[axis[0].letter] is not Kind.OUTER or axis[-1].stride == 1
        )

    def pieces(self, port: int, layout: Layout) -> list[Axis] | None:
        """The letters of one operand, as `layout` deals them out and as their kinds allow."""
        if (port, layout) not in self._pieces:
            self._pieces[port, layout] = self._cut_up(port, layout)
        axes = self._pieces[port, layout]
        return None if axes is None else list(axes)

    def _cut_up(self, port: int, layout: Layout) -> list[Axis] | None:
        letters, shape, _ = self.operands[port]
        loops = loops_by_axis(layout)
        if loops is None:
            return None
        axes: list[Axis] = []
        for factors in loops:
            if not factors:
                axes.append(())
            starts_axis = True
            for factor in factors:
                parts = cut(factor, shape)
                if parts is None:
                    return None
                for index, size, stride in parts:
                    outermost = size * stride == shape[index]
                    piece = Piece(letters[index], stride, None if outermost else size)
                    self._append(axes, piece, starts_axis)
                    starts_axis = False
        return axes if self._allows(axes) else None

    def _append(self, axes: list[Axis], piece: Piece, starts_axis: bool) -> None:
        kind = self.kinds[piece.letter]
        end = len(axes) - 1
        while end >= 0 and not axes[end]:
            end -= 1
        if end >= 0:
            last = axes[end][-1]
            if last.letter == piece.letter and (kind is not Kind.FREE or not starts_axis):
                if piece.size is not None and last.stride == piece.size * piece.stride:
                    size = None if last.size is None else last.size * piece.size
                    axes[end] = (*axes[end][:-1], Piece(piece.letter, piece.stride, size))
                    return
                if kind is not Kind.OUTER:
                    axes[end] += (piece,)
                    return
            elif not starts_axis and self._alike(last.letter, piece.letter):
                axes[end] += (piece,)
                return
        axes.append((piece,))

    def _alike(self, first: int, second: int) -> bool:
        return (
            self.kinds[first] is self.kinds[second] is Kind.FREE
            and self.presence[first] == self.presence[second]
            and (first in self.marked) == (second in self.marked)
        )

    def _allows(self, axes: list[Axis]) -> bool:
        return not any(
            (self.kinds[axis[0].letter] is Kind.WHOLE and axis != (Piece(axis[0].letter),))
            or (
                self.kinds[axis[0].letter] is Kind.ONE_AXIS
                and any(other and other[0].letter == axis[0].letter for other in axes[:index])
            )
            for index, axis in enumerate(axes)
            if axis
        )

    def deal(self, port: int, layout: Layout) -> Axes | None:
        """`pieces`, with a place found for each letter that `layout` says nothing about."""
        axes = self.pieces(port, layout)
        if axes is None:
            return None
        placed = {piece.letter for axis in axes for piece in axis}
        missing = [letter for letter in self.letters if letter not in placed]
        if not layout.order and any(any(self.presence[letter]) for letter in missing):
            return None  # a mere change of shape, of an operand that sees only some axes
        units = [letter for letter in missing if letter in self.sizes[port]]
        gaps = [index for index, axis in enumerate(axes) if not axis]
        if len(units) == len(gaps):
            for letter, index in zip(units, gaps):
                axes[index] = (Piece(letter),)
                missing.remove(letter)
        for letter in missing:
            if not self._idle(letter):
                self._insert(axes, letter, letter in units)
        axes = [() if axis and self._idle(axis[0].letter) else axis for axis in axes]
        return tuple(axis for axis in axes if axis or not self.same_rank) or None

    def _idle(self, letter: int) -> bool:
        """Whether a letter has size 1 everywhere, and nothing needs to know where it is."""
        free = self.kinds[letter] is Kind.FREE and letter not in self.marked
        return free and not any(self.presence[letter])

    def _insert(self, axes: list[Axis], letter: int, fills_gap: bool) -> None:
        """Puts a letter after the one that preceded it, or in the nearest axis of size 1."""
        earlier = [
            (p.letter, i + 1) for i, axis in enumerate(axes) for p in axis if p.letter < letter
        ]
        index = max(earlier, default=(0, 0))[1]
        gaps = [i for i, axis in enumerate(axes) if not axis] if fills_gap else []
        if gaps:
            axes[min(gaps, key=lambda gap: (abs(gap - index), -gap))] = (Piece(letter),)
        else:
            axes.insert(index, (Piece(letter),))

    def axes_of(self, port: int, axes: Sequence[Axis]) -> list[Axis]:
        """The stored axes that one operand has, before leading ones are trimmed."""
        fit, sizes = self.operands[port].fit, self.sizes[port]
        if fit is Fit.BROADCAST:
            return list(axes)
        return [
            axis
            for axis in axes
            if any(piece.letter in sizes for piece in axis) or (not axis and fit is Fit.DROP)
        ]

    def layout(self, port: int, axes: Sequence[Axis], rank: int | None = None) -> Layout | None:
        """An operand's layout. A broadcast one drops leading axes of size 1, down to `rank`."""
        letters, original, fit = self.operands[port]
        sizes, steps = self.sizes[port], dict(zip(letters, strides(original)))
        factors, shape = [], []
        for axis in self.axes_of(port, axes):
            lengths = []
            for letter, stride, size in axis:
                whole = sizes.get(letter, 1)
                if whole == 1 and self.kinds[letter] is not Kind.OUTER:
                    continue
                if size is None and (size := divide(whole, stride)) is None:
                    return None
                lengths.append(size)
                factors.append((size, stride * steps[letter]))
            shape.append(numel(lengths))
        if fit is Fit.BROADCAST:
            while len(shape) > (len(original) if rank is None else rank) and shape[0] == 1:
                del shape[0]
        return Layout(simplify(factors), tuple(shape))


@lru_cache(maxsize=1 << 12)
def signature(
    operands: tuple[Operand, ...],
    kinds: tuple[tuple[int, Kind], ...] = (),
    marked: frozenset[int] = frozenset(),
    same_rank: bool = False,
) -> Signature:
    """Layers that look alike share one signature, and with it the arrangements worked out."""
    return Signature(operands, kinds, marked, same_rank)


def holds(axis: Axis, letters: Iterable[int]) -> bool:
    """Whether a stored axis belongs to one of `letters`."""
    return bool(axis) and axis[0].letter in letters

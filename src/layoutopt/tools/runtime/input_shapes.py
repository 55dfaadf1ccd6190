"""Sizes to try for a model's dynamic dims, the likeliest first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import onnx
from onnx import TensorProto

from layoutopt.errors import RunError
from layoutopt.interface.declarations import DeclaredShape, declared_shape
from layoutopt.interface.inputs import InputShapes, pinned

Shapes = dict[str, tuple[int, ...]]

# A row holds the batch size, then the sizes of an input's other dynamic axes in turn. They differ
# where they can, since equal sizes hide a wrong axis. Strided networks want multiples of 32.
_IMAGES = ((1, 64, 96, 32), (2, 96, 64, 32))
_SEQUENCES = ((1, 14, 10, 6), (2, 9, 13, 5))
_VOLUMES = ((1, 16, 24, 8), (2, 24, 16, 32))
_SOUNDS = ((1, 1600), (2, 2400), (1, 16000))
_RARER = (
    *((1, 96, 64, 32), (1, 9, 13, 5)),  # a batch that is dynamic in name only
    *((1, 3, 64, 96), (2, 3, 96, 64), (1, 64, 96, 3), (2, 96, 64, 3)),  # dynamic channels
    *((1, 128, 192, 64), (2, 192, 128, 64), (1, 256, 384, 128)),  # deep strides
    *((batch, side) for side in (224, 256, 384, 512, 640) for batch in (1, 2)),  # fixed windows
    *_SOUNDS,
    *((batch, side) for side in (32, 8, 4, 3, 2, 1) for batch in (1, 2)),
)
_MOST_ELEMENTS = 2**22
_MOST_NAMES = 4


def candidate_shapes(inputs: Sequence[onnx.ValueInfoProto], given: InputShapes) -> Iterator[Shapes]:
    """Distinct shapes for all of `inputs` that fit their declarations and agree with `given`.

    There is always at least one. Raises OptionError if `given` does not fit, and RunError if
    the rank of an input is unknown.
    """
    declared: dict[str, DeclaredShape] = {}
    for info in pinned(inputs, given):
        if (shape := declared_shape(info)) is None:
            raise RunError(
                f"the input {info.name!r} declares no shape; give one with --input-shape"
            )
        declared[info.name] = shape
    seen: list[Shapes] = []
    decoder = Decoder.of(inputs)
    for row in _SEQUENCES * bool(decoder) + _rows(inputs, list(declared.values())):
        sizes: dict[str, int] = {}
        shapes = {name: _filled(shape, row, sizes) for name, shape in declared.items()}
        limit = max(_MOST_ELEMENTS, 4 * _elements(seen[0] if seen else shapes))
        for each in (decoder.fitted(shapes, declared), shapes) if decoder else (shapes,):
            if each not in seen and _elements(each) <= limit:
                seen.append(each)
                yield each


class Decoder(NamedTuple):
    """The inputs of a model with a cache, whose masks cover the past and the new tokens."""

    tokens: str
    cache: str
    past_axis: int
    masks: list[str]

    @classmethod
    def of(cls, inputs: Sequence[onnx.ValueInfoProto]) -> Decoder | None:
        shapes = {info.name: declared_shape(info) or () for info in inputs}
        masks = [
            name
            for name, shape in shapes.items()
            if "mask" in name.lower() and "encoder" not in name and len(shape) > 1
        ]
        tokens = [
            name for name, shape in shapes.items() if len(shape) in (2, 3) and name not in masks
        ]
        caches = [
            (name, axis)
            for name, shape in shapes.items()
            for axis in (len(shape) - 2, len(shape) - 1)
            if len(shape) > 3 and name not in masks and not isinstance(shape[axis], int)
        ]
        return cls(tokens[0], *caches[0], masks) if masks and tokens and caches else None

    def fitted(self, shapes: Shapes, declared: Mapping[str, DeclaredShape]) -> Shapes:
        total = shapes[self.tokens][1] + shapes[self.cache][self.past_axis]
        free = (name for name in self.masks if not isinstance(declared[name][-1], int))
        return shapes | {name: (*shapes[name][:-1], total) for name in free}


def unequal_namesakes(
    inputs: Sequence[onnx.ValueInfoProto], base: Shapes, other: Shapes
) -> Iterator[tuple[tuple[str, ...], Shapes]]:
    """Variants of `base` in which inputs give different sizes to dims of one name, with the names.

    For each name, the first input that has it differs from the rest. Then all names do at once.
    The size is taken from `other`, which is known to run, or else is 1, which broadcasts.
    """
    places: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for info in inputs:
        for axis, dim in enumerate(declared_shape(info) or ()):
            if isinstance(dim, str):
                places[dim].append((info.name, axis))
    shared = tuple(dim for dim, each in places.items() if len({name for name, _ in each}) > 1)
    groups: list[tuple[str, ...]] = [(dim,) for dim in shared[:_MOST_NAMES]]
    groups += [shared] if len(shared) > 1 else []
    for group, (start, source) in product(groups, ((base, other), (other, base))):
        shapes = {name: list(shape) for name, shape in start.items()}
        for name, axis in (places[dim][0] for dim in group):
            size = source[name][axis]
            shapes[name][axis] = size if size != start[name][axis] else 1 + (size == 1)
        yield group, {name: tuple(shape) for name, shape in shapes.items()}


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _rows(
    inputs: Sequence[onnx.ValueInfoProto], shapes: list[DeclaredShape]
) -> tuple[tuple[int, ...], ...]:
    dynamic = [(sum(not isinstance(dim, int) for dim in shape[1:]), len(shape)) for shape in shapes]
    count, rank = max(dynamic, default=(0, 0))
    if count > 2:
        return _VOLUMES + _SEQUENCES + _RARER + _IMAGES
    if rank > 3:
        return _IMAGES + _RARER + _VOLUMES + _SEQUENCES
    if rank == 2 and [info.type.tensor_type.elem_type for info in inputs] == [TensorProto.FLOAT]:
        return _SOUNDS + _SEQUENCES + _RARER
    return _SEQUENCES + _IMAGES + _RARER + _VOLUMES


def _filled(shape: DeclaredShape, row: tuple[int, ...], sizes: dict[str, int]) -> tuple[int, ...]:
    """`shape` with sizes from `row`. A dim name keeps the size that it first got, in `sizes`."""
    batch, *others = row
    filled, taken = [], 0
    for axis, dim in enumerate(shape):
        if isinstance(dim, int):
            filled.append(dim)
            continue
        if axis == 0 and len(shape) > 1:
            size = batch
        elif axis == 0:
            size = others[0]
        else:
            size, taken = others[taken % len(others)], taken + 1
        filled.append(
            size if dim is None or (axis == 0 and dim in shape[1:]) else sizes.setdefault(dim, size)
        )
    return tuple(filled)

"""Plausible sizes for a model's dynamic dims, the likeliest first.

The first set is the *typical* one. The planner counts bytes at it, and `check` feeds it first.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import product

import onnx
from onnx import TensorProto

from layoutopt.errors import OptionError, RunError
from layoutopt.interface.caches import Cache, find_caches
from layoutopt.interface.declarations import DeclaredShape, declared_shape
from layoutopt.interface.inputs import InputShapes, pinned
from layoutopt.ir.model import Model

Shapes = dict[str, tuple[int, ...]]
Typical = Mapping[str, int | Sequence[int | None]]
"""Maps the name of a dim to a size, or that of an input to a shape."""
_Declared = Mapping[str, DeclaredShape]

# A row holds the batch size, then the sizes of an input's other dynamic axes in turn. They differ
# where they can, since equal sizes hide a wrong axis. Strided networks want multiples of 32.
_IMAGES = ((1, 192, 256, 32), (2, 96, 64, 32))
_SEQUENCES = ((1, 32, 24, 16), (2, 9, 13, 5), (1, 14, 10, 6))
_VOLUMES = ((1, 32, 96, 64), (2, 24, 16, 32), (1, 16, 24, 8))
_SOUNDS = ((1, 16000), (2, 2400), (1, 1600))
_RARER = (
    *((1, 96, 64, 32), (1, 9, 13, 5)),  # a batch that is dynamic in name only
    *((1, 3, 64, 96), (2, 3, 96, 64), (1, 64, 96, 3), (2, 96, 64, 3)),  # dynamic channels
    *((1, 128, 192, 64), (2, 192, 128, 64), (1, 256, 384, 128)),  # deep strides
    *((batch, side) for side in (224, 256, 384, 512, 640) for batch in (1, 2)),  # fixed windows
    *_SOUNDS,
    *((batch, side) for side in (32, 8, 4, 3, 2, 1) for batch in (1, 2)),
)
_LONG_CACHE = 447  # with one new token, this is the most that Whisper takes
_MOST_ELEMENTS = 2**22
_MOST_NAMES = 4


def assume_typical_sizes(model: Model, typical: Typical | None = None) -> None:
    """Notes in `model` the shapes at which its bytes are to be counted. It pins nothing."""
    if not isinstance(typical, Mapping | None):
        raise OptionError(f"typical must map each name to a size or a shape, not {typical!r}")
    dims = {name: size for name, size in (typical or {}).items() if not isinstance(size, Sized)}
    shapes = {name: size for name, size in (typical or {}).items() if isinstance(size, Sized)}
    inputs = pinned(model.graph.input_types, shapes, dims)
    ranked = [info for info in inputs if declared_shape(info) is not None]
    model.typical = next(candidate_shapes(ranked, {}, find_caches(model)))


def candidate_shapes(
    inputs: Sequence[onnx.ValueInfoProto], given: InputShapes, caches: Sequence[Cache]
) -> Iterator[Shapes]:
    """Distinct shapes for all of `inputs` that fit their declarations and agree with `given`.

    There is always at least one. For a decoder, the first is one step: a new token and a long
    cache. Raises OptionError if `given` does not fit, and RunError if an input has no known rank.
    """
    declared: dict[str, DeclaredShape] = {}
    for info in pinned(inputs, given):
        if (shape := declared_shape(info)) is None:
            raise RunError(
                f"the input {info.name!r} declares no shape; give one with --input-shape"
            )
        declared[info.name] = shape
    seen: list[Shapes] = []
    for shapes in _guesses(inputs, declared, caches):
        limit = max(_MOST_ELEMENTS, 4 * _elements(seen[0] if seen else shapes))
        if shapes not in seen and _elements(shapes) <= limit:
            seen.append(shapes)
            yield shapes


def _guesses(
    inputs: Sequence[onnx.ValueInfoProto], declared: _Declared, caches: Sequence[Cache]
) -> Iterator[Shapes]:
    rows = _rows(inputs, list(declared.values()))
    if is_decoder := any(cache.axis is not None for cache in caches):
        yield step_shapes(declared, caches, _LONG_CACHE)
        rows = _SEQUENCES[1:] + rows
    for row in rows:
        sizes: dict[str, int] = {}
        shapes = {name: _filled(shape, row, sizes) for name, shape in declared.items()}
        if is_decoder:
            yield _with_whole_masks(shapes, declared, caches)
        yield shapes


def step_shapes(declared: _Declared, caches: Sequence[Cache], length: int) -> Shapes:
    """The shapes with which a decoder takes one new token, after `length` earlier ones."""
    axes, sizes = {cache.past: cache.axis for cache in caches}, dict[str, int]()
    shapes = {}
    for name, shape in declared.items():
        filled = list(_filled(shape, (1, _LONG_CACHE if "encoder" in name else 1), sizes))
        if (axis := axes.get(name)) is not None and not isinstance(shape[axis], int):
            filled[axis] = length
        shapes[name] = tuple(filled)
    return _with_whole_masks(shapes, declared, caches)


def token_inputs(declared: _Declared, caches: Sequence[Cache]) -> list[str]:
    """The inputs of a decoder that have an entry for each new token, on their second axis."""
    pasts = {cache.past for cache in caches}
    own = (name for name in declared if name not in pasts and "encoder" not in name)
    return [name for name in own if len(declared[name]) > 1 and "mask" not in name.lower()]


def _with_whole_masks(shapes: Shapes, declared: _Declared, caches: Sequence[Cache]) -> Shapes:
    """A decoder's masks cover the past and the new tokens together."""
    past = [shapes[c.past][c.axis] for c in caches if c.axis is not None and c.past in shapes]
    new = [shapes[name][1] for name in token_inputs(declared, caches)]
    masks = [name for name in declared if "mask" in name.lower() and "encoder" not in name]
    free = (n for n in masks if len(declared[n]) > 1 and not isinstance(declared[n][-1], int))
    return shapes | {name: (*shapes[name][:-1], sum(past[:1] + new[:1])) for name in free}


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

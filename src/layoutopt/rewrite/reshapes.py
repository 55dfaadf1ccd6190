"""Gives a tensor another shape, with as little shape arithmetic as is right at every size."""

from itertools import count

from layoutopt.ir.dims import Dim, Shape, numel, static, zero_factors
from layoutopt.ir.model import Value
from layoutopt.rewrite.dim_writer import DimWriter, Unbuildable


def constant_target(before: Shape, after: Shape) -> list[int] | None:
    """A Reshape's shape input that needs no run-time size: 0 copies a dim, and -1 infers one."""
    if 0 in after:
        return None
    dynamic = [axis for axis, dim in enumerate(after) if not isinstance(dim, int)]
    moved = [axis for axis in dynamic if before[axis : axis + 1] != (after[axis],)]
    if moved and (len(moved) > 1 or not _can_infer(after, moved[0])):
        return None
    return [dim if isinstance(dim, int) else -(axis in moved) for axis, dim in enumerate(after)]


def _can_infer(dims: Shape, axis: int) -> bool:
    """A -1 is an error when another dim is 0, as an empty batch is."""
    others = (*dims[:axis], *dims[axis + 1 :])
    return all(dim != 0 and not zero_factors(dim) for dim in others)


def reshape(sizes: DimWriter, data: Value, output: Value) -> Value:
    """Adds the nodes that write `output`, which has the elements of `data` in another shape."""
    builder, before, after = sizes.builder, data.shape, output.shape
    assert before is not None and after is not None
    if (target := constant_target(before, after)) is not None:
        return builder.add("Reshape", [data, builder.integers(target, "shape")], output)
    if before == after:  # with a size of 0
        return builder.add("Identity", [data], output)
    if [dim for dim in before if dim != 1] == [dim for dim in after if dim != 1]:
        return _move_unit_axes(sizes, data, output)
    if len(after) == 2 and builder.opset >= 9:  # earlier, Flatten takes only floats
        for axis in range(len(before) + 1):
            if (numel(before[:axis]), numel(before[axis:])) == after:
                return builder.add("Flatten", [data], output, axis=axis)
    dims: list[Dim] = list(after)
    hard = [axis for axis, dim in enumerate(dims) if not sizes.is_at_hand(dim, data)]
    hard.sort(key=lambda axis: sizes.can_write(dims[axis], data))
    if hard and sizes.existing(after) is None and _can_infer(after, hard[0]):
        dims[hard[0]] = -1
    # Without allowzero, a size that turns out to be 0 copies the dim in its position.
    literal = builder.opset >= 14 and -1 not in dims
    if 0 in dims and not literal:
        raise Unbuildable
    if not literal and -1 not in dims:
        if (safe := _safe_when_empty(before, dims)) is None:
            return _with_dynamic_dims_in_place(sizes, data, output)
        dims = safe
    if not literal and (-1 in dims or sizes.existing(after) is None):
        copying = [
            0 if before[i : i + 1] == (d,) and not static([d]) else d for i, d in enumerate(dims)
        ]
        # onnxruntime puts a -1 for a lone computed size, which fails beside an empty axis.
        if -1 in dims or sum(not isinstance(dim, int) for dim in copying) != 1:
            dims = copying
    inputs = [data, sizes.vector(tuple(dims), data)]
    return builder.add("Reshape", inputs, output, **{"allowzero": 1} if literal else {})


def _safe_when_empty(before: Shape, dims: list[Dim]) -> list[Dim] | None:
    """`dims`, with a -1 for a size that as a 0 would copy some other dim."""
    unsafe = [
        axis
        for axis, dim in enumerate(dims)
        if not zero_factors(dim) <= zero_factors(before[axis] if axis < len(before) else 1)
    ]
    if unsafe and not _can_infer(tuple(dims), unsafe[0]):
        return None  # no one target is right whichever dim is 0
    return [-1 if axis in unsafe else dim for axis, dim in enumerate(dims)]


def _with_dynamic_dims_in_place(sizes: DimWriter, data: Value, output: Value) -> Value:
    """Pads both shapes with axes of size 1, until a Reshape can copy every dynamic dim."""
    builder, before, after = sizes.builder, list(data.shape or ()), list(output.shape or ())
    highest = max(len(before), len(after))
    for axis in count():
        fixed = [axis < len(shape) and isinstance(shape[axis], int) for shape in (before, after)]
        if before[axis : axis + 1] != after[axis : axis + 1] and not all(fixed):
            if not any(fixed):
                raise Unbuildable
            (after if fixed[0] else before).insert(axis, 1)
        if axis >= max(len(before), len(after)):
            break
    if len(before) > highest or (target := constant_target(tuple(before), tuple(after))) is None:
        raise Unbuildable
    if tuple(before) != data.shape:
        padded = builder.value(f"{output.name}/padded", data.dtype, tuple(before))
        data = _move_unit_axes(sizes, data, padded)
    inputs = [data, builder.integers(target, "shape")]
    if tuple(after) == output.shape:
        return builder.add("Reshape", inputs, output)
    padded = builder.value(f"{output.name}/padded", data.dtype, tuple(after))
    return _move_unit_axes(sizes, builder.add("Reshape", inputs, padded), output)


def _move_unit_axes(sizes: DimWriter, data: Value, output: Value) -> Value:
    """Squeezes out the axes of size 1 that are not wanted where they are, and adds the others."""
    builder, before, after = sizes.builder, data.shape or (), output.shape or ()
    dropped, added, old, new = [], [], 0, 0
    while old < len(before) or new < len(after):
        if before[old : old + 1] == after[new : new + 1]:
            old, new = old + 1, new + 1
        elif before[old : old + 1] == (1,):
            dropped.append(old)
            old += 1
        else:
            added.append(new)
            new += 1
    if dropped:
        kept = tuple(dim for axis, dim in enumerate(before) if axis not in dropped)
        squeezed = builder.value(f"{output.name}/squeezed", data.dtype, kept) if added else output
        data = builder.with_axes("Squeeze", data, dropped, squeezed)
    return builder.with_axes("Unsqueeze", data, added, output) if added else data

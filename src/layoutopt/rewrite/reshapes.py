"""Gives a tensor another shape, with as little shape arithmetic as is right at every size."""

from layoutopt.ir.dims import Dim, Shape, atoms_of, batch_factors, numel, static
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
    return all(dim != 0 and all(atom.never_zero for atom in atoms_of(dim)) for dim in others)


def reshape(sizes: DimWriter, data: Value, output: Value) -> Value:
    """Adds the nodes that write `output`, which has the elements of `data` in another shape."""
    builder, before, after = sizes.builder, data.shape, output.shape
    assert before is not None and after is not None
    if (target := constant_target(before, after)) is not None:
        return builder.add("Reshape", [data, builder.integers(target, "shape")], output)
    if [dim for dim in before if dim != 1] == [dim for dim in after if dim != 1]:
        return _move_unit_axes(sizes, data, output)
    if len(after) == 2 and builder.opset >= 9:  # earlier, Flatten takes only floats
        for axis in range(len(before) + 1):
            if (numel(before[:axis]), numel(before[axis:])) == after:
                return builder.add("Flatten", [data], output, {"axis": axis})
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
        dims = _safe_for_empty_batch(before, dims)
    if not literal and (-1 in dims or sizes.existing(after) is None):
        dims = [
            0 if before[i : i + 1] == (d,) and not static([d]) else d for i, d in enumerate(dims)
        ]
    inputs = [data, sizes.vector(tuple(dims), data)]
    return builder.add("Reshape", inputs, output, {"allowzero": 1} if literal else {})


def _safe_for_empty_batch(before: Shape, dims: list[Dim]) -> list[Dim]:
    """`dims`, with a -1 for the batch if as a 0 it would copy some other dim.

    Before opset 14, no one target is right whichever of two dynamic dims is 0. The batch is the
    one that may well be.
    """
    batched = [axis for axis, dim in enumerate(dims) if batch_factors(dim)]
    if all(
        axis < len(before) and batch_factors(dims[axis]) <= batch_factors(before[axis])
        for axis in batched
    ):
        return dims
    if len(batched) > 1:
        raise Unbuildable
    return [-1 if axis in batched else dim for axis, dim in enumerate(dims)]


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

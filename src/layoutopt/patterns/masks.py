"""``x[mask]``, as PyTorch exports it: with the indices ``nonzero(mask)ᵀ``."""

import numpy as np
from onnx import TensorProto as Types

from layoutopt.ir.dims import Shape, numel
from layoutopt.ir.model import Node
from layoutopt.ir.operands import operand, shape_of, transpose_perm
from layoutopt.patterns.matching import Site, pattern
from layoutopt.rules.choices import Argument, In, Recipe
from layoutopt.rules.decompose import StepWriter


def _flattened(
    node: Node, site: Site, writer: StepWriter
) -> tuple[Argument, Argument, Shape] | None:
    """The data and the mask with the mask's axes merged into one, and the data's new shape."""
    transpose = site.writer(node.input(1), "Transpose", shared=True)
    search = transpose and site.writer(transpose.input(0), "NonZero", shared=True)
    if (
        not search
        or not transpose
        or transpose_perm(transpose) != (1, 0)
        or node.attribute("batch_dims")
    ):
        return None
    data, mask = operand(node, 0), operand(search, 0)
    shape, covered = shape_of(data), shape_of(mask, 1)
    # A mask may be shorter than the first axis, in both forms alike.
    if (
        mask.dtype != Types.BOOL
        or shape[1 : len(covered)] != covered[1:]
        or len(shape) < len(covered)
    ):
        return None
    flat = (numel(shape[: len(covered)]), *shape[len(covered) :])
    return (
        writer.reshaped(data, shape, flat),
        writer.reshaped(mask, covered, (numel(covered),)),
        flat,
    )


@pattern("GatherND", "compress")
def _read(node: Node, site: Site) -> Recipe | None:
    if (found := _flattened(node, site, writer := StepWriter(node))) is None:
        return None
    writer.add("Compress", *found[:2], axis=0)
    return writer.recipe()


@pattern("ScatterND", "compress")
def _write(node: Node, site: Site) -> Recipe | None:
    """With one axis left, the indices are a single row, which a Reshape turns into a column."""
    found = _flattened(node, site, writer := StepWriter(node))
    if found is None or node.attribute("reduction", "none") != "none":
        return None
    rows, mask, flat = found
    column = writer.add("Reshape", writer.add("NonZero", mask), np.array([-1, 1], np.int64))
    writer.add("Reshape", writer.add("ScatterND", rows, column, In(2), shape=flat))
    return writer.recipe()

"""``x[mask]``, as PyTorch exports it: with the indices ``nonzero(mask)ᵀ``.

With the mask's axes merged into one, the indices are a single row, which needs no Transpose.
"""

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import input_shape, operand, shape_of, transpose_perm
from layoutopt.patterns.matching import SAME_OPS, Site, pattern
from layoutopt.rules.choices import Recipe
from layoutopt.rules.decompose import StepWriter


@pattern("GatherND ScatterND", SAME_OPS, after="Transpose")
def _boolean_index(node: Node, site: Site) -> Recipe | None:
    indices = operand(node, 1)
    readers = list(dict.fromkeys(site.readers[indices]))
    transpose = site.writer(indices, "Transpose", shared=True)
    search = transpose and site.writer(transpose.input(0), "NonZero")
    if not search or not transpose or transpose_perm(transpose) != (1, 0):
        return None
    mask = operand(search, 0)
    if not site.is_private(indices, len(readers)) or not all(
        _fits(r, indices, mask, site) for r in readers
    ):
        return None
    compresses = "compress" in site.kinds and mask.dtype == Types.BOOL
    for reader in readers:
        writer, covered = StepWriter(reader), shape_of(mask)
        flat_mask = writer.reshaped(mask, covered, (numel(covered),))
        if reader.op == "Shape":
            count = writer.add(
                "Gather", writer.add("Shape", writer.add("NonZero", flat_mask)), _vector(1)
            )
            writer.add("Concat", count, _vector(len(covered)), axis=0)
        else:
            shape = input_shape(reader)
            flat = (numel(shape[: len(covered)]), *shape[len(covered) :])
            rows = writer.reshaped(operand(reader, 0), shape, flat)
            if reader.op == "GatherND" and compresses and _is_compressible(operand(reader, 0)):
                writer.add("Compress", rows, flat_mask, axis=0)
                site.kind = "compress"
            else:
                column = writer.add("Reshape", writer.add("NonZero", flat_mask), _vector(-1, 1))
                result = writer.add(reader.op, rows, column, *reader.inputs[2:], shape=flat)
                if reader.op == "ScatterND":
                    writer.add("Reshape", result)
        site.others[reader] = writer.recipe()
    return site.others.pop(node)


def _fits(reader: Node, indices: Value, mask: Value, site: Site) -> bool:
    if (
        not site.may_change(reader)
        or reader.attribute("batch_dims")
        or reader.attribute("reduction", "none") != "none"
    ):
        return False
    if reader.op == "Shape":
        return reader.attribute("end") is None and not reader.attribute("start")
    if reader.op not in ("GatherND", "ScatterND") or reader.inputs.count(indices) != 1:
        return False
    shape, covered = input_shape(reader), shape_of(mask, 2)
    # A mask may be shorter than the first axis, in both forms alike.
    return (
        reader.input(1) is indices
        and len(shape) >= len(covered)
        and shape[1 : len(covered)] == covered[1:]
    )


def _is_compressible(data: Value) -> bool:
    return bool(data.dtype) and data.dtype != Types.BFLOAT16


def _vector(*numbers: int) -> Array:
    return np.array(numbers, np.int64)

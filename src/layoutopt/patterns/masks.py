"""``x[mask]``, as PyTorch exports it: with the indices ``nonzero(mask)ᵀ``.

With the mask's axes merged into one, the indices are a single row, which needs no Transpose.
"""

from functools import partial

import numpy as np
from onnx import TensorProto as Types

from layoutopt.files.payload import Array
from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import input_shape, operand, shape_of, transpose_perm
from layoutopt.patterns.matching import SAME_OPS, Replacement, Site, pattern, require
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Recipe


@pattern("GatherND ScatterND", SAME_OPS, after="Transpose")
def _boolean_index(node: Node, site: Site) -> Replacement | None:
    indices = operand(node, 1)
    readers = list(dict.fromkeys(site.readers[indices]))
    transpose = site.writer(indices, "Transpose", shared=True)
    search = transpose and site.writer(transpose.input(0), "NonZero")
    if not search or not transpose or transpose_perm(transpose) != (1, 0):
        return None
    mask = operand(search, 0)

    is_private = site.is_private(indices, len(readers))
    indexes = is_private and all(_indexes(each, indices, site) for each in readers)
    require(indexes, "the indices of its mask are needed elsewhere")
    covered = shape_of(mask, 2)
    shapes = [input_shape(each) for each in readers if each.op != "Shape"]
    # A mask may be shorter than the first axis, in both forms alike.
    fits = all(shape[1 : len(covered)] == covered[1:] for shape in shapes)
    require(fits, "its mask may have other dims than its data")

    compresses = "compress" in site.stripped.options.rewrites and mask.dtype == Types.BOOL
    compressed = [each for each in readers if compresses and _is_compressible(each)]
    site.kind = "compress" if compressed else SAME_OPS
    return {each: partial(_with_flat_mask, each, mask, each in compressed) for each in readers}


def _indexes(reader: Node, indices: Value, site: Site) -> bool:
    if not site.may_change(reader) or reader.attribute("batch_dims"):
        return False
    if reader.op == "Shape":
        return reader.attribute("end") is None and not reader.attribute("start")
    reduces = reader.attribute("reduction", "none") != "none"
    is_plain = reader.op == "GatherND" or (reader.op == "ScatterND" and not reduces)
    return is_plain and reader.input(1) is indices and reader.inputs.count(indices) == 1


def _is_compressible(reader: Node) -> bool:
    dtype = operand(reader, 0).dtype
    return reader.op == "GatherND" and bool(dtype) and dtype != Types.BFLOAT16


def _with_flat_mask(reader: Node, mask: Value, compresses: bool) -> Recipe:
    writer, covered = StepWriter(reader), shape_of(mask)
    flat_mask = writer.reshaped(mask, covered, (numel(covered),))
    if reader.op == "Shape":
        found = writer.add("Shape", writer.add("NonZero", flat_mask))
        writer.add("Concat", writer.add("Gather", found, _vector(1)), _vector(len(covered)), axis=0)
        return writer.recipe()
    shape = input_shape(reader)
    flat = (numel(shape[: len(covered)]), *shape[len(covered) :])
    rows = writer.reshaped(operand(reader, 0), shape, flat)
    if compresses:
        writer.add("Compress", rows, flat_mask, axis=0)
    else:
        column = writer.add("Reshape", writer.add("NonZero", flat_mask), _vector(-1, 1))
        result = writer.add(reader.op, rows, column, *reader.inputs[2:], shape=flat)
        if reader.op == "ScatterND":
            writer.add("Reshape", result)
    return writer.recipe()


def _vector(*numbers: int) -> Array:
    return np.array(numbers, np.int64)

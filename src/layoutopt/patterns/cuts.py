"""Patterns in which a tensor that is cut into parts is never made: each part is made by itself."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from itertools import accumulate, pairwise, starmap

import numpy as np

from layoutopt.files.payload import Array
from layoutopt.ir.dims import Dim, static
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, axis_of, input_shape, operand, shape_of
from layoutopt.ir.orders import Layout, Move, dims_of, finest_move, loops_by_axis
from layoutopt.ops.constants import contents, has_contents, is_quantized, scalar
from layoutopt.ops.elementwise import is_elementwise
from layoutopt.ops.lookup import axis_labels, plain_rule
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.ops.slicing import clamped_range, slice_ranges
from layoutopt.patterns.matching import Replacement, Site, pattern, require, require_own
from layoutopt.rules.decompose import StepWriter
from layoutopt.rules.rule import Argument, In, Recipe
from layoutopt.rules.shapes import replaced

_CUTS, _MOST_TENSORS = "Gather Slice Split", 48
_AFTER_CONVS = [op for op in OPS if is_elementwise(op) and "." not in op and not OPS[op].wraps]
_AFTER_CONVS += ["BatchNormalization", "Concat", "Conv", "Reshape", "Transpose"]
_Reader = Callable[[Value], Array]
_Cuts = Mapping[Node, list[range]]
"""For each node that cuts a tensor, the indexes that each of its outputs takes."""


@pattern(_CUTS, "split-projection")
def _fused_projection(node: Node, site: Site) -> Replacement | None:
    """Each part that is cut from a projection gets one of its own, and so its own layout."""
    projected = data = operand(node, 0)
    alias, (axis, cuts) = site.stripped.aliases.get(data), _cuts(node, site)
    while view := site.writer(
        projected, "Identity", "Reshape", "Transpose", shared=projected is data
    ):
        projected = operand(view, 0)
    loops = alias and loops_by_axis(Layout(alias.order, dims_of(data)))
    if not alias or not loops or projected is not alias.source.value or len(loops[axis]) != 1:
        return None
    size, stride, columns = static((*loops[axis][0], shape_of(projected, 1)[-1])) or (0, 0, 0)
    if not size * stride * columns or columns % (size * stride):
        return None  # it cuts the rows
    if projected is not data and not site.is_private(projected):
        return None
    axes = _cut_axes(projected, len(shape_of(projected)) - 1, site, ("Add", "Gemm", "MatMul"))
    _require_all(cuts, size)

    factors, read = tuple(loop for each in loops for loop in each), cache(contents)
    places = np.arange(columns) // stride % size  # of each column, along the cut axis

    def write(writer: StepWriter, span: range) -> None:
        part = np.flatnonzero(np.isin(places, span))
        split, perm = finest_move(factors)
        step = Move(replaced(split, perm[factors.index((size, stride))], len(span)), perm)
        result = _part(writer, projected, axes, part, read)
        writer.add("Reshape", writer.moved(result, writer.steps[-1].shape, step))

    return _for_each_part(cuts, write)


@pattern("Slice Split", "split-conv", after="Concat")
def _fused_convs(node: Node, site: Site) -> Replacement | None:
    """A detector joins its heads and then parts boxes from scores. Its Convs write them apart.

    Without the join, two Convs cost Rockchip's NPU more than one and a Split.
    """
    data, (axis, cuts), read = operand(node, 0), _cuts(node, site), cache(contents)
    axes = _cut_axes(data, axis, site, _AFTER_CONVS)
    _require_all(cuts, shape_of(data)[axis])
    return _for_each_part(
        cuts, lambda writer, span: _part(writer, data, axes, np.array(span), read)
    )


@pattern("Split", "split-as-slices", since=10)
def _slices(node: Node, site: Site) -> Replacement | None:
    """onnx2tf 2.6.9 marks the other axes of a Split's results as dynamic, and not a Slice's."""
    axis, spans = _ranges(node)
    require(not is_quantized(node), "it is quantized")
    return _for_each_part({node: spans}, lambda writer, span: writer.sliced(In(0), axis, span))


def _cuts(first: Node, site: Site) -> tuple[int, _Cuts]:
    """The axis along which all the readers of a tensor cut it, and what each of them takes."""
    data = operand(first, 0)
    cutters = list(dict.fromkeys(site.readers[data]))
    if first is not cutters[0] or not site.is_private(data, len(cutters)):
        raise Unknown("another match covers it, or it must stay whole")
    if is_constant(data) or not all(n.op in _CUTS.split() and n.input(0) is data for n in cutters):
        raise Unknown("it is a constant, or is needed whole")
    axes, spans = zip(*map(_ranges, cutters))
    if len(set(axes)) > 1 or sum(map(len, spans)) < 2 or not all(map(site.may_change, cutters)):
        raise Unknown("it is not cut into parts")
    return axes[0], dict(zip(cutters, spans))


def _ranges(cutter: Node) -> tuple[int, list[range]]:
    """The axis along which a node cuts its input, and the indexes that each output takes."""
    shape = input_shape(cutter)
    if cutter.op == "Slice":
        (axis, *numbers), *others = slice_ranges(cutter, len(shape)) or [(0, 0, 0, 0)]
        if not others and (plain := static((*shape[axis : axis + 1], *numbers))) and plain[-1] == 1:
            return axis, [clamped_range(*plain)]
    elif cutter.op == "Gather":
        index, size = scalar(operand(cutter, 1)), shape[axis := axis_of(cutter, 0, len(shape))]
        if index is not None and isinstance(size, int):
            return axis, [range(start := int(index) + size * (index < 0), start + 1)]
    else:
        axis = axis_of(cutter, 0, len(shape))
        if sizes := static(shape_of(value)[axis] for value in cutter.outputs):
            return axis, [*starmap(range, pairwise((0, *accumulate(sizes))))]
    raise Unknown("its parts are not known")


def _require_all(cuts: _Cuts, size: object) -> None:
    spans = sorted((span for each in cuts.values() for span in each), key=lambda span: span.start)
    ends = [0, *(span.stop for span in spans)]
    is_whole = ends == [*(span.start for span in spans), size] and all(spans)
    require(is_whole, "its parts overlap or leave a gap")


def _cut_axes(result: Value, axis: int, site: Site, ops: Collection[str]) -> dict[Value, int]:
    """The tensors that have an axis of `result`, back through `ops` to the weights that give it."""
    axes, pending, whole, layers = {result: axis}, [result], set[Value](), set[Node]()
    for value in pending:
        if is_constant(value):
            continue
        layer = site.writer(value, *ops, shared=True)
        if not layer or len(layer.outputs) > 1 or len(axes) > _MOST_TENSORS:
            raise Unknown("its axis does not come from weights alone")
        layers.add(layer)
        followers = _followers(layer, axes[value], shape_of(value)[axes[value]])
        whole.update(set(layer.reads()) - followers.keys())
        pending += [each for each in followers if each not in axes]
        if any(axes.setdefault(each, at) != at for each, at in followers.items()):
            raise Unknown("a tensor would be cut along two axes")

    require(not any(map(is_quantized, layers)), "it is quantized")
    for value in pending[1:]:
        if is_constant(value) and (len(shape_of(value)) > 1 or not has_contents(value)):
            require_own(value, site)
        is_own = site.is_private(value, len(layers.intersection(site.readers[value])))
        require(value not in whole and (is_own or is_constant(value)), "its data is needed whole")
    return axes


def _followers(node: Node, axis: int, size: Dim) -> dict[Value, int]:
    """The operands that have an axis of the result, each with its place there."""
    is_dense = is_constant(node.input(1)) and not is_constant(node.input(0))
    if node.op == "Conv" and axis == 1 and is_dense and node.attribute("group", 1) == 1:
        return dict.fromkeys(node.reads()[1:], 0)
    is_plain = (OPS[node.op].labels or plain_rule(node)) and (
        is_dense or not OPS[node.op].mult_adds
    )
    if is_plain and (ports := axis_labels(node)) and (label := ports[-1][1][axis]) is not None:
        found = {value: labels.index(label) for value, labels in ports[:-1] if label in labels}
        sizes = {value: shape_of(value)[at] for value, at in found.items()}
        if size in sizes.values() and {1, size}.issuperset(sizes.values()):
            return {value: at for value, at in found.items() if sizes[value] != 1}
    raise Unknown("it does not treat all indexes of that axis alike")


def _part(
    writer: StepWriter, result: Value, axes: Mapping[Value, int], indexes: Array, read: _Reader
) -> Argument:
    """Writes the layers that lead to `result` for only these indexes of the cut axis."""

    @cache
    def made(value: Value | None) -> Argument:
        if value is None or value not in axes:
            return value
        if is_constant(value) or not (node := value.producer):
            return read(value).take(indexes, axes[value])
        shape = replaced(shape_of(value), axes[value], len(indexes))
        if node.op == "Reshape":
            return writer.add(node.op, made(node.input(0)), shape=shape)
        return writer.add(node.op, *map(made, node.inputs), shape=shape, **node.attributes())

    return made(result)


def _for_each_part(cuts: _Cuts, write: Callable[[StepWriter, range], object]) -> Replacement:
    def recipe(cutter: Node) -> Recipe:
        writer = StepWriter(cutter)
        for index, span in enumerate(cuts[cutter]):
            write(writer, span)
            writer.recipe(index)
        return writer.steps

    return {cutter: partial(recipe, cutter) for cutter in cuts}

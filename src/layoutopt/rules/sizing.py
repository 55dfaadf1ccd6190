"""Rules for ops whose arguments have an entry for each axis."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from layoutopt.ir.dims import Dim
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node
from layoutopt.ir.operands import (
    Unknown,
    axes_or_all,
    input_shape,
    integers,
    numbers,
    operand,
    resize_argument,
    shape_of,
    wrap_axes,
)
from layoutopt.ir.orders import real_dims
from layoutopt.rules.axiswise import (
    Arrangement,
    Form,
    aligned,
    axiswise,
    outputs_like,
    picked,
    trait_if,
    whole,
)
from layoutopt.rules.choices import Argument, Context, In, Recipe, Rule, Sizes, itself
from layoutopt.rules.indexing import is_runtime, like_input, runtime_axes
from layoutopt.rules.letters import Fit, Kind


def _reordered(node: Node, index: int, arrangement: Arrangement, halves: int = 1) -> Recipe:
    """The node with a run-time vector reordered, where each letter has kept one axis."""
    perm = arrangement.perm
    indexes = [half * len(perm) + letter for half in range(halves) for letter in perm]
    return [picked(In(index), indexes, "vector"), itself(node, {index: "vector"})]


def pad(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, with an amount before and after each letter."""
    if is_runtime(node, 3):
        return runtime_axes(node, context, 3)
    data = whole(node.input(0))
    rank, named = len(data.letters), integers(node, "axes", 3)
    pads = numbers(node, "pads", 1) or []
    axes = axes_or_all(named, rank)
    if len(pads) != 2 * len(axes):
        raise Unknown("its pads do not fit its rank")
    before, after = dict(zip(axes, pads)), dict(zip(axes, pads[len(axes) :]))
    padded = axes if named is not None else [a for a in axes if (before[a], after[a]) != (0, 0)]
    runtime = named is None and is_runtime(node, 1)

    def recipe(arrangement: Arrangement) -> Recipe:
        if named is not None:
            return [itself(node, {3: like_input(node, 3, list(map(arrangement.position, axes)))})]
        if runtime:
            return _reordered(node, 1, arrangement, halves=2)
        amounts = arrangement.spread(before, 0) + arrangement.spread(after, 0)
        if node.opset < 11:
            return [itself(node, attributes={"pads": amounts})]
        return [itself(node, {1: Sizes(tuple(amounts))})]

    def mirrors_elsewhere(arrangement: Arrangement) -> bool:
        mirrors = node.attribute("mode", "constant") != "constant"
        return mirrors and bool(padded) and not arrangement.trails(padded)

    kinds = dict.fromkeys(padded, Kind.WHOLE)
    outputs, form = (
        outputs_like(node, data.letters),
        Form(recipe, traits=trait_if("mirror-pad-off-last-axes", mirrors_elsewhere)),
    )
    return axiswise(context, {0: data}, outputs, form, kinds=kinds, same_rank=runtime)


def tile(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, with a count for each letter."""
    data, runtime = whole(node.input(0)), is_runtime(node, 1)
    repeats = dict(enumerate(numbers(node, "repeats", 1) or []))
    if len(repeats) != len(data.letters):
        raise Unknown("its repeats do not fit its rank")

    def recipe(arrangement: Arrangement) -> Recipe:
        if runtime:
            return _reordered(node, 1, arrangement)
        return [itself(node, {1: Sizes(tuple(arrangement.spread(repeats, 1)))})]

    kinds = {letter: Kind.WHOLE for letter, count in repeats.items() if count != 1}
    outputs = outputs_like(node, data.letters)
    return axiswise(context, {0: data}, outputs, Form(recipe), kinds=kinds, same_rank=runtime)


def expand(node: Node, context: Context) -> Rule:
    """``1 b -> a b``"""
    result = whole(node.output(0))
    data = aligned(node.input(0), len(result.letters))._replace(fit=Fit.BROADCAST)
    target = dict(zip(reversed(result.letters), reversed(numbers(node, "shape", 1) or [])))

    def recipe(arrangement: Arrangement) -> Recipe:
        had, has = (real_dims(layout.shape) for layout in arrangement.layouts)
        had = (1,) * (len(has) - len(had)) + had
        dims: list[Dim] = [
            new if old == 1 or isinstance(new, int) else 1 if old == new else asked
            for old, new, asked in zip(had, has, arrangement.spread(target, 1))
        ]
        return [itself(node, {1: Sizes(tuple(dims))})]

    return axiswise(context, {0: data}, {0: result}, Form(recipe))


def constant_of_shape(node: Node, context: Context) -> Rule:
    """``-> a b c``"""
    form = Form(lambda a: [itself(node, {0: Sizes(real_dims(a.layouts[0].shape))})])
    return axiswise(context, {}, outputs_like(node), form)


def _scaled_letters(node: Node, axes: list[int]) -> list[int]:
    name, index = resize_argument(node)
    if name == "sizes":
        before, after = input_shape(node), shape_of(node.output(0))
        return [axis for axis in sorted(axes) if before[axis] != after[axis]]
    if (scales := node.input(index)) and scales.data is None:
        return sorted(axes)
    return sorted(axis for axis, scale in zip(axes, numbers(node, name, index) or []) if scale != 1)


def resize(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w``, in the axis orders that runtimes have a kernel for.

    Nearest-neighbour runs in any order. Cubic and antialiased run channels-first only. Linear runs
    channels-last too, but there integers round differently.
    """
    data, named = whole(node.input(0)), node.attribute("axes")
    rank, mode = len(data.letters), node.attribute("mode", "nearest")
    axes = list(data.letters) if named is None else wrap_axes(named, rank)
    scaled = _scaled_letters(node, axes)
    mapping = node.attribute("coordinate_transformation_mode", "half_pixel")
    crops = mapping == "tf_crop_and_resize"
    floats = operand(node, 0).dtype in (TensorProto.FLOAT, TensorProto.FLOAT16)
    if mode != "nearest" and (mapping.startswith("tf_") or not floats):
        raise Unknown("runtimes interpolate its type or coordinates differently in each layout")
    enlarges = nominal_bytes(operand(node, 0)) < sum(map(nominal_bytes, filter(None, node.outputs)))

    def is_channels_first(arrangement: Arrangement) -> bool:
        spatial = min(arrangement.positions(scaled), default=2) >= 2
        return spatial and (rank == 4 or (rank == 5 and mode != "cubic"))

    def fits(arrangement: Arrangement) -> bool:
        if mode == "nearest" or is_channels_first(arrangement):
            return True
        plain = mode == "linear" and rank == 4 and not node.attribute("antialias", 0)
        return plain and set(arrangement.positions(scaled)) <= {1, 2}

    kind = (
        "nearest-resize" if mode == "nearest" else "linear-enlarge" if enlarges else "linear-shrink"
    )
    traits = trait_if(f"{kind}-channels-last", lambda a: not is_channels_first(a))

    def recipe(arrangement: Arrangement) -> Recipe:
        if named is not None:
            return [itself(node, attributes={"axes": list(map(arrangement.position, axes))})]
        name, index = resize_argument(node)
        perm = arrangement.perm
        if node.input(index) is None:
            return [itself(node, attributes={name: [node.attribute(name)[axis] for axis in perm]})]
        steps, inputs = Recipe(), dict[int, Argument]()
        inputs[index] = _picked_argument(node, index, perm, steps)
        if crops:
            inputs[1] = _picked_argument(node, 1, perm + [rank + axis for axis in perm], steps)
        return [*steps, itself(node, inputs)]

    kinds = dict.fromkeys(data.letters, Kind.WHOLE)
    outputs, form = outputs_like(node, data.letters), Form(recipe, fits, traits)
    return axiswise(context, {0: data}, outputs, form, kinds=kinds, same_rank=True)


def _picked_argument(node: Node, index: int, indexes: list[int], steps: Recipe) -> Argument:
    """Input `index` reordered: at once if it is known, or else by a step added to `steps`."""
    data = operand(node, index).data
    if data is not None:
        reordered = np.take(data, indexes)
        return Sizes(tuple(reordered)) if data.dtype == object else reordered
    steps.append(picked(In(index), indexes, f"vector{index}"))
    return f"vector{index}"

"""Resize, and Upsample before it."""

import math

import numpy as np
from onnx import TensorProto

from layoutopt.ir.dims import Dim, Shape, as_size, similar, static, symbol
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axes_or_all, input_shape, numbers, operand, shape_of
from layoutopt.ops.registry import Family, define
from layoutopt.rules.arguments import reordered
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, trait_if
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Recipe, Rule, edited


def _size_argument(node: Node) -> tuple[str, int]:
    """The name and input index of what gives a Resize's or Upsample's output size."""
    if node.op == "Upsample" or node.opset < 11:
        return "scales", 1
    sizes = node.input(3)
    if sizes and node.input(2) and static(sizes.shape) is None:
        raise Unknown("whether it has scales or sizes is not known")
    return ("sizes", 3) if sizes is not None and sizes.shape != (0,) else ("scales", 2)


def _resized_shape(node: Node, facts: Facts) -> Shape:
    dims = list(input_shape(node))
    name, index = _size_argument(node)
    given = numbers(node, name, index) or []
    axes = axes_or_all(node.attribute("axes"), len(dims))
    if len(given) != len(axes):
        raise Unknown(f"its {name} do not fit its rank")
    crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    stretches = node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    for axis, number in zip(axes, given):
        if name == "sizes":
            dims[axis] = as_size(number) if stretches else symbol()
        else:
            dims[axis] = symbol() if crops else _scaled(dims[axis], number)
    return tuple(dims)


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < 2**31:
        raise Unknown("a scale is out of range")
    if scale == int(scale):
        return size * int(scale)
    if plain := static([size]):
        exact, single = math.floor(plain[0] * scale), np.float32(plain[0]) * np.float32(scale)
        if exact == int(single):
            return exact
    return similar(size, scale)


def _scaled_labels(node: Node, axes: list[int]) -> list[int]:
    name, index = _size_argument(node)
    if name == "sizes":
        before, after = input_shape(node), shape_of(node.output(0))
        return [axis for axis in sorted(axes) if before[axis] != after[axis]]
    if (scales := node.input(index)) and scales.data is None:
        return sorted(axes)
    return sorted(axis for axis, scale in zip(axes, numbers(node, name, index) or []) if scale != 1)


def _rule(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w``, in the axis orders that runtimes have a kernel for.

    Nearest-neighbour runs in any order. Cubic and antialiased run channels-first only. Linear runs
    channels-last too, but there integers round differently.
    """
    rank, mode = len(input_shape(node)), node.attribute("mode", "nearest")
    axes = axes_or_all(named := node.attribute("axes"), rank)
    scaled = _scaled_labels(node, axes)
    mapping = node.attribute("coordinate_transformation_mode", "half_pixel")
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
            return edited(node, axes=list(map(arrangement.position, axes)))
        runs = {_size_argument(node)[0]: 1} | (
            {"roi": 2} if mapping == "tf_crop_and_resize" else {}
        )
        return reordered(node, arrangement, True, **runs)

    kinds = dict.fromkeys(range(rank), Kind.WHOLE)
    return axiswise(node, context, Form(recipe, fits, traits), kinds=kinds, same_rank=True)


define(
    "Resize Upsample",
    Family(
        "runs in any layout if nearest, channels first or last if linear, else channels first",
        _rule,
        lambda _: "runtimes cannot run it in the other layout",
        attributes="""antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
        extrapolation_value keep_aspect_ratio_policy mode nearest_mode scales""",
        vectors=[1, 2, 3],
        shape=_resized_shape,
        keeps_rank=True,
        data=(0,),
    ),
)

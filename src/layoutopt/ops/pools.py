"""Pools over a window, or over a whole image."""

from dataclasses import replace

from onnx import TensorProto as Types

from layoutopt.ir.dims import Shape, numel, similar, static
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape
from layoutopt.ops.registry import CHANNELS_FIRST, Family, define, fixed_types
from layoutopt.rules import windows
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, whole
from layoutopt.rules.decompose import StepWriter, decomposed
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, In, Rule, edited
from layoutopt.rules.windows import BATCH, CHANNELS, WINDOW, Window


def _pool_shapes(node: Node, facts: Facts) -> list[Shape]:
    kernel = tuple(node.attribute("kernel_shape", ()))
    batch, channels, *sizes = windows.image_dims(node, len(kernel) + 2)
    facts.rule_out_zero(numel(sizes))
    window, ceil = Window(node, kernel), bool(node.attribute("ceil_mode", 0))
    dims = [window.slide(axis, size, ceil, pools=True) for axis, size in enumerate(sizes)]
    if window.same and (ceil or max(window.dilations) > 1):
        dims = [*map(similar, dims)]
    return [windows.image_shape(node, batch, channels, dims)] * 2


def _pool(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w``"""
    if any(node.outputs[1:]):
        raise Unknown("its indices count elements in storage order")
    labels = [BATCH, *range(CHANNELS, len(input_shape(node)) + 1)]
    operands = [whole(node.input(0), labels), whole(node.output(0), labels)]
    lower = windows.lowering(
        node, context.max_rank, operands, tuple(node.attribute("kernel_shape", ()))
    )
    return Rule((0,), (0,), (windows.reindexing(operands), *lower))


def _global_shape(node: Node, facts: Facts) -> Shape:
    batch, channels, *sizes = windows.image_dims(node, len(input_shape(node)))
    return windows.image_shape(node, batch, channels, [1] * len(sizes))


def _global_pool(node: Node, context: Context) -> Rule:
    """``n c h w -> n c 1 1``"""
    spatial = list(range(2, len(input_shape(node))))

    def fits(arrangement: Arrangement) -> bool:
        channels = arrangement.layouts[0].shape[1:2]
        if channels != input_shape(node)[1:2] and static(channels) is None:
            return False  # onnxruntime pools an empty batch, but not an empty channel axis
        rank = len(arrangement.axes)
        is_last = arrangement.positions(spatial) == list(range(2, rank))
        return is_last and rank == context.kernel_rank(spatial[-1] + 1)

    forms = [Form(fits=fits)]
    if node.op != "GlobalLpPool" or node.attribute("p", 2) in (1, 2):
        forms.append(decomposed(node, "global-pool", _as_reduction, spatial))
    return axiswise(node, context, *forms, marked=spatial)


def _as_reduction(writer: StepWriter, arrangement: Arrangement) -> str:
    ops = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
    op = ops.get(writer.node.op) or f"ReduceL{writer.node.attribute('p', 2)}"
    return writer.reduce(op, writer.wide(In(0)))


def _quantized_pool(node: Node, context: Context) -> Rule:
    """``n c h w -> n c h w`` or ``n h w c -> n h w c``, as its attribute `channels_last` says."""
    data = whole(node.input(0))
    if len(data.labels) < 3:
        raise Unknown("its input is not an image")
    channels = data.labels[-1 if node.attribute("channels_last", 0) else 1]
    spatial = [label for label in data.labels[1:] if label != channels]
    has_window = node.attribute("kernel_shape") is not None

    def fits(arrangement: Arrangement) -> bool:
        batch, *rest = arrangement.perm
        in_order = [label for label in rest if label != channels] == spatial
        return batch == 0 and channels in (rest[0], rest[-1]) and (in_order or not has_window)

    form = Form(lambda a: edited(node, channels_last=int(a.position(channels) != 1)), fits)
    return axiswise(node, context, form, kinds=dict.fromkeys(spatial, Kind.WHOLE), same_rank=True)


_IMAGE = Family(CHANNELS_FIRST, needs=lambda _: CHANNELS_FIRST, channels_first=True)
_POOL = replace(
    _IMAGE,
    layout=f"{CHANNELS_FIRST}, shuffled or not",
    rule=_pool,
    attributes=f"{WINDOW} ceil_mode count_include_pad p storage_order",
    shape=_pool_shapes,
    ends_fusion=True,
)
define("AveragePool LpPool", _POOL)
define("MaxPool", _POOL, types=fixed_types(None, Types.INT64))
define(
    "GlobalAveragePool GlobalLpPool GlobalMaxPool",
    _IMAGE,
    rule=_global_pool,
    attributes="p",
    shape=_global_shape,
)

_QUANTIZED = Family(
    "runs channels first or last", _quantized_pool, attributes=f"{_POOL.attributes} channels_last"
)
define("ms.QLinearAveragePool", _QUANTIZED, shape=_pool_shapes)
define("ms.QLinearGlobalAveragePool", _QUANTIZED, shape=_global_shape)

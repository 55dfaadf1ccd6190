"""Softmax and its kin."""

from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, axis_of, input_shape
from layoutopt.ops.along_axis import along_axis
from layoutopt.ops.registry import AXIS_REMAPPED, Family, define
from layoutopt.rules.axiswise import Arrangement, Form, axiswise, on_axis, trait_if
from layoutopt.rules.decompose import StepWriter, decomposed
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, In, Rule, edited
from layoutopt.rules.shapes import same


def _rule(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along one label; before opset 13, along all from one label on."""
    rank, picks_first = len(input_shape(node)), node.op == "Hardmax"
    if node.opset >= 13:
        axis = axis_of(node, -1, rank)
        moved = trait_if(
            "softmax-off-last-axis", lambda a: axis == rank - 1 and not a.trails([axis])
        )
        kinds = {axis: Kind.WHOLE if picks_first else Kind.ONE_AXIS}
        return axiswise(node, context, Form(on_axis(node, axis), traits=moved), kinds=kinds)

    tail = list(range(axis_of(node, 1, rank), rank))

    def fits(arrangement: Arrangement) -> bool:
        in_order = picks_first and sorted(tail, key=arrangement.position) == tail
        return arrangement.trails(tail) and (in_order or not picks_first)

    forms = [Form(lambda a: edited(node, axis=a.positions(tail)[0]), fits)]
    if not picks_first:
        forms.append(decomposed(node, "softmax", _decomposition, tail))
    kinds = dict.fromkeys(tail, Kind.WHOLE) if picks_first else {}
    return axiswise(node, context, *forms, kinds=kinds, marked=tail)


def _decomposition(writer: StepWriter, arrangement: Arrangement) -> str:
    data = writer.wide(In(0))
    shifted = writer.add("Sub", data, writer.reduce("ReduceMax", data))
    powers = writer.add("Exp", shifted)
    total = writer.reduce("ReduceSum", powers)
    if writer.node.op == "Softmax":
        return writer.add("Div", powers, total)
    return writer.add("Sub", shifted, writer.add("Log", total))


def _quantized_rule(node: Node, context: Context) -> Rule:
    """``a b c -> a b c``, along one label."""
    if node.attribute("opset", 0) < 13:
        raise Unknown("it works along all axes from one on")
    return along_axis(-1)(node, context)


def _needs(node: Node) -> str | None:
    return "needs its axes last before opset 13" if node.opset < 13 else None


_LAYOUT = "runs in any layout from opset 13; before that, it needs its axes last"
define("Hardmax LogSoftmax Softmax", Family(_LAYOUT, _rule, _needs, attributes="axis", shape=same))
define(
    "ms.QLinearSoftmax",
    Family(f"{AXIS_REMAPPED}, if set to opset 13", _quantized_rule, shape=same),
    attributes="axis opset",
)

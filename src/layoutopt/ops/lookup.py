"""What the records say of one node: its rule, and which of its axes correspond."""

from collections.abc import Collection, Mapping

from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import Unknown, shape_of
from layoutopt.ops.fixed import FIXED_DOMAINS
from layoutopt.ops.registry import OPS, UNKNOWN, AxisLabels, Family
from layoutopt.rules.labels import Kind
from layoutopt.rules.rule import Context, Rule
from layoutopt.rules.shapes import same


def rule_for(node: Node, context: Context, custom: Mapping[str, Family]) -> Rule:
    """The rule of a node. Raises `Unknown` with the reason if its layout is fixed."""
    family = custom.get(node.op) or OPS[node.op]
    if family is UNKNOWN:
        domain = FIXED_DOMAINS.get(node.op.rpartition(".")[0])
        raise Unknown(domain or f"there is no rule for {node.op}")
    if node.opaque and node.op not in custom:
        raise Unknown("no rule covers its version or attributes, or a caller sets those")
    if family.rule is None:
        raise Unknown(family.layout)
    rule = family.rule(node, context)
    if node.op not in custom:
        require_accounted(node, rule.inputs)
    return rule


def require_accounted(node: Node, laid_out: Collection[int]) -> None:
    """Raises `Unknown` if an input that gets no layout might depend on the layout of the others."""
    family = OPS[node.op]
    for index, value in enumerate(node.inputs) if len(laid_out) < len(node.inputs) else ():
        if value and index not in laid_out and index not in family.tables:
            shape = value.shape
            if shape is None or not (
                numel(shape) == 1 or (len(shape) == 1 and index in family.vectors)
            ):
                raise Unknown(f"its input {value.name!r} has axes that would not follow")


def plain_rule(node: Node) -> Rule | None:
    """The rule of a node where no rewrite is allowed, if it has one."""
    try:
        return rule_for(node, _PLAIN, {})
    except Unknown:
        return None


_PLAIN = Context(frozenset(), max_rank=8)


def named_axes(node: Node) -> list[int]:
    """The axes that a node works along, counted among those of its operand of the highest rank."""
    if (rule := plain_rule(node)) is None or (signature := rule.signature) is None:
        return []
    labels = max((operand.labels for operand in signature.operands), key=len)
    return [axis for axis, label in enumerate(labels) if label in signature.named]


def ports_of(node: Node, rule: Rule) -> list[Value]:
    values = (*map(node.input, rule.inputs), *map(node.output, rule.outputs))
    return [value for value in values if value]


def axis_labels(node: Node) -> AxisLabels:
    """Which axes of a node's operands correspond. Shapes must have been inferred.

    An axis of size 1 that is broadcast matches nothing.
    """
    family = OPS[node.op]
    if node.opaque:
        return []
    if family.labels:
        try:
            return family.labels(node)
        except Unknown:
            return []
    if (rule := plain_rule(node)) and (signature := rule.signature):
        spread = {
            k
            for k in signature.labels
            if signature.kinds[k] is Kind.FREE and any(signature.presence[k])
        }
        spread -= signature.marked
        return [
            (value, [None if size == 1 and k in spread else k for k, size in zip(*each[:2])])
            for value, each in zip(ports_of(node, rule), signature.operands)
        ]
    ends = [v for v in (node.input(0), node.output(0)) if v and v.shape is not None]
    alike = family.keeps_rank or family.shape is same
    return [(value, range(len(shape_of(value)))) for value in ends] if alike else []

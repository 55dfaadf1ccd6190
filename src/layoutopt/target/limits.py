"""Which nodes an accelerator refuses. The same answer steers the plan and fills the report."""

from collections.abc import Collection

from layoutopt.ir.model import Node
from layoutopt.ir.names import Perm
from layoutopt.ir.operands import transpose_perm
from layoutopt.ir.orders import UNCHANGED, Layout
from layoutopt.ops.lookup import plain_rule
from layoutopt.ops.registry import is_constant
from layoutopt.rules.labels import holds
from layoutopt.target.model import Target


def is_folded(node: Node) -> bool:
    """Whether a consumer works the node out before it runs the model."""
    return all(is_constant(value) for value in node.outputs if value)


def refusal(node: Node, target: Target) -> str | None:
    """Why a node leaves the accelerator, if it does."""
    if node.bodies or node.callee or is_folded(node):
        return None
    if node.op in target.cpu_ops:
        return "the target has no kernel for it"
    values = (value for value in (*node.inputs, *node.outputs) if value and value.shape)
    high = [v for v in values if len(v.shape or ()) > (target.max_rank or len(v.shape or ()))]
    if ranks := [len(value.shape or ()) for value in high if not is_constant(value)]:
        return move_refusal(max(ranks), (), target)
    if node.op == "Transpose":
        return move_refusal(0, transpose_perm(node), target)
    if node.op in target.axes and not _works_along(node, target.axes[node.op]):
        return f"the op may work only along the axes {list(target.axes[node.op])}"
    return None


def move_refusal(rank: int, perm: Perm, target: Target) -> str | None:
    """Likewise for a Transpose, or with no `perm` for any node of that rank."""
    if target.max_rank and rank > target.max_rank:
        return f"the rank is {rank}, and the limit is {target.max_rank}"
    if perm in target.cpu_perms:
        return f"the target has no kernel for the perm {list(perm)}"
    return None


def _works_along(node: Node, allowed: Collection[int]) -> bool:
    if (rule := plain_rule(node)) is None or (signature := rule.signature) is None:
        return True
    shapes = [each.shape for each in signature.operands]
    port = shapes.index(max(shapes, key=len))
    axes = signature.assign(port, Layout(UNCHANGED, shapes[port])) or ()
    used = [index for index, axis in enumerate(axes) if holds(axis, signature.named)]
    return all(at in allowed or at - len(axes) in allowed for at in used)

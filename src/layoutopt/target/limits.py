"""Which nodes an accelerator refuses. The same answer steers the plan and fills the report."""

from collections.abc import Callable
from typing import NamedTuple

from onnx import TensorProto

from layoutopt.ir.dims import numel
from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import transpose_perm
from layoutopt.ops.constants import is_fixed
from layoutopt.ops.lookup import named_axes
from layoutopt.ops.registry import is_constant
from layoutopt.target.kernels import variables
from layoutopt.target.model import Refusal, Target


class Condition(NamedTuple):
    """Something about a node that a refusal may name under ``when``."""

    test: Callable[[Node], object]
    reason: str
    advice: str = ""


def _rank(value: Value | None) -> int:
    return len(value.shape or ()) if value else 0


def _variables(node: Node) -> list[Value]:
    return variables((*node.inputs, *node.outputs))


def _broadcasts(node: Node) -> bool:
    end = -2 if node.op == "MatMul" else None
    return len({numel((value.shape or ())[:end]) for value in _variables(node)}) > 1


def _has_step(node: Node) -> bool:
    steps = node.input(4)
    return bool(steps and (steps.data is None or (steps.data != 1).any()))


CONDITIONS = {
    "broadcast": Condition(_broadcasts, "it broadcasts a tensor that is computed at run time"),
    "batched-second": Condition(
        lambda node: _rank(node.input(1)) > 2, "its second factor has a batch axis"
    ),
    "many-indexes": Condition(lambda node: _rank(node.input(1)), "it takes several indexes"),
    "stepped": Condition(_has_step, "it has a step"),
    "transposed-first": Condition(lambda node: node.attribute("transA"), "it has transA"),
    "padded": Condition(
        lambda node: any(node.attribute("pads", ())), "it pads", "export it with a Pad of its own"
    ),
    "channels-outermost": Condition(
        lambda node: node.attribute("mode") == "CRD", "its mode is CRD"
    ),
    "int64": Condition(
        lambda node: any(value.dtype == TensorProto.INT64 for value in _variables(node)),
        "it has int64 data",
        "export the model without this step, and run the step beside it",
    ),
}


def is_folded(node: Node) -> bool:
    """Whether a consumer works the node out before it runs the model."""
    return all(is_constant(value) for value in node.outputs if value)


def refusal(node: Node, target: Target) -> Refusal | None:
    """The statement by which a node leaves the accelerator, if there is one."""
    if node.bodies or node.callee or is_folded(node):
        return None
    rank = max(map(_rank, _variables(node)), default=0)
    if target.max_rank and rank > target.max_rank:
        return Refusal(rank=target.max_rank + 1)
    named = (each for each in target.refuses if each.op in ("", node.op) and rank >= each.rank)
    found = next((each for each in named if _describes(each, node, rank)), None)
    return None if found and all(map(is_fixed, node.outputs)) else found


def _describes(statement: Refusal, node: Node, rank: int) -> bool:
    if statement.perm and statement.perm != transpose_perm(node):
        return False
    if statement.constant is not None and not is_fixed(node.input(statement.constant)):
        return False
    if (at := statement.variable) is not None and (not node.input(at) or is_fixed(node.input(at))):
        return False
    if statement.when and not CONDITIONS[statement.when].test(node):
        return False
    allowed = statement.axes
    return allowed is None or any({at, at - rank}.isdisjoint(allowed) for at in named_axes(node))


def reason_for(statement: Refusal) -> str:
    """Why a node that a statement describes leaves the accelerator."""
    parts = {
        f"its rank is above {statement.rank - 1}": statement.rank,
        f"its perm is {list(statement.perm)}": statement.perm,
        f"it works along other axes than {list(statement.axes or ())}": statement.axes is not None,
        f"its input {statement.constant} is a constant": statement.constant is not None,
        f"its input {statement.variable} is not a constant": statement.variable is not None,
    }
    found = [text for text, holds in parts.items() if holds]
    found += [CONDITIONS[statement.when].reason] if statement.when else []
    reason = " and ".join(found) or "the target has no kernel for it"
    return f"{reason}, for which the target gives wrong numbers" if statement.wrong else reason


def advice_for(statement: Refusal, node: Node) -> str:
    """What the user could do about such a node, given that no layout has helped."""
    if statement.when and (advice := CONDITIONS[statement.when].advice):
        return advice
    if any(not isinstance(dim, int) for value in _variables(node) for dim in value.shape or [None]):
        return "fix the sizes of the inputs with --input-shape"
    if statement.rank:
        return f"write this step with at most {statement.rank - 1} axes before exporting"
    return "write this step with other ops before exporting, or run it beside the model"

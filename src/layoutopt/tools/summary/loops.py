"""How often a body runs for each run of the node that holds it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from layoutopt.ir.dims import Dim
from layoutopt.ir.model import Graph, Node, Value
from layoutopt.ir.operands import behind_identities, taken_branch

_MAX_TRIPS = 100_000  # a condition is followed no further than this
_NO_LIMIT = 2**31 - 1  # exporters write the largest integer for a loop without a trip count
_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Cast": np.asarray,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": np.asarray,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Sub": np.subtract,
}


def body_runs(node: Node, body: Graph) -> Dim | None:
    """Returns how often `body` runs in one run of `node`, or None if the data decides that."""
    if node.op == "Loop" and body.outputs:
        return _trips(node, body)
    if node.op == "Scan" and node.opset >= 9 and (scanned := node.input(len(node.inputs) - 1)):
        axis = (node.attribute("scan_input_axes") or [0])[-1]
        shape = scanned.shape or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None
    if node.op == "If" and (taken := taken_branch(node)):
        return int(body is taken)
    return None


def _trips(loop: Node, body: Graph) -> Dim | None:
    given, start = loop.input(0), loop.input(1)
    limit = given.data.item() if given and given.data is not None and given.data.size == 1 else None
    if given and limit is None:
        return None
    if isinstance(limit, int):
        limit = max(limit, 0) if limit < _NO_LIMIT else None
    if start is None:
        return limit
    if not (going := _number(start)):
        return None if going is None else 0
    condition = behind_identities(body.outputs[0])
    if condition in body.inputs[1:2] or _number(condition):
        return limit
    return _counted(loop, body, limit) if limit is None or isinstance(limit, int) else None


def _counted(loop: Node, body: Graph, limit: int | None) -> int | None:
    """Simulates a Loop whose condition only compares counters, and returns its trips."""
    constants = {
        value: number
        for value in (*body.values(), *(capture.inner for capture in loop.captures))
        if (number := _number(value)) is not None
    }
    steps = [node for node in body.nodes if node.op in _SCALAR_OPS]
    states = list(map(_number, loop.inputs[1:]))
    for trip in range(_MAX_TRIPS):
        if trip == limit or not states[0]:
            return trip if states[0] is not None else None
        known = constants | dict(zip(body.inputs, [np.int64(trip), *states]))
        steps = [node for node in steps if _evaluate(node, known)]
        states = [known.get(value) for value in body.outputs[: len(states)]]
    return None


def _evaluate(node: Node, known: dict[Value, Any]) -> bool:
    """Adds the node's result to `known`, if its operands are there."""
    operands, output = [known.get(value) for value in node.reads()], node.output(0)
    if output is None or not output.dtype or any(operand is None for operand in operands):
        return False
    result = _SCALAR_OPS[node.op](*operands)
    known[output] = result.astype(helper.tensor_dtype_to_np_dtype(output.dtype))
    return True


def _number(value: Value | None) -> Any:
    """The one number that `value` is known to hold, or None."""
    data = value.data if value else None
    return None if data is None or data.size != 1 or data.dtype == object else data.flat[0]

"""The nodes that a target's workarounds keep as they are, each with the reason."""

from collections.abc import Iterator

from layoutopt.ir.model import Model, Node
from layoutopt.ops.registry import OPS
from layoutopt.target.model import Target

_NPU_RANK = 5
_MIDDLES = "InstanceNormalization", "Transpose"
_SHUFFLES = [0, 2, 1, 3, 4], [0, 1, 2, 4, 3]


def kept_nodes(model: Model, target: Target, max_rank: int | None) -> Iterator[tuple[Node, str]]:
    """With a `max_rank`, the planner lowers high ranks itself, and leaves none to the consumer."""
    listed = target.workarounds
    for node in model.nodes() if listed else ():
        family, result = OPS[node.op], node.output(0)
        if family.quantizes or family.dequantizes:
            is_high = result and len(result.shape or ()) > _NPU_RANK and not max_rank
            if is_high and "keep-high-rank-idioms" in listed:
                yield node, "Qualcomm's compiler lowers such a quantized group only as it stands"
        middle = _writer(node) if node.op == "Reshape" else node
        if not middle or middle.op not in _MIDDLES or not (first := _writer(middle)):
            continue
        perm = middle.attribute("perm", []) if not middle.opaque else []
        if first.op == "Gather" and len(perm) == 6 and "keep-high-rank-idioms" in listed:
            yield node, "Qualcomm's provider lowers the rank of an unfold only as it stands"
        two_way = OPS[first.op].recurrent and first.attribute("direction") == "bidirectional"
        if two_way and perm == [0, 2, 1, 3] and "keep-recurrent-transpose" in listed:
            yield node, "converters know a two-way recurrent layer by it"
        if first.op == node.op == "Reshape" and "keep-reshaped-idioms" in listed:
            shuffles = perm in _SHUFFLES and result and first.reads()[0].shape == result.shape
            for each in (first, middle, node) if shuffles or middle.op != "Transpose" else ():
                yield each, "Qualcomm's compiler has a kernel for this step only as it is exported"


def _writer(node: Node) -> Node | None:
    return read.producer if (read := node.input(0)) else None

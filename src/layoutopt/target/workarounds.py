"""The nodes that a target's workarounds keep as they are, each with the reason."""

from collections.abc import Iterator

from layoutopt.ir.model import Model, Node
from layoutopt.ops.registry import OPS
from layoutopt.target.model import Target

_NPU_RANK = 5


def kept_nodes(model: Model, target: Target, max_rank: int | None) -> Iterator[tuple[Node, str]]:
    """With a `max_rank`, the planner lowers high ranks itself, and leaves none to the consumer."""
    recurrences = "keep-recurrent-transpose" in target.workarounds
    idioms = "keep-high-rank-idioms" in target.workarounds
    for node in model.nodes() if recurrences or idioms else ():
        family, result = OPS[node.op], node.output(0)
        rank = len(result.shape or ()) if result else 0
        if family.quantizes or family.dequantizes:
            if idioms and rank > _NPU_RANK and not max_rank:
                yield node, "Qualcomm's compiler lowers such a quantized group only as it stands"
        elif (transpose := _leading_transpose(node)) and (writer := transpose.reads()[0].producer):
            perm = transpose.attribute("perm", [])
            if idioms and writer.op == "Gather" and len(perm) == 6:
                yield node, "Qualcomm's provider lowers the rank of an unfold only as it stands"
            two_way = OPS[writer.op].recurrent and writer.attribute("direction") == "bidirectional"
            if recurrences and two_way and perm == [0, 2, 1, 3]:
                yield node, "converters know a two-way recurrent layer by it"


def _leading_transpose(node: Node) -> Node | None:
    """The node itself if it is a Transpose, or the Transpose that a Reshape reads."""
    if node.op == "Reshape" and (read := node.input(0)) and read.producer:
        node = read.producer
    return node if node.op == "Transpose" and not node.opaque else None

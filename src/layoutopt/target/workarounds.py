"""The nodes that a target's workarounds keep as they are, each with the reason."""

from collections.abc import Iterator

from layoutopt.ir.model import Model, Node
from layoutopt.ops.registry import OPS
from layoutopt.target.model import Target

_NPU_RANK = 5
_SHUFFLES = [0, 2, 1, 3, 4], [0, 1, 2, 4, 3]


def kept_nodes(model: Model, target: Target, max_rank: int | None) -> Iterator[tuple[Node, str]]:
    """With a `max_rank`, the planner lowers high ranks itself, and leaves none to the consumer."""
    recurrences = "keep-recurrent-transpose" in target.workarounds
    idioms = "keep-high-rank-idioms" in target.workarounds
    for node in model.nodes() if target.workarounds else ():
        family, result = OPS[node.op], node.output(0)
        rank = len(result.shape or ()) if result else 0
        if "keep-reshaped-idioms" in target.workarounds:
            for each in _reshaped_idiom(node):
                yield each, "Qualcomm's compiler has a kernel for this step only as it is exported"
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


def _reshaped_idiom(last: Node) -> list[Node]:
    """The nodes of a group norm or a channel shuffle that ends in a node, if one does."""
    nodes = [last]
    while len(nodes) < 3 and (read := nodes[0].input(0)) and read.producer:
        nodes.insert(0, read.producer)
    if [node.op for node in nodes[::2]] != ["Reshape", "Reshape"]:
        return []
    shapes = [value and value.shape for value in (nodes[0].input(0), last.output(0))]
    shuffles = nodes[1].attribute("perm") in _SHUFFLES and shapes[0] == shapes[1]
    return nodes if shuffles or nodes[1].op == "InstanceNormalization" else []


def _leading_transpose(node: Node) -> Node | None:
    """The node itself if it is a Transpose, or the Transpose that a Reshape reads."""
    if node.op == "Reshape" and (read := node.input(0)) and read.producer:
        node = read.producer
    return node if node.op == "Transpose" and not node.opaque else None

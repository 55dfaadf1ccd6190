"""Models repeat one block many times, so what is inferred for a node is kept for those like it."""

from collections.abc import Hashable

from layoutopt.files.weights import Array
from layoutopt.ir.dims import Shape
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ops.registry import Family

Inferred = list[tuple[int, Shape | None, Array | None]]
"""The type, shape and contents of each output."""

_MAX_BYTES = 512


def cache_key(node: Node, family: Family, facts: Facts) -> Hashable | None:
    """Returns all that the family's functions can see of a node, or None if that is too much.

    The key changes whenever `facts` grows, so a node that proves something is always inferred.
    """
    seen: list[Hashable] = [node.op, node.opset, len(facts.bound), facts.nonzero]
    if not family.activation:  # its attributes have no bearing, and often differ
        seen += node.stored, repr(node.edits) if node.edits else None
    for index, value in enumerate(node.inputs):
        if value is None:
            seen.append(None)
        elif (data := value.data) is None or (index in family.weights and not family.evaluate):
            seen.append((value.dtype, value.shape))
        elif data.nbytes > _MAX_BYTES:
            return None
        else:
            contents = tuple(data.flat) if data.dtype.hasobject else data.tobytes()
            seen.append((value.dtype, value.shape, contents))
    return *seen, *map(bool, node.outputs)

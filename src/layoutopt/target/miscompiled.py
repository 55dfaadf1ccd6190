"""Valid graphs that onnxruntime's own optimizer gets wrong, and that no result may newly hold.

Most users load a result in a default session, whatever it was planned for. Each fault was seen in
release 1.32, and `tests/target/test_miscompiled.py` has a model for it.
"""

from collections.abc import Iterable, Iterator

from layoutopt.ir.model import Node, Value
from layoutopt.ir.operands import transpose_perm
from layoutopt.ops.elementwise import BROADCASTING
from layoutopt.ops.registry import OPS, is_constant
from layoutopt.rules.shapes import same

_FURTHEST_PUSH = 16


def miscompiled(nodes: Iterable[Node]) -> Iterator[tuple[Node, list[Node]]]:
    """Each node that a Transpose must not reach, with the nodes by which one does, back to it."""
    for node in nodes:
        if node.op == "Pad" and node.input(3):
            # The optimizer overlooks the axes when it pushes a Transpose through.
            if path := _way_back(node.input(0)):
                yield node, path
        elif node.op == "MatMul":
            by_vector = any(len(value.shape or ()) == 1 for value in node.reads())
            for path in filter(None, map(_way_back, node.inputs)):
                perm = transpose_perm(path[-1])
                # It fuses a Transpose with a product by a vector, and gets other numbers. And it
                # reads freed memory after moving a Cast past a Transpose of the batch.
                casts = len(perm) > 2 and perm[0] != 0 and any(n.op == "Cast" for n in path)
                if (by_vector or casts) and _is_fusable(perm):
                    yield node, path


def _is_fusable(perm: tuple[int, ...]) -> bool:
    """Whether the flags of a FusedMatMul can stand for it."""
    *batch, row, column = sorted(perm) if len(perm) > 1 else (0, 0)
    rest = (*batch, row)[1:]
    return perm in ((*batch, column, row), (*rest, 0, column), (*rest, column, 0))


def _way_back(value: Value | None) -> list[Node]:
    """The nodes back to a Transpose that the optimizer would push as far as `value`, if any."""
    path: list[Node] = []
    while value and not is_constant(value) and (node := value.producer):
        path.append(node)
        if node.op == "Transpose":
            return path
        if OPS[node.op].shape not in (same, BROADCASTING.shape) or len(path) > _FURTHEST_PUSH:
            break
        value = next((each for each in node.reads() if not is_constant(each)), None)
    return []

"""DepthToSpace and SpaceToDepth, seen as the Reshape, Transpose and Reshape that they stand for."""

from functools import partial
from typing import NamedTuple

from layoutopt.ir.dims import Dim, Shape, divide, numel
from layoutopt.ir.facts import Facts
from layoutopt.ir.model import Node
from layoutopt.ir.operands import Unknown, input_shape
from layoutopt.ir.orders import EMPTY, Layout, Order, finest_move, permuted
from layoutopt.ops.registry import CHANNELS_FIRST_ONLY, Family, define
from layoutopt.rules.axiswise import own_layout
from layoutopt.rules.rule import Candidate, Context, Rule, edited

BLOCK_OPS = ("DepthToSpace", "SpaceToDepth")


class BlockMove(NamedTuple):
    """Reshape to `shape`, then run `op`, which gives `result`."""

    op: str
    attributes: tuple[tuple[str, int | str], ...]
    shape: Shape
    result: Shape


def block_order(op: str, mode: str, shape: Shape, block: int) -> Order | None:
    """The order in which a DepthToSpace or SpaceToDepth writes the elements of its input."""
    n, c, h, w = shape
    if op == "DepthToSpace":
        if (depth := divide(c, block * block)) is None:
            return None
        if mode == "DCR":
            return permuted((n, block, block, depth, h, w), (0, 3, 4, 1, 5, 2))
        return permuted((n, depth, block, block, h, w), (0, 1, 4, 2, 5, 3))
    rows, columns = divide(h, block), divide(w, block)
    if rows is None or columns is None:
        return None
    perm = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return permuted((n, c, rows, block, columns, block), perm)


def block_move(order: Order, before: Shape, after: Shape, opset: int) -> BlockMove | None:
    """The DepthToSpace or SpaceToDepth that writes `order` between these shapes, if there is one.

    Only a real image counts: with a height or width of 1, it would be a Transpose in disguise.
    """
    if len(order) not in (4, 5):
        return None
    sizes, perm = finest_move(order)
    if len(order) == 4:
        sizes, perm = (1, *sizes), (0, *[axis + 1 for axis in perm])
    if perm == (0, 3, 1, 4, 2):
        op, (outer, block, again, rows, columns) = "DepthToSpace", sizes
    elif perm == (0, 2, 4, 1, 3):
        op, (outer, rows, block, columns, again) = "SpaceToDepth", sizes
    else:
        return None
    if block != again or not isinstance(block, int):
        return None
    area = block * block

    def moves(mode: str, n: Dim, c: Dim, h: Dim) -> BlockMove:
        deep, wide = (n, c * area, h, columns), (n, c, h * block, columns * block)
        attributes = (("blocksize", block), ("mode", mode))[: 1 if mode == "DCR" else 2]
        return BlockMove(op, attributes, *((deep, wide) if op == "DepthToSpace" else (wide, deep)))

    for shape in (before, after):  # prefer the axes that a neighbour already has
        for c in (shape[1], divide(shape[1], area)) if len(shape) == 4 else ():
            if c is not None and shape[0] == outer and (h := divide(rows, c)) not in (None, 1):
                return moves("DCR", outer, c, h)
            if op == "DepthToSpace" and opset >= 11 and c is not None and shape[0] * c == outer:
                return moves("CRD", shape[0], c, rows)
    return moves("DCR", outer, 1, rows)


def _moved_shape(node: Node, facts: Facts) -> Shape:
    shape, block = input_shape(node), node.attribute("blocksize", 0)
    if len(shape) != 4 or block < 1:
        raise Unknown("its input is not an image")
    n, c, h, w = shape
    if node.op == "DepthToSpace":
        return n, facts.quotient(c, block * block), h * block, w * block
    h = facts.quotient(h, block)
    return n, c * block * block, h, facts.quotient(facts.resolve(w), block)


def _other_mode(node: Node, context: Context) -> Rule:
    """``n (c i j) h w -> n (i j c) h w``: the mode CRD becomes DCR, as a Conv can write that."""
    shape = own_layout(node.input(0)).shape
    area = node.attribute("blocksize", 0) ** 2
    depth = divide(shape[1], area) if len(shape) == 4 and EMPTY not in shape else None
    if node.attribute("mode") != "CRD" or not depth:
        raise Unknown(CHANNELS_FIRST_ONLY)
    data = Layout(permuted((shape[0], depth, area, numel(shape[2:])), (0, 2, 1, 3)), shape)
    other = Candidate((data, own_layout(node.output(0))), partial(edited, node, mode="DCR"))
    return Rule((0,), (0,), (lambda port, layout: [other],))


_BLOCKS = Family(CHANNELS_FIRST_ONLY, shape=_moved_shape, channels_first=True)
define("SpaceToDepth", _BLOCKS)
define(
    "DepthToSpace",
    _BLOCKS,
    layout=f"{CHANNELS_FIRST_ONLY}, though its mode CRD can become DCR",
    rule=_other_mode,
    needs=lambda _: CHANNELS_FIRST_ONLY,
    attributes="blocksize mode",
)

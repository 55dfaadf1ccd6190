"""Leaves no known size to be computed at run time, for a consumer that needs fixed shapes."""

import numpy as np

from layoutopt.ir.dims import static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ops.constants import contents, has_contents
from layoutopt.ops.registry import OPS
from layoutopt.patterns.matching import Replacement, Site, pattern
from layoutopt.rules.rule import itself

_SMALL_BYTES = 256


@pattern(" ".join(OPS), "fold-shapes", since=9)  # before that, a Constant holds only floats
def _known_arguments(node: Node, site: Site) -> Replacement | None:
    """A node reads as constants the small inputs that were computed, such as a Reshape's sizes."""
    if node.bodies or all(map(has_contents, filter(None, node.outputs))):
        return None
    known = {i: contents(v) for i, v in enumerate(node.inputs) if v and _is_computed(v, site)}
    sizes = static(v.shape) if node.op == "Reshape" and (v := node.output(0)) else None
    if 1 in known and sizes and all(sizes):  # OpenCV would take a -1 for a number of heads
        known[1] = np.array(sizes, np.int64)
    return {node: lambda: [itself(node, known)]} if known else None


def _is_computed(value: Value, site: Site) -> bool:
    is_small = has_contents(value) and nominal_bytes(value) <= _SMALL_BYTES
    writer = value.producer if is_small and not value.weight else None
    return bool(writer and writer.op != "Constant" and site.may_change(writer))

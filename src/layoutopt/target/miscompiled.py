"""Valid graphs that onnxruntime's own optimizer gets wrong, and that no result may newly hold.

Most users load a result in a default session, whatever it was planned for. Each fault was seen in
release 1.32, and `tests/target/test_miscompiled.py` or `fixtures/regressions` has a model for it.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cache, partial
from itertools import islice

from onnx import TensorProto

from layoutopt.ir.dims import may_be_zero, nominal
from layoutopt.ir.model import Model, Node, Value, readers_of
from layoutopt.ir.operands import behind_identities, transpose_perm
from layoutopt.ops.elementwise import BROADCASTING
from layoutopt.ops.registry import OPS, is_constant, is_view, type_of
from layoutopt.rules.shapes import same

PASSES_CODES = ("Identity", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""The ops past which the optimizer carries the scale of a DequantizeLinear."""

_MOST_WAYS = 32

Hazard = list[Node]
"""A node that the optimizer may get wrong, followed by the nodes that lead it to do so."""


def nodes_to_hold(old: Model, new: Model) -> set[Node]:
    """Returns the nodes of `old` to leave alone, so that the next plan brings in no hazard."""
    if not (hazards := list(_hazards(new))):
        return set()
    known = set(map(_description, _hazards(old)))
    culprits = [node for each in hazards if _description(each) not in known for node in each]
    readers = readers_of(new.nodes())
    for node in culprits:  # a node that the plan added is there for the sake of its neighbours
        if node.proto is None:
            neighbours = *_writers(node.inputs), *_readers(readers, node)
            culprits += [each for each in neighbours if each not in culprits]
    protos = {id(node.proto) for node in culprits if node.proto}
    held = [node for node in old.nodes() if id(node.proto) in protos]
    for node in held:  # the views and the shape arithmetic that lead to a held node stay too
        for value in node.reads():
            writer = value.producer
            if writer and writer not in held and (is_view(writer.op) or _is_computed(value)):
                held.append(writer)
    return set(held)


def _description(hazard: Hazard) -> Hashable:
    """Returns a key that is equal for a hazard and for what a rewrite leaves of it unchanged."""
    steps = (transpose_perm(node) if node.op == "Transpose" else node.op for node in hazard)
    return id(hazard[0].proto), *steps


def _hazards(model: Model) -> Iterator[Hazard]:
    readers = cache(lambda: readers_of(model.nodes()))
    for node in model.nodes():
        if node.op == "MatMul":
            yield from _fused_transposes(node)
        elif node.op == "Clip":
            yield from _fused_relu(node)
        elif node.op == "Reshape" and _gets_an_unsafe_target(node):
            yield [node]
        elif node.bodies:
            yield from _captured_codes(node)
        elif node.op in _MISHANDLED:
            for before in _ways(_writers(node.inputs[:1]), _before, _takes_any_layout):
                if _MISHANDLED[node.op](node, transpose_perm(before[-1])):
                    onward = partial(_readers, readers())
                    after = next(_ways(onward(node), onward, _takes_any_layout), [])
                    if after or _is_always_pushed(node):
                        yield [node, *before, *after]


def _fused_transposes(product: Node) -> Iterator[Hazard]:
    """The optimizer gets other numbers when it fuses a Transpose with a product by a vector.

    It also reads freed memory after moving a Cast past a Transpose of the batch, and it adds Casts
    of its own round a product in float16.
    """
    factors = product.reads()
    by_vector = any(len(value.shape or ()) == 1 for value in factors)
    for way in _ways(_writers(factors), _before, _keeps_or_splits_axes):
        perm, ops = transpose_perm(way[-1]), {node.op for node in way}
        casts = "Cast" in ops or factors[0].dtype == TensorProto.FLOAT16
        moves_batch = len(perm) > 2 or "Reshape" in ops
        if _is_fusable(perm) and (by_vector or (casts and moves_batch and perm[0] != 0)):
            yield [product, *way]


def _is_fusable(perm: tuple[int, ...]) -> bool:
    """Tells whether the flags of a FusedMatMul can stand for a Transpose by `perm`."""
    *batch, row, column = sorted(perm) if len(perm) > 1 else (0, 0)
    rest = (*batch, row)[1:]
    return perm in ((*batch, column, row), (*rest, 0, column), (*rest, column, 0))


def _fused_relu(clip: Node) -> Iterator[Hazard]:
    """The optimizer raises an error when it fuses a Relu into a Clip of integers or doubles."""
    data, low = clip.input(0), clip.input(1)
    if data and low and low.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):
        writer = behind_identities(data).producer
        if writer and writer.op == "Relu":
            yield [clip, writer]


def _captured_codes(node: Node) -> Iterator[Hazard]:
    """The optimizer crashes when it carries a scale as far as a tensor that a body reads."""
    captured = _writers(outer for outer, _ in node.captures)
    for way in _ways(captured, _before, lambda each: each.op in PASSES_CODES, "DequantizeLinear"):
        if any(each.op != "Identity" for each in way[:-1]):
            yield [node, *way]


def _gets_an_unsafe_target(reshape: Node) -> bool:
    """The optimizer writes a 0 for each size that is read off the same axis, and then a -1 for a
    lone computed size. Such a target fails when another axis is empty."""
    target, result = reshape.input(1), reshape.output(0)
    join = target.producer if target and not reshape.attribute("allowzero") else None
    if not join or join.op != "Concat" or not result or len(result.shape or ()) != len(join.inputs):
        return False
    computed = [
        axis
        for axis, entry in enumerate(join.reads())
        if _varies(entry) and _measured_axis(entry) != axis
    ]
    others = (dim for axis, dim in enumerate(result.shape or ()) if axis not in computed)
    return len(computed) == 1 and any(map(may_be_zero, others))


def _measured_axis(entry: Value) -> object:
    """Returns ``i`` if `entry` is ``Unsqueeze(Gather(Shape(x), i))``, and otherwise None."""
    passes = ("Unsqueeze", "Gather")
    for way in _ways(_writers([entry]), _before, lambda each: each.op in passes, "Shape"):
        if len(way) == 3 and (index := way[1].input(1)) and index.data is not None:
            return index.data.tolist()
    return None


def _is_always_pushed(node: Node) -> bool:
    """The optimizer pushes a Transpose through any other node only if a second one follows."""
    is_narrow = type_of(node) in (TensorProto.INT8, TensorProto.UINT8)
    return node.op == "Pad" or (node.op == "Resize" and is_narrow)


def _lacks_resize_kernel(node: Node, perm: tuple[int, ...]) -> bool:
    """Tells whether a Resize has no kernel for the axes that it would scale before `perm`."""
    mode = node.attribute("mode", "nearest")
    if mode == "nearest" or perm not in ((0, 3, 1, 2), (0, 2, 3, 1)):
        return False
    before, after = (v.shape or () if v else () for v in (node.input(0), node.output(0)))
    channels = 1 if perm[1] == 3 else 3
    scaled = {axis for axis, (old, new) in enumerate(zip(before, after)) if old != new}
    shrinks = any(nominal(after[axis]) < nominal(before[axis]) for axis in scaled)
    return bool(scaled & {0, channels}) or (mode == "cubic" and shrinks)


_MISHANDLED: dict[str, Callable[[Node, tuple[int, ...]], object]] = {
    "Pad": lambda node, perm: node.input(3),
    "CenterCropPad": lambda node, perm: node.attribute("axes"),
    "QuantizeLinear": lambda node, perm: node.attribute("block_size"),
    "DequantizeLinear": lambda node, perm: node.attribute("block_size"),
    "com.microsoft.QLinearSoftmax": lambda node, perm: node.attribute("opset", 0) < 13,
    "Resize": _lacks_resize_kernel,
}
"""When the optimizer goes wrong in pushing a Transpose by `perm` through a node. It overlooks the
axes of a Pad, the axes of blocked scales, and a Softmax that works along several axes."""


def _ways(
    first: Iterable[Node],
    onward: Callable[[Node], Iterable[Node]],
    passes: Callable[[Node], bool],
    goal: str = "Transpose",
) -> Iterator[list[Node]]:
    """Yields the short paths from one of `first` to the op `goal`, over nodes that `passes`."""
    ways = [[node] for node in first]
    for way in islice(ways, _MOST_WAYS):
        if way[-1].op == goal:
            yield way
        elif passes(way[-1]):
            ways += [[*way, node] for node in onward(way[-1])]


def _takes_any_layout(node: Node) -> bool:
    family = OPS[node.op]
    if family.reshapes:
        return node.op in ("Squeeze", "Unsqueeze") or _keeps_or_splits_axes(node)
    return bool(family.rule) and not (family.mult_adds or family.channels_first)


def _keeps_or_splits_axes(node: Node) -> bool:
    if node.op == "Reshape" and (data := node.input(0)) and (result := node.output(0)):
        return len(result.shape or ()) > len(data.shape or ())
    return OPS[node.op].shape in (same, BROADCASTING.shape)


def _is_computed(value: Value) -> bool:
    """Tells whether `value` is a vector of sizes of which some are known only at run time."""
    return value.data is not None and value.data.dtype.hasobject


def _varies(value: Value) -> bool:
    return _is_computed(value) or not is_constant(value)


def _writers(values: Iterable[Value | None]) -> list[Node]:
    return [value.producer for value in values if value and value.producer and _varies(value)]


def _before(node: Node) -> list[Node]:
    return _writers(node.inputs)


def _readers(readers: dict[Value, list[Node]], node: Node) -> list[Node]:
    return [reader for value in node.outputs if value for reader in readers[value]]

"""Tensors whose contents are known: they are written down in whichever layout is wanted."""

from collections.abc import Collection

from onnx import TensorProto, helper

from layoutopt.files.weights import Array, ArrayWeight
from layoutopt.ir.dims import static
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.model import Node, Value
from layoutopt.ir.names import moved
from layoutopt.ir.orders import Layout, as_perm, dims_of, rearranged
from layoutopt.plan.strip import is_known
from layoutopt.rewrite.dim_writer import DimWriter
from layoutopt.rewrite.reshapes import constant_target

_ALWAYS_FOLDED_BYTES = 256


class KnownValues:
    """Once one known value is written down anew, the arithmetic after it is simplified too."""

    def __init__(self, sizes: DimWriter, named: Collection[Value]) -> None:
        """A value in `named` needs its name for itself."""
        self.sizes, self.builder, self.named = sizes, sizes.builder, named
        self.replaced: dict[Value, Value] = {}
        self.stale: set[Value] = set()
        """The replaced values, and the known values that are computed from them."""

    def arranged(self, value: Value, layout: Layout) -> Value:
        data = rearranged(_data(value), layout)
        if data.dtype == object:
            return self.sizes.tensor(data, value.dtype)
        return self.builder.constant(data, moved(value.name, as_perm(dims_of(value), layout)))

    def replace(self, value: Value, subject: Value | None = None) -> None:
        """Writes `value` down without the node that made it. `subject` may be measured for it."""
        data = _data(value)
        self.stale.add(value)
        if _is_symbolic(data):
            self.replaced[value] = self.sizes.tensor(data, value.dtype, subject)
        else:
            array = data.astype(helper.tensor_dtype_to_np_dtype(value.dtype))
            name = self.builder.namer.fresh(value.name) if value in self.named else value.name
            self.replaced[value] = self.builder.store(name, ArrayWeight(array))

    def is_better_replaced(self, node: Node, output: Value) -> bool:
        """Whether `node` follows a replaced value, and writing its result down is simpler."""
        stale = [value for value in node.reads() if value in self.stale] if self.stale else []
        if not stale or len(node.outputs) > 1 or not is_known(output):
            return False
        self.stale.add(output)
        data = _data(output)
        if not _is_symbolic(data):
            return nominal_bytes(output) <= max(_ALWAYS_FOLDED_BYTES, *map(nominal_bytes, stale))
        if output.dtype != TensorProto.INT64:
            return False
        if data.ndim == 1 and self.sizes.existing(tuple(data)):
            return True
        picks = node.op in ("Gather", "Slice") and data.size == 1 and data.ndim <= 1
        return picks and self.sizes.is_at_hand(data.item())

    def target_of(self, reshape: Node) -> Value | None:
        """A constant for a Reshape whose target follows a replaced value, if one will do."""
        before, after = (v.shape if v else None for v in (reshape.input(0), reshape.output(0)))
        if reshape.input(1) not in self.stale or before is None or after is None:
            return None
        target = constant_target(before, after)
        if target is None or (0 in target and reshape.attribute("allowzero", 0)):
            return None
        return self.builder.integers(target, "shape")


def _data(value: Value) -> Array:
    assert value.data is not None
    return value.data


def _is_symbolic(data: Array) -> bool:
    return data.dtype == object and static(data.flat) is None

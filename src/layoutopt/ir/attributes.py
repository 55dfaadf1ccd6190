"""The attributes that a node has in the input model, read once for all nodes that have the same."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, NodeProto, helper

_SMALL = frozenset({
    *(AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.STRING),
})  # fmt: skip
_MAX_SHARED_BYTES = 1024
_FIELD = NodeProto.DESCRIPTOR.fields_by_name["attribute"]


class Attributes:
    """The attributes of a node. Nodes that share this object have equal attributes."""

    __slots__ = ("_values", "protos")

    def __init__(self, protos: Iterable[AttributeProto]) -> None:
        self.protos: dict[str, AttributeProto] = {}
        for proto in protos:
            self.protos.setdefault(proto.name, proto)
        self._values: dict[str, Any] = {}

    def value(self, name: str) -> Any:
        """Returns the attribute `name` of `protos` as a Python value, with strings decoded."""
        if (value := self._values.get(name)) is None:
            value = self._values[name] = _decoded(self.protos[name])
        return value.copy() if type(value) is list else value


def _decoded(proto: AttributeProto) -> Any:
    """An integer that a function's caller sets reads as 0 here, whereas onnx would raise."""
    if proto.type == AttributeProto.INT:
        return proto.i
    if proto.type == AttributeProto.INTS:
        return proto.ints[:]
    value = helper.get_attribute_value(proto)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def attributes_of(node: NodeProto) -> Attributes:
    # Reading `node.attribute` where it is empty takes 400 bytes for as long as `node` lives.
    protos = dict(node.ListFields()).get(_FIELD, ())[:]
    encoded = [proto.SerializeToString() for proto in protos if proto.type in _SMALL]
    if len(encoded) < len(protos) or sum(map(len, encoded)) > _MAX_SHARED_BYTES:
        return Attributes(protos)
    return _shared(*encoded)


@lru_cache(maxsize=1 << 10)
def _shared(*encoded: bytes) -> Attributes:
    return Attributes(map(AttributeProto.FromString, encoded))


NO_ATTRIBUTES = _shared()

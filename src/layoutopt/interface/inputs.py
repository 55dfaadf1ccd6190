"""``--input-shape`` and ``--freeze-initializers``: they narrow what a caller may feed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx

from layoutopt.errors import OptionError
from layoutopt.interface.declarations import by_name, declared_shape, require_names, with_shape
from layoutopt.interface.record import was_made_by
from layoutopt.ir.model import Model
from layoutopt.serde.exporter import contradicts
from layoutopt.util.text import shape_text

_LARGEST_DIM = 2**63 - 1

InputShapes = Mapping[str, Sequence[int | None]]
"""Maps an input's name, or a glob, to a size for each axis. None leaves that axis as it is."""
Dims = Mapping[str, int]


def requested_shapes(
    inputs: Sequence[onnx.ValueInfoProto], shapes: InputShapes | None, dims: Dims | None = None
) -> dict[str, tuple[int | None, ...]]:
    """The sizes that ``--input-shape`` and ``--dim`` ask for, by input.

    A dim name that a shape gives one size has that size in the other inputs too. Raises
    OptionError for an unknown name, or a shape that its input cannot have.
    """
    infos = {info.name: info for info in inputs}
    declared = {info.name: declared_shape(info) or () for info in inputs}
    found: dict[str, tuple[int | None, ...]] = {}
    for name, asked in by_name(shapes or {}, infos, "input_shape", "input").items():
        _require_fit(infos[name], asked)
        found[name] = tuple(None if size is None else int(size) for size in asked)
    # `implied` holds, for each declared dim, all the sizes that the shapes give it.
    implied: dict[object, set[int]] = defaultdict(set)
    for name, shape in found.items():
        for dim, size in zip(declared[name], shape):
            implied[dim].update([] if size is None else [size])
    sizes = {
        dim: min(each) for dim, each in implied.items() if isinstance(dim, str) and len(each) == 1
    }
    names = [dim for shape in declared.values() for dim in shape if isinstance(dim, str)]
    sizes |= _checked_dims(dims, names)
    for name, own in declared.items():
        if own and (name in found or not sizes.keys().isdisjoint(own)):
            given = zip(own, found.get(name) or [None] * len(own))
            found[name] = tuple(
                sizes.get(str(dim)) if size is None and isinstance(dim, str) else size
                for dim, size in given
            )
    return found


def _checked_dims(dims: Dims | None, names: list[str]) -> dict[str, int]:
    if not isinstance(dims, Mapping | None) or not all(map(_is_size, (dims or {}).values())):
        raise OptionError(f"dim must map each name to a size, not {dims!r}")
    require_names(dims or (), names, "dim")
    return {name: int(size) for name, size in (dims or {}).items()}


def _is_size(size: object) -> bool:
    return isinstance(size, Integral) and 0 <= int(size) <= _LARGEST_DIM


def pinned(
    inputs: Sequence[onnx.ValueInfoProto], shapes: InputShapes | None, dims: Dims | None = None
) -> list[onnx.ValueInfoProto]:
    """Returns the declarations of `inputs` with the sizes of `requested_shapes` filled in."""
    wanted = requested_shapes(inputs, shapes, dims)
    return [with_shape(info, wanted[info.name]) if info.name in wanted else info for info in inputs]


def pin_input_shapes(model: Model, shapes: InputShapes | None, dims: Dims | None = None) -> None:
    shapes = None if was_made_by(model, "input_shape", shapes) else shapes
    dims = None if was_made_by(model, "dim", dims) else dims
    model.graph.input_types = pinned(model.graph.input_types, shapes, dims)


def declare_static_outputs(model: Model) -> None:
    """After inputs are pinned and shapes inferred, declares what is now known of the outputs.

    An output that shares a dim's name with an input need not share its size.
    """
    graph = model.graph
    for index, (value, info) in enumerate(zip(graph.outputs, graph.output_types)):
        if value.shape is not None and declared_shape(info) is not None:
            if contradicts(info, value):
                info = with_shape(info, ())  # a copy
                info.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.dtype, None))
            sizes = tuple(dim if isinstance(dim, int) else None for dim in value.shape)
            graph.output_types[index] = with_shape(info, sizes)


def _require_fit(info: onnx.ValueInfoProto, shape: Sequence[int | None]) -> None:
    if not info.type.HasField("tensor_type"):
        raise OptionError(f"the input {info.name!r} is not a tensor, so it has no shape")
    if not all(size is None or _is_size(size) for size in shape):
        raise OptionError(f"the shape for {info.name!r} must hold sizes, not {shape_text(shape)}")
    declared = declared_shape(info)
    if declared is None:
        return
    misfit = f"the input {info.name!r} is {shape_text(declared)}, so not {shape_text(shape)}"
    if len(declared) != len(shape):
        raise OptionError(f"{misfit}: its rank is {len(declared)}")
    for axis, (dim, size) in enumerate(zip(declared, shape)):
        if isinstance(dim, int) and size not in (None, dim):
            raise OptionError(f"{misfit}: axis {axis} is fixed at {dim}")


def make_initializers_constant(model: Model) -> None:
    """Takes every initializer off the main graph's inputs."""
    graph = model.graph
    for value, weight in graph.initializers.items():
        value.weight = weight
    graph.input_types = [info for v, info in zip(graph.inputs, graph.input_types) if not v.weight]
    graph.inputs = [value for value in graph.inputs if not value.weight]

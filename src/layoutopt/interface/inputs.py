"""``--input-shape`` and ``--freeze-initializers``: they narrow what a caller may feed."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx

from layoutopt.errors import OptionError
from layoutopt.interface.declarations import (
    declared_shape,
    require_names,
    require_sequences,
    with_shape,
)
from layoutopt.ir.model import Model
from layoutopt.util.text import shape_text

_LARGEST_DIM = 2**63 - 1


def pin_input_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Declares the named inputs with the given shapes.

    A dim name that this pins is pinned in the other inputs and in the outputs too. Raises
    OptionError for an unknown name, or a shape that the input cannot have.
    """
    graph = model.graph
    sizes = named_sizes(graph.input_types, shapes)
    graph.input_types = [
        with_shape(info, tuple(map(int, shapes[info.name])))
        if info.name in shapes
        else _with_sizes(info, sizes)
        for info in graph.input_types
    ]
    graph.output_types = [_with_sizes(info, sizes) for info in graph.output_types]


def named_sizes(
    inputs: Sequence[onnx.ValueInfoProto], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The size that `shapes` give to each dim name. Raises OptionError if they fit no input."""
    require_sequences(shapes, "input_shape")
    infos = {info.name: info for info in inputs}
    require_names(shapes, infos, "input")
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        _require_fit(infos[name], shape)
        pairs = {(dim, int(size)) for dim, size in zip(declared_shape(infos[name]) or (), shape)}
        names = [dim for dim, _ in pairs]
        for dim, size in pairs:
            # A name with two sizes in one input is an exporter's word for "dynamic".
            if isinstance(dim, str) and names.count(dim) == 1:
                earlier = sizes.setdefault(dim, size)
                if earlier != size:
                    raise OptionError(
                        f"the dim {dim!r} cannot be {size} in the input {name!r} "
                        f"and {earlier} in another"
                    )
    return sizes


def _require_fit(info: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
    if not info.type.HasField("tensor_type"):
        raise OptionError(f"the input {info.name!r} is not a tensor, so it has no shape")
    if not all(isinstance(size, Integral) and 0 <= size <= _LARGEST_DIM for size in shape):
        raise OptionError(f"the shape for {info.name!r} must hold sizes, not {shape_text(shape)}")
    declared = declared_shape(info)
    if declared is None:
        return
    misfit = f"the input {info.name!r} is {shape_text(declared)}, so not {shape_text(shape)}"
    if len(declared) != len(shape):
        raise OptionError(f"{misfit}: its rank is {len(declared)}")
    for axis, (dim, size) in enumerate(zip(declared, shape)):
        if isinstance(dim, int) and dim != size:
            raise OptionError(f"{misfit}: axis {axis} is fixed at {dim}")


def _with_sizes(info: onnx.ValueInfoProto, sizes: Mapping[str, int]) -> onnx.ValueInfoProto:
    shape = tuple(
        sizes.get(dim) if isinstance(dim, str) else None for dim in declared_shape(info) or ()
    )
    return with_shape(info, shape) if any(size is not None for size in shape) else info


def make_initializers_constant(model: Model) -> bool:
    """Takes every initializer off the main graph's inputs. Returns whether there was any."""
    graph = model.graph
    frozen = [value for value in graph.inputs if value in graph.initializers]
    for value in frozen:
        value.weight = graph.initializers[value]
    pairs = zip(graph.inputs, graph.input_types)
    graph.input_types = [info for value, info in pairs if value.weight is None]
    graph.inputs = [value for value in graph.inputs if value.weight is None]
    return bool(frozen)

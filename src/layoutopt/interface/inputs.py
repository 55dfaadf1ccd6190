"""``--input-shape`` and ``--freeze-initializers``: they narrow what a caller may feed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral

import onnx
from onnx import helper

from layoutopt.errors import OptionError
from layoutopt.interface.declarations import (
    declared_shape,
    require_names,
    require_sequences,
    with_shape,
)
from layoutopt.ir.model import Model
from layoutopt.serde.exporter import contradicts
from layoutopt.util.text import shape_text

_LARGEST_DIM = 2**63 - 1


def pin_input_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Declares the named inputs with the given shapes.

    A dim name that this pins is pinned in the other inputs too. Raises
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


def declare_static_outputs(model: Model) -> None:
    """After inputs are pinned and shapes inferred, declares what is now known of the outputs.

    An output that shares a dim's name with an input need not share its size.
    """
    graph = model.graph
    for index, (value, info) in enumerate(zip(graph.outputs, graph.output_types)):
        if value.shape is not None and declared_shape(info) is not None:
            if contradicts(info, value):
                info = helper.make_tensor_value_info(info.name, value.dtype, None, info.doc_string)
            sizes = tuple(dim if isinstance(dim, int) else None for dim in value.shape)
            graph.output_types[index] = with_shape(info, sizes)


def named_sizes(
    inputs: Sequence[onnx.ValueInfoProto], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """Each dim name that `shapes` give one size. Raises OptionError if they fit no input."""
    require_sequences(shapes, "input_shape")
    infos = {info.name: info for info in inputs}
    require_names(shapes, infos, "input")
    sizes: dict[str, set[int]] = defaultdict(set)
    for name, shape in shapes.items():
        _require_fit(infos[name], shape)
        for dim, size in zip(declared_shape(infos[name]) or (), shape):
            if isinstance(dim, str):
                sizes[dim].add(int(size))
    return {dim: min(found) for dim, found in sizes.items() if len(found) == 1}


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

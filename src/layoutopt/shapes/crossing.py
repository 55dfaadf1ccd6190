"""What is still known of a type once it crosses into or out of a body or a function.

A `mark` is the serial at which the body was entered: a younger atom arose inside it.
"""

import onnx

from layoutopt.ir.dims import Dim, Shape, atoms_of, nominal, similar

Type = tuple[int, Shape | None]
"""An element type and a shape."""


def counter_type(dtype: int, info: onnx.ValueInfoProto) -> Type:
    """A Loop's trip counter or condition. Runtimes make it a scalar only if it is declared so."""
    tensor = info.type.tensor_type
    return dtype, () if tensor.HasField("shape") and not tensor.shape.dim else None


def widened(state: Type, entered: Type, result: Type, mark: int) -> Type:
    """Returns `state` with a new unknown for each dim that a trip changes for the first time."""
    (dtype, shape), inside, back = state, entered[1], result[1]
    if shape is None or inside is None or back is None or len(back) != len(shape):
        return dtype, None
    return dtype, tuple(
        dim if seen == again or _is_young(dim, mark) else similar(dim)
        for dim, seen, again in zip(shape, inside, back)
    )


def _is_young(dim: Dim, mark: int) -> bool:
    return any(atom.serial > mark for atom in atoms_of(dim))


def escaped(types: list[Type], mark: int) -> list[Type]:
    """Types as seen from outside a body: a dim that arose inside may differ at every run."""

    def outside(dim: Dim) -> Dim:
        return similar(dim) if _is_young(dim, mark) else dim

    return [(dtype, shape and tuple(map(outside, shape))) for dtype, shape in types]


def stacked(item: Type, axis: int, length: Dim) -> Type:
    dtype, shape = item
    if shape is None:
        return item
    axis %= len(shape) + 1
    return dtype, (*shape[:axis], length, *shape[axis:])


def common_types(cases: list[list[Type]]) -> list[Type]:
    """Returns the types that hold in all `cases`. Dims that are equal in each case stay equal."""
    symbols: dict[tuple[Dim, ...], Dim] = {}

    def common_dim(dims: tuple[Dim, ...]) -> Dim:
        if len(set(dims)) == 1:
            return dims[0]
        return symbols.setdefault(dims, similar(max(dims, key=nominal)))

    common: list[Type] = []
    for types in zip(*cases):
        dtypes = {dtype for dtype, _ in types}
        shapes = [shape for _, shape in types if shape is not None]
        agree = len(shapes) == len(types) and len(set(map(len, shapes))) == 1
        shape = tuple(map(common_dim, zip(*shapes))) if agree else None
        common.append((dtypes.pop() if len(dtypes) == 1 else 0, shape))
    return common


def if_never_scanned(item: Type, info: onnx.ValueInfoProto) -> Type:
    """Keeps only the declared dims of a scan output. Runtimes use those if a Loop makes no trip."""
    (dtype, shape), dims = item, info.type.tensor_type.shape.dim
    if shape is None or len(shape) != len(dims) or not info.type.tensor_type.HasField("shape"):
        return dtype, None
    return dtype, tuple(
        dim if declared.dim_value == dim else similar(dim) for dim, declared in zip(shape, dims)
    )

"""``--channels-first``, ``--channels-last``, ``--permute`` and ``--cache-layout``.

A changed tensor keeps its name, and a Transpose joins it to the graph. The pass then removes it.
"""

import operator
from collections.abc import Mapping, Sequence
from itertools import permutations

import onnx

from layoutopt.errors import OptionError
from layoutopt.files.weights import PermutedWeight
from layoutopt.interface.caches import Cache, find_caches
from layoutopt.interface.channels import IMAGE_RANKS, ChannelFinder
from layoutopt.interface.declarations import by_name, declared_shape, require_names, transposed
from layoutopt.interface.inputs import declare_static_outputs
from layoutopt.interface.record import is_perm, record, was_made_by
from layoutopt.ir.model import Graph, Model, Node, Value
from layoutopt.ir.names import Namer, Perm, inverse, moved
from layoutopt.report import InterfaceChange
from layoutopt.serde.exporter import contradicts, dim_name
from layoutopt.util.text import some_of

Wanted = bool | tuple[str, ...]
"""The names of some inputs and outputs, or True for every image-like one."""
Perms = Mapping[str, Sequence[int]]
Settings = tuple[Wanted, Wanted, Perms | None]
"""Those of `channels_first`, `channels_last` and `permute`."""


def change_layouts(
    model: Model, settings: Settings, for_caches: Mapping[str, Perm]
) -> tuple[list[InterfaceChange], list[str]]:
    """Transposes inputs and outputs of the main graph. Returns the changes, and warnings.

    A perm in `for_caches` counts unless a flag gives that cache another. Shapes must have been
    inferred. Raises OptionError, before any edit, for an unknown name, a perm that does not fit,
    or a named tensor whose present layout cannot be told.
    """
    if not any(settings) and not for_caches:
        return [], []
    graph, (first, last, permute) = model.graph, settings
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    if was_made_by(model, "layouts", settings):
        warning = "the model was made by this --permute, so it is left as it is"
        named, others = dict[str, Perm](), dict[str, Perm]()
        warnings = [warning] if permute else []
    else:
        permute = by_name(permute or {}, values, "permute", "input or output")
        named, others, warnings = _asked(model, values, first, last, permute)
    caches = find_caches(model)
    perms, notes = _settled(graph, values, named, {**for_caches, **others}, caches)
    if not perms:
        return [], warnings + notes
    if any(map(contradicts, graph.output_types, graph.outputs)):
        declare_static_outputs(model)
    whole = {c.past: c for c in caches if perms.get(c.past) == perms.get(c.present)}
    changes = [
        _describe(value, info, role, perms[value.name], whole.get(value.name))
        for role, ends, infos in (
            ("input", graph.inputs, graph.input_types),
            ("output", graph.outputs, graph.output_types),
        )
        for value, info in dict(zip(ends, infos)).items()
        if value.name in perms
    ]
    record(model, changes)
    namer = Namer(value.name for scope in model.scopes() for value in scope.values())
    for name, value in values.items():
        if name in perms:
            _transpose_interface(graph, value, perms[name], namer)
    for infos in (graph.input_types, graph.output_types):
        infos[:] = [transposed(i, perms[i.name]) if i.name in perms else i for i in infos]
    model.typical = {
        name: tuple(shape[axis] for axis in perms[name]) if name in perms else shape
        for name, shape in model.typical.items()
    }
    return changes, warnings + notes


def _asked(
    model: Model, values: dict[str, Value], first: Wanted, last: Wanted, permute: Perms
) -> tuple[dict[str, Perm], dict[str, Perm], list[str]]:
    """Returns the perms for the tensors that were named, those for other images, and warnings."""
    if first is True and last is True:
        raise OptionError("--channels-first and --channels-last cannot both apply to every tensor")
    firsts, lasts = (dict.fromkeys(() if isinstance(w, bool) else w) for w in (first, last))
    to_first = {**dict.fromkeys(firsts, True), **dict.fromkeys(lasts, False)}
    named = [*firsts, *lasts, *permute]
    require_names(named, values, "input or output")
    if twice := [name for name in named if named.count(name) > 1]:
        raise OptionError(f"two layouts are asked for {twice[0]!r}")

    graph, ranks = model.graph, _ranks(model.graph)
    perms = {name: _checked(name, perm, ranks[name]) for name, perm in permute.items()}
    if first is True or last is True:
        for name, value in values.items():
            if name not in named and ranks[name] in IMAGE_RANKS and value not in graph.initializers:
                to_first[name] = first is True
    warnings, unknown = [], []
    finder = ChannelFinder(model)
    for name, front in to_first.items():
        layout = finder.layout(values[name]) if ranks[name] in IMAGE_RANKS else None
        if layout and name not in named and not finder.image_layout(values[name]):
            warnings.append(
                f"left as it is: {name!r} is no image or signal; name it to turn it anyway"
            )
        elif layout is not None:
            perms[name] = layout.perm_to(front) or ()
        elif name in named:
            raise OptionError(_why_unknown(name, ranks[name], front))
        else:
            unknown.append(name)
    if unknown:
        more = f". Likewise {some_of(unknown[1:])}" if len(unknown) > 1 else ""
        why = _why_unknown(unknown[0], ranks[unknown[0]], to_first[unknown[0]])
        warnings.append(f"left as it is: {why}{more}")
    return {name: perms.pop(name) for name in named}, perms, warnings


def _settled(
    graph: Graph,
    values: dict[str, Value],
    named: dict[str, Perm],
    others: dict[str, Perm],
    caches: list[Cache],
) -> tuple[dict[str, Perm], list[str]]:
    """Gives both sides of each cache one perm, unless both were named. Returns it with warnings."""
    partners = {a: b for cache in caches for a, b in permutations(cache[:2])}
    perms, warnings = {}, []
    for name in values:
        sides = dict.fromkeys((name, partners.get(name, name)))
        asked = [named[each] for each in sides if each in named]
        perm = next(iter(asked or [others[each] for each in sorted(sides) if each in others]), ())
        if list(perm) == sorted(perm):
            continue
        if obstacle := next(filter(None, (_obstacle(graph, values[each]) for each in sides)), None):
            if asked:
                raise OptionError(f"{name!r} cannot be transposed: {obstacle}")
            warnings.append(f"left as it is: {name!r} cannot be transposed: {obstacle}")
        else:
            perms[name] = perm
    if joined := [name for name in perms if name not in named and partners.get(name) in named]:
        warnings.append(f"both sides of a cache have one layout, so {some_of(joined)} turned too")
    if parted := [c.present for c in caches if perms.get(c.past) != perms.get(c.present)]:
        warnings.append(f"{some_of(parted)} can no longer be fed back as it is")
    return perms, warnings


def _obstacle(graph: Graph, value: Value) -> str | None:
    """Says why an input or output cannot be transposed, or returns None if it can."""
    if not graph.opset:
        return "the model does not import the standard domain"
    if any(node.sealed and value in (*node.reads(), *node.outputs) for node in graph.nodes):
        return "a node that is left as it is refers to it by name"
    infos = (*graph.input_types, *graph.output_types)
    info = next(each for each in infos if each.name == value.name)
    element = info.type.tensor_type.elem_type or value.dtype
    if element not in onnx.TensorProto.DataType.values() or not element:
        return "it is not declared as a tensor"
    name = onnx.TensorProto.DataType.Name(element).lower()
    if f"tensor({name})" not in onnx.defs.get_schema("Transpose", graph.opset).inputs[0].types:
        return f"at opset {graph.opset}, Transpose does not take {name}"
    return None


def _ranks(graph: Graph) -> dict[str, int | None]:
    ranks = {}
    pairs = zip((*graph.outputs, *graph.inputs), (*graph.output_types, *graph.input_types))
    for value, info in pairs:
        shape = declared_shape(info) if value.shape is None else value.shape
        ranks[value.name] = None if shape is None else len(shape)
    return ranks


def _checked(name: str, axes: Sequence[int], rank: int | None) -> Perm:
    try:
        perm = tuple(map(operator.index, axes))
    except TypeError:
        raise OptionError(f"the perm for {name!r} must hold whole numbers, not {axes!r}") from None
    count = len(perm) if rank is None else rank
    if not is_perm(perm) or len(perm) != count:
        raise OptionError(
            f"the perm for {name!r} must list each of its {count} axes once, from 0, "
            f"not {','.join(map(str, perm))}"
        )
    return perm


def _why_unknown(name: str, rank: int | None, channels_first: bool) -> str:
    """Says why a tensor's layout is not known, and which ``--permute`` would do instead."""
    if rank is not None and rank not in IMAGE_RANKS:
        return f"{name!r} has rank {rank}, and an image has 3 to 5; use --permute {name}:PERM"
    last = (rank or 4) - 1
    perm = (0, last, *range(1, last)) if channels_first else (0, *range(2, last + 1), 1)
    return (
        f"cannot tell the layout of {name!r} from the convolutions and pools that it reaches; "
        f"if it is channels-{'last' if channels_first else 'first'} now, "
        f"use --permute {name}:{','.join(map(str, perm))}"
    )


def _describe(
    value: Value, info: onnx.ValueInfoProto, role: str, perm: Perm, cache: Cache | None
) -> InterfaceChange:
    before = declared_shape(info)
    if before is None:
        before = tuple(dim if isinstance(dim, int) else dim_name(dim) for dim in value.shape or ())
    if len(before) != len(perm):
        before = (None,) * len(perm)
    after = tuple(before[axis] for axis in perm)
    empty = cache and tuple(0 if axis == cache.axis else before[axis] for axis in perm)
    return InterfaceChange(value.name, role, perm, before, after, cache and cache.present, empty)


def _transpose_interface(graph: Graph, old: Value, perm: Perm, namer: Namer) -> None:
    """Hands the name and place of `old` to a new value, which holds it transposed by `perm`."""
    shape = None if old.shape is None else tuple(old.shape[axis] for axis in perm)
    new = Value(old.name, dtype=old.dtype, shape=shape)
    old.name = namer.fresh(moved(old.name, inverse(perm)))
    if old in graph.inputs:
        graph.nodes.insert(0, _transpose(new, old, inverse(perm), graph.opset))
        if default := graph.initializers.pop(old, None):
            dims = tuple(default.shape[axis] for axis in perm)
            graph.initializers[new] = PermutedWeight(default, default.shape, perm, dims)
    else:
        graph.nodes.append(_transpose(old, new, perm, graph.opset))
    for values in (graph.inputs, graph.outputs):
        values[:] = [new if value is old else value for value in values]


def _transpose(source: Value, result: Value, perm: Perm, opset: int) -> Node:
    result.producer = Node("Transpose", "", [source], [result], opset, edits={"perm": list(perm)})
    return result.producer

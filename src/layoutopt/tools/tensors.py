"""Chooses the tensors that `probe` and `stats` look at."""

from onnx import TensorProto

from layoutopt.errors import OptionError
from layoutopt.ir.model import Graph, Value
from layoutopt.tools.summary.tracing import trace
from layoutopt.util.selection import Selection

_NOT_REAL = (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)


def choose_tensors(
    graph: Graph, selection: Selection, weights: bool = False
) -> tuple[list[Value], list[str]]:
    """Returns the selected activations or weights of an inferred main graph, and warnings.

    A pattern may match a tensor's name, or that of the layer that makes or applies it. An include
    pattern that matches no tensor of the wanted kind is tried on all the others, so that naming a
    tensor always selects it. Raises OptionError if nothing is chosen.
    """
    everything = {
        value: [value.name, *([value.producer.label] if value.producer else [])]
        for value in graph.values()
    }
    kind = _weights(graph) if weights else {v: everything[v] for v in _activations(graph)}
    strays = Selection(selection.include).unmatched(_all_names(kind))
    others = Selection(tuple(strays), selection.exclude)
    selected = [
        value
        for value, names in everything.items()
        if (value in kind and selection.selects(*kind[value]))
        or (strays and others.selects(*names))
    ]
    unmatched = selection.unmatched(_all_names(everything) + _all_names(kind))
    warnings = [f"the pattern {pattern!r} matches no tensor" for pattern in unmatched]

    # What is of unknown type may be a sequence or text, on which the added nodes would fail.
    declared = {
        info.name: info.type.tensor_type.elem_type
        for info in (*graph.proto.value_info, *graph.output_types)
    }
    chosen, untyped = [], []
    for value in selected:
        dtype = value.dtype or declared.get(value.name)
        if not dtype and value.name not in selection.include:
            untyped.append(value.name)
        elif dtype not in _NOT_REAL:
            chosen.append(value)
    if untyped:
        warnings.append(
            f"left out {len(untyped):,} that may not be tensors of numbers, first {untyped[0]!r}; "
            "--include one by its full name to take it"
        )
    if not chosen:
        wanted = "weights" if weights else "activations"
        raise OptionError("; ".join([f"no {wanted} that hold numbers are selected", *warnings]))
    return chosen, warnings


def _activations(graph: Graph) -> list[Value]:
    made = (item.node.outputs for item in trace(graph) if item.active and item.parent is None)
    fed = [value for value in graph.inputs if value not in graph.initializers]
    return fed + [value for outputs in made for value in outputs if value]


def _weights(graph: Graph) -> dict[Value, list[str]]:
    names: dict[Value, list[str]] = {}
    for item in trace(graph):
        for use in item.uses:
            names.setdefault(use.weight, [use.weight.name]).append(item.node.label)
    return names


def _all_names(tensors: dict[Value, list[str]]) -> list[str]:
    return [name for names in tensors.values() for name in names]

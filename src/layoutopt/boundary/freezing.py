"""``--freeze-initializers``: makes constants of the initializers that a caller could override."""

from __future__ import annotations

from layoutopt.graph.ir import Model


def freeze_initializers(model: Model) -> bool:
    """Takes every initializer off the main graph's inputs. Returns whether there was any."""
    graph = model.graph
    frozen = [value for value in graph.inputs if value in graph.initializers]
    for value in frozen:
        value.weight = graph.initializers[value]
    pairs = zip(graph.inputs, graph.input_types)
    graph.input_types = [info for value, info in pairs if value.weight is None]
    graph.inputs = [value for value in graph.inputs if value.weight is None]
    return bool(frozen)

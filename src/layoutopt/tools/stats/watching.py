"""Feeds batches through one model or two, and hands back their inner tensors."""

import itertools
import re
from collections.abc import Generator, Sequence

from onnx import helper

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import ModelSource, load
from layoutopt.files.weights import Array
from layoutopt.interface.caches import find_caches
from layoutopt.interface.inputs import Dims, InputShapes, requested_shapes
from layoutopt.interface.sizes import candidate_shapes
from layoutopt.ir.model import Value
from layoutopt.ir.names import origin
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.runtime.feeds import Feeds, random_feeds, required_inputs
from layoutopt.tools.runtime.given import given_feeds
from layoutopt.tools.runtime.subject import Subject
from layoutopt.tools.stats.batches import Batch
from layoutopt.tools.tensors import choose_tensors
from layoutopt.util.selection import Selection

_ANONYMOUS = re.compile(r"(arr_|input_|output_)?[0-9]+")


class Watcher:
    """Runs the models. Batches have the first model's layout, and tensors have its names."""

    def __init__(self, models: Sequence[ModelSource], selection: Selection) -> None:
        loaded = list(map(load, models))
        labels = ["the first model", "the second model"] if len(loaded) > 1 else ["the model"]
        self._subjects = [Subject(one, label, loaded[0]) for one, label in zip(loaded, labels)]
        for subject in self._subjects:
            infer_shapes(subject.model)
        self._graph = self._subjects[0].graph
        chosen, self.warnings = choose_tensors(self._graph, selection)
        shared = _counterparts(chosen, self._subjects[-1])
        own = {value.name: value for value in chosen if value.name in shared}
        self._watched = [own, shared]
        self.renamed = {name: value.name for name, value in shared.items() if name != value.name}
        for subject, watched in zip(self._subjects, self._watched):
            subject.start([value.name for value in watched.values()])

    def feeds(self, batch: Batch, unbatched: bool) -> Feeds:
        """Matches arrays to inputs by name, or else by position if that is not ambiguous."""
        required = [info.name for info in required_inputs(self._graph)]
        known = {value.name for value in self._graph.inputs}
        arrays = {name: array for name, array in batch.items() if name in known}
        if not arrays and (len(required) == 1 or all(map(_ANONYMOUS.fullmatch, batch))):
            arrays = dict(zip(required, batch.values()))
        if unbatched:
            arrays = {name: array[None] for name, array in arrays.items()}
        return given_feeds(self._graph, arrays)

    def random_batches(
        self, input_shape: InputShapes | None, dim: Dims | None, seed: int
    ) -> Generator[Batch, None, None]:
        """Yields batches for ever. Dynamic dims get the first sizes that the models accept."""
        inputs, failures = required_inputs(self._graph), []
        given = requested_shapes(inputs, input_shape, dim) if dim else input_shape or {}
        for shapes in candidate_shapes(inputs, given, find_caches(self._subjects[0].model)):
            try:
                self.tensors(random_feeds(self._graph, shapes, seed << 32))
            except RunError as error:
                failures.append(error)
                continue
            for number in itertools.count():
                yield random_feeds(self._graph, shapes, (seed << 32) + number)
        raise RunError(f"{failures[0]} (on random inputs; --input-shape or real data may help)")

    def tensors(self, feeds: Feeds) -> list[Batch]:
        """Runs each model, and returns its watched tensors."""
        batches = []
        for subject, watched in zip(self._subjects, self._watched):
            results = subject.run(feeds, [value.name for value in watched.values()])
            batches.append({name: _typed(results[v.name], v) for name, v in watched.items()})
        return batches


def _counterparts(chosen: list[Value], other: Subject) -> dict[str, Value]:
    """Finds for each chosen tensor the one in `other` that has its elements, in any order."""
    by_name = {value.name: value for value in other.graph.values()}
    by_origin = {origin(name)[0]: value for name, value in reversed(by_name.items())}
    found = {
        value.name: match
        for value in chosen
        if (match := by_name.get(value.name) or by_origin.get(origin(value.name)[0]))
    }
    if not found:
        raise OptionError("the two models share none of the selected tensors")
    return found


def _typed(array: Array, value: Value) -> Array:
    """Restores the type of a float8 tensor, which onnxruntime returns as raw bytes."""
    if value.dtype and array.dtype.name == "uint8":
        return array.view(helper.tensor_dtype_to_np_dtype(value.dtype))
    return array

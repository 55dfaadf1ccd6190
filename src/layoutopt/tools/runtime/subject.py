"""One of the models that run side by side, seen through the interface of the first."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from layoutopt.errors import RunError
from layoutopt.files.load import Loaded
from layoutopt.files.weights import Array
from layoutopt.interface.declarations import transposed
from layoutopt.ir.names import Perm, inverse
from layoutopt.serde.importer import import_model
from layoutopt.tools.runtime.feeds import Feeds
from layoutopt.tools.runtime.runner import Mode, Runner
from layoutopt.util.text import shape_text

Tensors = dict[str, Array]


class Subject:
    """`perms` lead from the first model's inputs and outputs to this one's."""

    def __init__(self, loaded: Loaded, label: str, perms: Mapping[str, Perm]) -> None:
        self.loaded, self.label, self.perms = loaded, label, perms
        self.timeout = 1e6
        self.model = import_model(loaded)
        self.graph = self.model.graph

    def input_types(self) -> dict[str, onnx.ValueInfoProto]:
        """Its inputs' declarations, in the first model's layout."""
        return {
            info.name: transposed(info, inverse(perm))
            if (perm := self._perm(info.name, len(info.type.tensor_type.shape.dim)))
            else info
            for info in self.graph.input_types
        }

    def start(self, expose: Iterable[str] = (), mode: Mode = "as written") -> Runner:
        """Raises RunError, saying which model it is, if the runtime refuses it."""
        with self._blamed():
            return Runner(self.loaded, expose, mode, self.timeout)

    def run(self, runner: Runner, feeds: Feeds, like: Tensors | None = None) -> Tensors:
        """Feeds, results and the expected ones in `like` are in the first model's layout."""
        own = {value.name: feeds[value.name] for value in self.graph.inputs if value.name in feeds}
        with self._blamed():
            results = runner.run(self.turned(own), self.turned(like or {}))
        return self.turned({name: as_array(each) for name, each in results.items()}, back=True)

    def turned(self, arrays: Tensors, back: bool = False) -> Tensors:
        """Takes arrays from the first model's layout to this one's, or back."""
        return {
            name: array.transpose(inverse(perm) if back else perm)
            if (perm := self._perm(name, array.ndim))
            else array
            for name, array in arrays.items()
        }

    def _perm(self, name: str, rank: int) -> Perm | None:
        perm = self.perms.get(name, ())
        return perm if len(perm) == rank else None

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            raise RunError(f"could not run {self.label}: {error}") from error


class Flattened(np.ndarray[Any, Any]):
    """The elements of a sequence, map or optional, end to end."""

    structure = ""
    """Its members' keys, types and shapes."""


def type_text(result: Any) -> str:
    """All that is to be said of what a runtime returned, but for its elements."""
    if isinstance(result, Flattened):
        return result.structure
    if isinstance(result, dict):
        return f"{{{', '.join(f'{key!r}: {type_text(result[key])}' for key in sorted(result))}}}"
    if isinstance(result, list):
        return f"[{', '.join(map(type_text, result))}]"
    array = np.asarray(result)
    return "none" if result is None else f"{array.dtype}{shape_text(array.shape)}"


def as_array(result: Any) -> Array:
    if result is not None and not isinstance(result, dict | list):
        return np.asarray(result)
    parts = [result[key] for key in sorted(result)] if isinstance(result, dict) else result or []
    flat = np.concatenate([as_array(part).ravel() for part in parts] or [np.zeros(0)]).view(
        Flattened
    )
    flat.structure = type_text(result)
    return flat

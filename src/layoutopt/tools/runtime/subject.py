"""One of the models that run side by side, seen through the interface of the first."""

import atexit
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from layoutopt.errors import RunError
from layoutopt.files.load import Loaded
from layoutopt.files.save import save
from layoutopt.files.weights import Array
from layoutopt.interface.record import perms_between
from layoutopt.ir.names import inverse
from layoutopt.runtimes.runtime import Job, Runtime
from layoutopt.serde.importer import import_model
from layoutopt.tools.runtime.copies import seeded, write_exposed
from layoutopt.util.text import shape_text

ONNXRUNTIME = "onnxruntime"
REFERENCE = "onnx.reference"

Tensors = dict[str, Array]
Mode = Literal["as written", "default", "precise"] | Runtime
"""onnxruntime's optimizer is off, on, or on without the kernels that trade precision for speed.
Or else the model runs in another runtime."""


def runtime_name() -> str:
    return ONNXRUNTIME if find_spec(ONNXRUNTIME) else REFERENCE


@cache
def _shared(name: str, process_id: int) -> Runtime:
    """One worker serves all subjects of a process, as it is slow to start."""
    atexit.register((runtime := Runtime(name, threads=0)).close)
    return runtime


class Subject:
    """A model that runs with the same random numbers each time. It is not changed.

    Feeds and results are in the layout of `first`. If the runtime refuses the model, or takes more
    than `timeout` seconds for a step, the RunError that is raised holds the `label`.
    """

    def __init__(
        self, loaded: Loaded, label: str, first: Loaded | None = None, timeout: float = 1e6
    ) -> None:
        self.loaded, self.label, self.timeout = seeded(loaded), label, timeout
        self.perms = perms_between(first.proto, loaded.proto) if first else {}
        self.model = import_model(loaded)
        self.graph = self.model.graph
        self._is_random = self.loaded is not loaded
        self._purpose: object = None

    def job(self, mode: Mode, feeds: Tensors, expose: Sequence[str] = ()) -> Job:
        """Only the last job is kept. `expose` names inner tensors to return with the outputs."""
        # A runtime of the user's may convert the model, and then needs to know the sizes.
        fixed = self._own(feeds) if isinstance(mode, Runtime) else {}
        if (purpose := (mode, expose, shapes_of(fixed))) != self._purpose:
            scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            job = Job(Path(scratch.name, "model.onnx"), fixed, self.timeout)
            weakref.finalize(job, scratch.cleanup)
            if isinstance(mode, Runtime):
                save(self.loaded, job.model)
            else:
                job.options = write_exposed(self.loaded, expose, job.model) | {"mode": mode}
            self._job, self._purpose = job, purpose
        return self._job

    def start(self, expose: Sequence[str] = ()) -> Job:
        """Loads the model as it is written, so that a refusal is not blamed on the inputs."""
        with self._runtime("as written") as runtime:
            runtime.load(job := self.job("as written", {}, expose))
        return job

    def run(
        self,
        feeds: Tensors,
        expose: Sequence[str] = (),
        mode: Mode = "as written",
        like: Tensors | None = None,
    ) -> Tensors:
        """Gives each output and exposed tensor by name. `like` is as for `Runtime.run`."""
        job = self.job(mode, feeds, expose)
        if self._is_random:  # only a model that is loaded anew starts its generators afresh
            job = replace(job)
        like = self.turned(like) if like and isinstance(mode, Runtime) else None
        with self._runtime(mode) as runtime:
            results = runtime.run(job, self._own(feeds), like)
        return self.turned({name: _as_array(each) for name, each in results.items()}, back=True)

    def turned(self, arrays: Tensors, back: bool = False) -> Tensors:
        """Takes arrays from the first model's layout to this one's, or back."""
        return arrays | {
            name: arrays[name].transpose(inverse(perm) if back else perm)
            for name, perm in self.perms.items()
            if name in arrays and len(perm) == arrays[name].ndim
        }

    def _own(self, feeds: Tensors) -> Tensors:
        return self.turned({v.name: feeds[v.name] for v in self.graph.inputs if v.name in feeds})

    @contextmanager
    def _runtime(self, mode: Mode) -> Iterator[Runtime]:
        try:
            yield mode if isinstance(mode, Runtime) else _shared(runtime_name(), os.getpid())
        except RunError as error:
            raise RunError(f"could not run {self.label}: {error}") from error


def shapes_of(arrays: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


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


def _as_array(result: Any) -> Array:
    if result is not None and not isinstance(result, dict | list):
        return np.asarray(result)
    parts = [result[key] for key in sorted(result)] if isinstance(result, dict) else result or []
    elements = np.concatenate([_as_array(part).ravel() for part in parts] or [np.zeros(0)])
    flat = elements.view(Flattened)
    flat.structure = type_text(result)
    return flat

"""Runs a loaded model: in onnxruntime or else onnx.reference, or in a runtime of the user's."""

import atexit
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import onnx
from google.protobuf.message import EncodeError

from layoutopt.files.draft import SMALLEST_EXTERNAL
from layoutopt.files.folder import Folder, locate
from layoutopt.files.load import Loaded, load
from layoutopt.files.save import save
from layoutopt.files.walk import contents, tensors
from layoutopt.files.wire import merge_into
from layoutopt.ops.registry import OPS
from layoutopt.runtimes.drivers import Arrays
from layoutopt.runtimes.runtime import Job, Runtime
from layoutopt.serde.exporter import draft_unchanged

ONNXRUNTIME = "onnxruntime"
REFERENCE = "onnx.reference"

Mode = Literal["as written", "default", "precise"] | Runtime
"""onnxruntime's optimizer is off, on, or on without the kernels that trade precision for speed.
Or else the model runs in another runtime."""


def runtime_name() -> str:
    return ONNXRUNTIME if find_spec(ONNXRUNTIME) else REFERENCE


@cache
def _shared(name: str, process_id: int) -> Runtime:
    """One worker serves all runners of a process, as it is slow to start."""
    atexit.register((runtime := Runtime(name, threads=0)).close)
    return runtime


class Runner:
    """A model that is ready to run, with the same random numbers each time. It is not changed.

    `expose` names inner tensors of the main graph to return with the outputs. Raises RunError if
    the runtime refuses the model, or takes more than `timeout` seconds for a step.
    """

    def __init__(
        self,
        loaded: Loaded,
        expose: Iterable[str] = (),
        mode: Mode = "as written",
        timeout: float = 1e6,
    ) -> None:
        self._is_random = any(map(_is_random, _all_nodes(loaded.proto)))
        loaded = Loaded(_seeded(loaded.proto), loaded.folder) if self._is_random else loaded
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        weakref.finalize(self, scratch.cleanup)
        path, self.timeout = Path(scratch.name, "model.onnx"), timeout
        if isinstance(mode, Runtime):
            save(draft_unchanged(loaded), path)
            self._runtime, self._job = mode, Job(path)
            return
        if (serialized := _serialized(loaded)) is None:
            save(draft_unchanged(loaded), path)
            serialized = _with_small_tensors(loaded := load(path)).SerializeToString()
        outputs = dict.fromkeys(info.name for info in loaded.proto.graph.output)
        extra = [name for name in dict.fromkeys(expose) if name not in outputs]
        # Protobuf merges messages that follow one another, so this adds outputs without a copy.
        more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in extra])
        path.write_bytes(serialized + onnx.ModelProto(graph=more).SerializeToString())
        folder = os.path.abspath(loaded.folder or path.parent)
        options = {"outputs": [*outputs, *extra], "mode": mode, "data_folder": folder}
        self._runtime, self._job = (
            _shared(runtime_name(), os.getpid()),
            Job(path, {}, timeout, options),
        )
        self._runtime.load(self._job)

    def run(self, feeds: Arrays, like: Arrays | None = None) -> Arrays:
        """Each output and exposed tensor by name. Raises RunError if the model fails on `feeds`."""
        job = self._job
        if not job.options and _shapes(job.feeds) != _shapes(feeds):
            job = self._job = replace(job, feeds=feeds)  # a converter needs to know the sizes
        job.timeout = self.timeout
        if self._is_random:
            self._job = replace(
                job
            )  # only a model that is loaded anew starts its generators afresh
        return self._runtime.run(job, feeds, None if job.options else like)


def _shapes(feeds: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feeds.items()}


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the main graph, the functions, and every body within them."""
    scopes = (item for item in contents(model) if not isinstance(item, onnx.TensorProto))
    return (node for scope in scopes for node in scope.node)


def _serialized(loaded: Loaded) -> bytes | None:
    """None if onnxruntime needs the model written anew.

    That is so past protobuf's limit of 2 GB, for the stubs of a lazy load, and for data files
    that are links, as in a download cache, which it may refuse to follow.
    """
    folder = loaded.folder
    if isinstance(folder, Folder) and (
        folder.held or any(file.path.is_symlink() for file in folder.data_files.values())
    ):
        return None
    try:
        serialized: bytes = _with_small_tensors(loaded).SerializeToString()
    except (EncodeError, ValueError):
        return None
    return serialized if len(serialized) <= onnx.checker.MAXIMUM_PROTOBUF else None


def _with_small_tensors(loaded: Loaded) -> onnx.ModelProto:
    """The model with its small tensors inside, since onnxruntime reads no shape from a file."""
    if not isinstance(loaded.folder, Folder) or not loaded.folder.data_files:
        return loaded.proto
    model = onnx.ModelProto()
    model.CopyFrom(loaded.proto)
    for tensor in tensors(model):
        payload = locate(tensor, loaded.folder)
        if payload and payload.size < SMALLEST_EXTERNAL:
            tensor.data_location = onnx.TensorProto.DEFAULT
            tensor.ClearField("external_data")
            merge_into(tensor, payload)
    return model


def _is_random(node: onnx.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2
    return not node.domain and (OPS[node.op_type].random or may_train)


def _seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which every random op has a seed.

    All get the same one, since two forms of a model may name and order them differently.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for node in filter(_is_random, _all_nodes(copy)):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = 1 if node.op_type == "Dropout" else 1.0
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return copy

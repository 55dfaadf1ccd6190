"""Runs a model in onnxruntime, by default with its optimizer off, or else in onnx.reference."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import EncodeError

from layoutopt.errors import RunError
from layoutopt.files.draft import SMALLEST_EXTERNAL
from layoutopt.files.folder import Folder, locate
from layoutopt.files.load import Loaded, load
from layoutopt.files.save import save
from layoutopt.files.walk import contents, tensors
from layoutopt.files.wire import merge_into
from layoutopt.ops.registry import OPS
from layoutopt.serde.exporter import draft_unchanged
from layoutopt.tools.runtime.remote import Mode, RemoteSession

ONNXRUNTIME = "onnxruntime"
REFERENCE = "onnx.reference"

_LONGEST_MESSAGE = 400

_Session = Callable[[list[str], dict[str, Any]], list[Any]]


def runtime_name() -> str:
    """The runtime that `Runner` uses: onnxruntime if it is installed."""
    try:
        import onnxruntime  # noqa: F401
    except ImportError:
        return REFERENCE
    return ONNXRUNTIME


class Runner:
    """A model that is ready to run. The model itself is never changed.

    `expose` names inner tensors of the main graph to return with the outputs. External data is
    read from where it lies. With `repeatable`, random ops draw the same numbers in every run.
    Raises RunError if the runtime refuses the model.
    """

    def __init__(
        self,
        loaded: Loaded,
        expose: Iterable[str] = (),
        repeatable: bool = True,
        mode: Mode = "as written",
    ) -> None:
        self._mode = mode
        outputs = dict.fromkeys(info.name for info in loaded.proto.graph.output)
        self._extra = [name for name in dict.fromkeys(expose) if name not in outputs]
        self._names = [*outputs, *self._extra]
        self._random = repeatable and any(map(_is_random, _all_nodes(loaded.proto)))
        self._loaded = Loaded(_seeded(loaded.proto), loaded.folder) if self._random else loaded
        self._session: _Session | None = self._open()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Each output and exposed tensor by name. Raises RunError if the model fails on `feeds`."""
        session = self._session
        if session is None or (isinstance(session, RemoteSession) and not session.worker.is_alive):
            session = self._session = self._open()
        if self._random:
            self._session = None  # only a new session starts its generators afresh
        with _as_run_error():
            return dict(zip(self._names, session(self._names, dict(feeds))))

    def _open(self) -> _Session:
        with _as_run_error():
            if runtime_name() == REFERENCE:
                return _reference_session(self._loaded)
            return _onnxruntime_session(self._loaded, self._extra, self._mode)


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the main graph, the functions, and every body within them."""
    scopes = (item for item in contents(model) if not isinstance(item, onnx.TensorProto))
    return (node for scope in scopes for node in scope.node)


def _onnxruntime_session(loaded: Loaded, extra: list[str], mode: Mode) -> _Session:
    serialized = _serialized(loaded)
    if serialized is None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            save(draft_unchanged(loaded), path)
            return _onnxruntime_session(load(path), extra, mode)
    # Protobuf merges messages that follow one another, so this adds outputs without a copy.
    more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in extra])
    serialized += onnx.ModelProto(graph=more).SerializeToString()
    return RemoteSession(serialized, loaded.folder, mode)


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


def _reference_session(loaded: Loaded) -> _Session:
    """The evaluator returns any tensor that it is asked for, so none needs declaring."""
    from onnx.reference import ReferenceEvaluator

    model = loaded.proto if loaded.folder is None else draft_unchanged(loaded).build()
    run: Any = ReferenceEvaluator(model).run
    session: _Session = run
    return session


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


@contextmanager
def _as_run_error() -> Iterator[None]:
    """Neither runtime has a base class for its errors, and the reference warns of every NaN."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        message = " ".join(str(error).split()) or type(error).__name__
        if len(message) > _LONGEST_MESSAGE:
            half = _LONGEST_MESSAGE // 2
            message = f"{message[:half]} ... {message[-half:]}"
        raise RunError(message) from error

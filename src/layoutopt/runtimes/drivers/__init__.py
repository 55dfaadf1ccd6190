"""A driver for each runtime. Only the worker imports one, and it runs in a scratch folder."""

import ctypes
import os
import pickle
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

Arrays = dict[str, Any]


class Kernel(NamedTuple):
    """One step of what a runtime executes, in the runtime's own words."""

    op: str
    name: str = ""
    bytes: int | None = None
    """The size of its result."""
    cost: float | None = None
    """Milliseconds, or for a compiler its estimate of the traffic in bytes."""


@dataclass
class Inspection:
    """What a runtime executes for a model. None stands for what it cannot tell."""

    kernels: list[Kernel]
    transposes: list[Kernel] | None
    reorders: list[Kernel] = field(default_factory=list)
    """The kernels that convert between the runtime's own memory formats."""
    cpu_ops: int | None = None
    refused: Sequence[str] = ()
    """The type of each op that left the accelerator, or else the reasons that it gave."""
    partitions: int | None = None
    estimates: dict[str, int] = field(default_factory=dict)
    """A compiler's ``traffic_bytes``, the ``layout_bytes`` among them, and what else it gives."""

    @classmethod
    def of(cls, kernels: list[Kernel], transpose: str | None, *reorders: str) -> "Inspection":
        """Sorts out the kernels by the names that the runtime has for its layout ops."""
        transposes = [each for each in kernels if each.op == transpose] if transpose else None
        return cls(kernels, transposes, [each for each in kernels if each.op in reorders])

    def place(self, ops: Iterable[tuple[str, bool]]) -> "Inspection":
        """Takes each op, in running order, with whether it is on the CPU."""
        ops = list(ops)
        self.refused = [op for op, on_cpu in ops if on_cpu]
        self.cpu_ops = len(self.refused)
        self.partitions = sum(not on_cpu for on_cpu, _ in groupby(on_cpu for _, on_cpu in ops))
        return self


@dataclass
class Driver:
    """One model in a runtime. A subclass has the runtime's `version` and the method `load`.

    As far as the runtime can, `run(feeds)` gives a list of the outputs, and `inspect()` an
    Inspection. Feeds are in the order of the graph's inputs.
    """

    path: str
    feeds: Arrays
    outputs: list[str]
    threads: int
    provider: str | None
    mode: str = "default"
    """onnxruntime's optimizer is on, or off ("as written"), or on but "precise"."""
    data_folder: str | None = None
    """Where onnxruntime and the reference find external data that is not beside the model."""


def printed() -> str:
    """All that the runtime has printed during this request, from Python or from C."""
    sys.stdout.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
    return Path(os.environ["LAYOUTOPT_LOG"]).read_text(errors="replace")


def narrowed(array: Any) -> Any:
    """For the runtimes that know only float32 and int32."""
    return np.asarray(array, np.float32 if array.dtype.kind == "f" else np.int32, order="C")


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """numpy 1 cannot read the arrays that numpy 2 pickles, so they travel as plain bytes."""
        if type(item) is np.ndarray and item.dtype.kind in "biuf":
            return np.ndarray, (item.shape, item.dtype.str, bytearray(item.tobytes()))
        return NotImplemented


def send(message: object, stream: IO[bytes]) -> None:
    _Pickler(stream, protocol=5).dump(message)
    stream.flush()

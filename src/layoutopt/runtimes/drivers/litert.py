"""LiteRT, after onnx2tf has converted the model without TensorFlow."""

import re
from importlib import metadata
from typing import Any

import numpy as np
import onnx2tf
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from layoutopt.runtimes.drivers import Arrays, Driver, Inspection, Kernel, printed

_FILE = "model_float32.tflite"
_CAUSE = r"^(?:ERROR:|E0000.*?\]|WARNING:(?= Attempting)) (?!\[|Following)(.+)"


class LiteRt(Driver):
    """On the CPU with XNNPACK, in float32."""

    version = f"{metadata.version('ai-edge-litert')}, onnx2tf {metadata.version('onnx2tf')}"

    def load(self) -> None:
        self.convert()
        self.interpreter = Interpreter(_FILE, num_threads=self.threads or None)
        self.interpreter.allocate_tensors()

    def convert(self) -> None:
        """An NCHW image goes in as NHWC, as TFLite's users feed it. Other inputs stay."""
        kept = [name for name, array in self.feeds.items() if not _is_image(array.shape)]
        onnx2tf.convert(
            self.path,
            output_folder_path=".",
            keep_shape_absolutely_input_names=kept or None,
            tflite_backend="flatbuffer_direct",
            non_verbose=True,
        )
        no_delegate = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.plain = Interpreter(_FILE, experimental_op_resolver_type=no_delegate)
        self.plain.allocate_tensors()
        self.slots, self.results = self.plain.get_input_details(), self.plain.get_output_details()

    def fitted(self, feeds: Arrays) -> list[tuple[int, Any]]:
        """Each input's tensor index, and its array in the converted model's layout and type."""
        arrays = []
        for slot, array in zip(self.slots, feeds.values(), strict=True):
            turned = array.ndim == 4 and tuple(slot["shape"]) != array.shape
            array = np.moveaxis(array, 1, -1) if turned else array.reshape(slot["shape"])
            arrays.append((slot["index"], np.asarray(array, slot["dtype"], order="C")))
        return arrays

    def run(self, feeds: Arrays) -> Any:
        for index, array in self.fitted(feeds):
            self.interpreter.set_tensor(index, array)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(slot["index"]) for slot in self.results]

    def inspect(self) -> Inspection:
        for index, array in self.fitted(self.feeds):
            self.plain.set_tensor(index, array)
        self.plain.invoke()  # settles the sizes that are computed
        tensors, kernels = {each["index"]: each for each in self.plain.get_tensor_details()}, []
        for op in self.plain._get_ops_details():
            result = tensors[op["outputs"][0]]
            size = int(result["shape"].prod()) * np.dtype(result["dtype"]).itemsize
            kernels.append(Kernel(op["op_name"], result["name"], size))
        return Inspection.of(kernels, "TRANSPOSE")


class GpuDelegate(LiteRt):
    """The delegate takes one partition, and leaves the rest of the model to the CPU."""

    def load(self) -> None:
        self.convert()
        self.found = super().inspect()  # first, as the CPU says more clearly why a model fails
        both = HardwareAccelerator.GPU | HardwareAccelerator.CPU
        try:
            self.compiled = CompiledModel.from_file(_FILE, both)
        except RuntimeError as error:  # which names only a line of LiteRT's source
            causes = re.findall(_CAUSE, printed(), re.MULTILINE)
            raise RuntimeError(causes[0] if causes else error) from error
        self.log = printed()

    def run(self, feeds: Arrays) -> Any:
        signature, compiled = self.plain.get_signature_runner(), self.compiled
        (key,), arrays = compiled.get_signature_list(), dict(self.fitted(feeds))
        sources, results = signature.get_input_details(), signature.get_output_details()
        inputs = {name: compiled.create_input_buffer_by_name(key, name) for name in sources}
        outputs = {name: compiled.create_output_buffer_by_name(key, name) for name in results}
        for name, slot in sources.items():
            inputs[name].write(_carried(arrays[slot["index"]]))
        compiled.run_by_name(key, inputs, outputs)
        by_index = {slot["index"]: _read(outputs[name], slot) for name, slot in results.items()}
        return [by_index[slot["index"]] for slot in self.results]

    def inspect(self) -> Inspection:
        found = self.found
        found.partitions = self.log.count("-based API from graph")
        left = re.search(r"remaining (\d+) operations", self.log)
        found.cpu_ops = int(left[1]) if left else 0 if found.partitions else len(found.kernels)
        reasons = re.findall(
            r"^(?!INFO|WARNING|ERROR|VERBOSE)[A-Z\d_]+: .*", self.log, re.MULTILINE
        )
        found.refused = [re.sub(r' "[^"]*"', "", reason) for reason in reasons]
        return found


def _is_image(shape: tuple[int, ...]) -> bool:
    """With equal sizes, the converted model would not show whether the input was turned."""
    return len(shape) == 4 and shape[1] <= 4 and len(set(shape[1:])) > 1


def _carried(array: Any) -> Any:
    """A buffer takes only float32, int32 and int8, so other types travel as their bytes."""
    return array.reshape(-1).view(np.float32 if array.dtype == np.float32 else np.int8)


def _read(buffer: Any, slot: dict[str, Any]) -> Any:
    result = np.empty(slot["shape"], slot["dtype"])
    raw = _carried(result)
    raw[:] = buffer.read(raw.size, raw.dtype.type)
    return result

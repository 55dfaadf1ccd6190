"""The runtimes and compilers that have a driver, and what each can be asked."""

from typing import NamedTuple


class About(NamedTuple):
    driver: str
    """Its module, relative to `drivers`, and the class in that."""
    target: str
    """The one to plan with, unless a built-in target has the runtime's own name."""
    abilities: tuple[str, ...]
    """It can "run" a model, "time" it, "estimate" its traffic, list the "kernels" that it
    executes, or give their "placement" on and off an accelerator."""
    packages: str
    converts: bool = False
    """It needs a copy of the model, in which the inputs have fixed sizes."""
    rounding: float = 0
    """If it computes in float16, the share by which that may move a layer's result."""


_CPU = ("run", "time", "kernels")
_GPU = ("run", "kernels", "placement")  # no time, since the GPU may be a software driver
_NPU = ("estimate", "kernels", "placement")

RUNTIMES = {
    "onnxruntime": About(".ort:OnnxRuntime", "onnxruntime", _CPU, "onnxruntime"),
    "openvino": About(".openvino:OpenVino", "openvino", _CPU, "openvino"),
    "litert": About(".litert:LiteRt", "tflite", _CPU, "'onnx2tf>=2.6'", True),
    "litert-gpu": About(".litert:GpuDelegate", "tflite", _GPU, "'onnx2tf>=2.6'", True, 2**-9),
    "webgpu": About(".webgpu:WebGpu", "webgpu", _GPU, "onnxruntime onnxruntime-ep-webgpu"),
    "mnn": About(".mnn:Mnn", "mnn", _CPU, "mnn"),
    "ncnn": About(".ncnn:Ncnn", "ncnn", _CPU, "ncnn pnnx", True),
    "opencv": About(".opencv:OpenCv", "opencv", _CPU, "opencv-python-headless"),
    "qnn": About(".qnn:Qnn", "qnn", _NPU, "onnx onnxruntime onnxruntime-qnn", True),
    "rknn": About(".rknn:Rknn", "rknn", _NPU, "rknn-toolkit2", True),
    "coreml": About(".coreml:CoreMl", "coreml", ("kernels",), "coremltools 'onnxsim>=0.8'", True),
    "onnx.reference": About(".reference:Reference", "portable", ("run",), "onnx"),
}


def target_for(runtime: str) -> str:
    from layoutopt.target.loader import builtin_names  # which is too slow to load for --help

    return runtime if runtime in builtin_names() else RUNTIMES[runtime].target

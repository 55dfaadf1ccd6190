"""ncnn in float32, after pnnx has converted the model."""

import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from layoutopt.runtimes.drivers import Arrays, Driver, Inspection, Kernel, narrowed

_PNNX = str(metadata.distribution("pnnx").locate_file("pnnx/pnnx"))  # an import would need torch
_NO_BATCH = 233  # ncnn's own marker


class Ncnn(Driver):
    version = ncnn.__version__

    def load(self) -> None:
        shapes = [f"{[*x.shape]}{x.dtype.kind}{8 * x.itemsize}" for x in self.feeds.values()]
        flag = "inputshape=" + ",".join(shapes).replace(" ", "")
        if code := subprocess.call([_PNNX, "model.onnx", flag, "fp16=0"]):
            raise RuntimeError(f"pnnx exited with {code}")
        example = Path("model_ncnn.py").read_text()  # only this says which axis is the batch
        found = re.findall(r"\b(in\d+|out\d+)\.numpy.*?batch_index=(\d+)", example)
        self.batch_axes = {blob: int(axis) for blob, axis in found}
        self.net = ncnn.Net()
        self.net.opt.num_threads = self.threads or ncnn.get_cpu_count()
        self.net.opt.use_fp16_storage = self.net.opt.use_bf16_storage = False
        if self.net.load_param("model.ncnn.param") or self.net.load_model("model.ncnn.bin"):
            raise RuntimeError("it could not load what pnnx wrote")

    def run(self, feeds: Arrays) -> Any:
        return self._extract(feeds, [f"out{index}" for index in range(len(self.outputs))])

    def _extract(self, feeds: Arrays, blobs: list[str]) -> list[Any]:
        extractor, results = self.net.create_extractor(), []
        for index, array in enumerate(map(narrowed, feeds.values())):
            axis = self.batch_axes.get(f"in{index}", _NO_BATCH)
            extractor.input(f"in{index}", ncnn.Mat(array, batch_index=axis).clone())
        for blob in blobs:
            failed, data = extractor.extract(blob)
            if failed:
                raise RuntimeError(f"it could not compute the blob {blob}")
            axis = self.batch_axes.get(blob, 0 if data.n > 1 else _NO_BATCH)
            results.append(np.array(data.numpy(batch_index=axis)))
        return results

    def inspect(self) -> Inspection:
        layers = [line.split() for line in Path("model.ncnn.param").read_text().splitlines()[2:]]
        blobs = [layer[5] for layer in layers if layer[0] == "Permute"]
        sizes = (array.nbytes for array in self._extract(self.feeds, blobs))
        kernels = [
            Kernel(op, name, next(sizes) if op == "Permute" else None) for op, name, *_ in layers
        ]
        return Inspection.of(kernels, "Permute")

"""ncnn in float32, after pnnx has converted the model. Its Transposes are Permute layers."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import ncnn
import numpy as np

from drivers import MODEL, layout_work, narrowed, short_type

GRAPH, WEIGHTS, EXAMPLE = "model.ncnn.param", "model.ncnn.bin", "model_ncnn.py"
NO_BATCH = 233  # ncnn's own marker


def run(feeds, output_names):
    batch_axes = convert(feeds.values())
    network = ncnn.Net()
    network.opt.num_threads = 1
    for option in ("use_fp16_storage", "use_bf16_storage", "lightmode"):  # lightmode frees blobs
        setattr(network.opt, option, False)
    if network.load_param(GRAPH) or network.load_model(WEIGHTS):
        raise RuntimeError("ncnn could not load what pnnx wrote")

    extractor = network.create_extractor()
    for index, array in enumerate(map(narrowed, feeds.values())):
        blob = f"in{index}"
        extractor.input(blob, ncnn.Mat(array, batch_index=batch_axes.get(blob, NO_BATCH)).clone())

    def read(blob):
        failed, data = extractor.extract(blob)
        if failed:
            raise RuntimeError(f"ncnn could not compute the blob {blob}")
        axis = batch_axes.get(blob, 0 if data.n > 1 else NO_BATCH)
        return np.array(data.numpy(batch_index=axis))

    permuted = re.findall(r"^Permute +\S+ +1 1 \S+ (\S+)", Path(GRAPH).read_text(), re.MULTILINE)
    outputs = [read(f"out{index}") for index in range(len(output_names))]
    return outputs, layout_work([read(blob).nbytes for blob in permuted])


def convert(inputs):
    """Runs pnnx, and reads from its example script which axis of each blob is the batch."""
    program = Path(find_spec("pnnx").origin).with_name("pnnx")  # an import would need torch
    shapes = ",".join(f"[{','.join(map(str, x.shape))}]{short_type(x)}" for x in inputs)
    subprocess.run([program, MODEL, f"inputshape={shapes}", "fp16=0"], check=True, timeout=300)
    found = re.findall(r"\b(in\d+|out\d+)\.numpy.*?batch_index=(\d+)", Path(EXAMPLE).read_text())
    return {blob: int(axis) for blob, axis in found}

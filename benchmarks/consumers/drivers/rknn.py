"""Rockchip's compiler, for an rk3588 in float16. Nothing is run.

The figures come from the table of layers that it logs. That gives no cycles to Transposes,
Reshapes and norms, so traffic is the better guide to layout work.
"""

import ctypes
import re
import sys
from itertools import groupby
from pathlib import Path

import torch  # noqa: F401 (the toolkit would import it anew in every job)
from rknn.api import RKNN

from drivers import LOG, MODEL

LAYER = re.compile(
    r"\] \d+\s+(?P<op>\w+)\s+\w+\s+(?P<unit>[CGN]PU)\s.*\s\d+/\d+/(?P<cycles>\d+)\s+(?P<kb>\d+)\s"
)


def run(feeds, output_names):
    toolkit = RKNN(verbose=True)
    toolkit.config(target_platform="rk3588")
    if toolkit.load_onnx(MODEL) or toolkit.build(do_quantization=False):
        raise RuntimeError("the toolkit could not compile the model")
    layers = logged_layers()
    if not layers:
        raise RuntimeError("the toolkit logged no layers")
    return None, {
        "traffic_bytes": 1024 * sum(int(layer["kb"]) for layer in layers),
        "cycles": sum(int(layer["cycles"]) for layer in layers),
        # The toolkit has no partitions, so these are the unbroken runs of layers on the NPU.
        "partitions": [unit for unit, _ in groupby(each["unit"] for each in layers)].count("NPU"),
        "on_cpu": [layer["op"] for layer in layers if layer["unit"] == "CPU"],
    }


def logged_layers():
    sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)  # the table is printed from C
    last_table = Path(LOG).read_text(errors="replace").split("Layer Information Table")[-1]
    rows = LAYER.finditer(last_table.split("Feature Tensor")[0])
    return [row for row in rows if row["op"] not in ("InputOperator", "OutputOperator")]

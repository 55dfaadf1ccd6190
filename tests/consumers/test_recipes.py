"""The recipe for an int8 model gives integer kernels. It needs LAYOUTOPT_CONSUMERS, for onnx2tf."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from layoutopt.cli.main import main
from models import parse, run, signed

TOOLS = Path(os.environ.get("LAYOUTOPT_CONSUMERS", "none")).resolve() / "tflite" / "bin"
RECIPES = Path(__file__).parents[2] / "docs" / "recipes.md"
NET = """(float[n,3,h,w] image) => (float[n,4] y) {
    a = Conv <strides = [2, 2]> (image, first) b = TO_LAST (a) c = Add(b, bias) d = Relu(c)
    e = TO_FIRST (d) f = Conv(e, second) g = GlobalAveragePool(f) y = Flatten(g) }"""
RUN = """
import json, numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
model = Interpreter(
    "net.int8.tflite",
    experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
)
model.allocate_tensors()
(image,), (y,) = model.get_input_details(), model.get_output_details()
scale, zero = image["quantization"]
codes = (np.load("samples.npy") / scale + zero).round().clip(-128, 127)
model.set_tensor(image["index"], codes.astype(np.int8))
model.invoke()
scale, zero = y["quantization"]
result = (model.get_tensor(y["index"]).astype(float) - zero) * scale
print(json.dumps([[op["op_name"] for op in model._get_ops_details()], result.tolist()]))
"""


@pytest.mark.skipif(not any(TOOLS.parent.glob("lib/*/*/ai_edge_quantizer")), reason="needs LiteRT")
def test_an_int8_model_for_tflite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse(NET, 17, first=signed(8, 3, 2, 2), bias=signed(8), second=signed(4, 8, 1, 1))
    onnx.save(model, "net.onnx")
    np.save("samples.npy", samples := np.random.default_rng(0).random((1, 64, 96, 3), np.float32))
    recipes = RECIPES.read_text(encoding="utf-8").split("## TFLite through onnx2tf")[1]
    optimize, convert = map(shlex.split, re.search(r"```sh\n(.*)\n(.*)", recipes).groups())
    quantize = re.search(r"## An int8 model for TFLite.*?```python(.*?)```", recipes, re.DOTALL)[1]
    assert main(optimize[1:]) == 0
    env = {**os.environ, "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(convert, env=env, check=True)
    script = f"import numpy; numpy.random.seed(0){quantize}{RUN}"
    printed = subprocess.check_output(["python", "-c", script], env=env)
    ops, result = json.loads(printed.splitlines()[-1])
    assert ops.count("CONV_2D") == 2
    assert not {"TRANSPOSE", "DEQUANTIZE"} & {*ops}
    (expected,) = run(model, {"image": samples.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(result, expected, atol=0.05 * np.abs(expected).max())

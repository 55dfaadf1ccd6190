"""Small models from ONNX text, for the probes."""

import re

import numpy as np
import onnx
from onnx import numpy_helper

_SHORTHAND = {
    "ToFirst": "Transpose[0,3,1,2]",
    "ToLast": "Transpose[0,2,3,1]",
    "LayerNorm(": "LayerNormalization <axis = -1, epsilon = 1e-5> (",  # RKNN knows no defaults
}


def graph(shape, body, opset=17, **constants):
    """A model from x, of this shape, to y. The lines of `body` may be parted by semicolons.

    ``Transpose[1,0]`` gives a perm. A constant is a tuple for the shape of random floats, a list
    for int64s or floats, or an array. The rank of y is inferred.
    """
    for short, long in _SHORTHAND.items():
        body = body.replace(short, long)
    body = re.sub(r"Transpose(\[.*?\])", r"Transpose <perm = \1>", body).replace(";", "\n")
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : {opset}]>'
        f"probe (float{list(shape)} x) => (float[] y) {{ {body} }}"
    )
    for name, given in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(_array(given), name))
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    del model.graph.value_info[:]
    return model


def _array(given):
    if isinstance(given, tuple):
        return np.random.default_rng(given).uniform(-0.5, 0.5, given).astype(np.float32)
    if isinstance(given, np.ndarray | np.generic):
        return np.asarray(given)
    array = np.array(given)
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64)

"""Small models, a way to run them, and a tensorcom encoder."""

import struct

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def model_of(text, opset=17, ir_version=8, functions="", **weights):
    """A weight is given as an array, or as the shape of a random float32 one."""
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1'
    header = f"<ir_version: {ir_version}, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{header} graph {text} {functions}")
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        array = rng.normal(size=weight).astype("f4") if isinstance(weight, tuple) else weight
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))


def channels_last_model():
    """Two Convs as a converter leaves them, with a Transpose on each side of each."""
    return model_of(
        """(float[n,5,7,3] x) => (float[n,5,7,2] y) {
            a = Transpose<perm=[0,3,1,2]>(x)
            conv = Conv(a, w1)
            b = Transpose<perm=[0,2,3,1]>(conv)
            relu = Relu(b)
            tanh = Tanh(relu)
            c = Transpose<perm=[0,3,1,2]>(tanh)
            d = Conv(c, w2)
            y = Transpose<perm=[0,2,3,1]>(d)
        }""",
        w1=(4, 3, 1, 1),
        w2=(2, 4, 1, 1),
    )


def header(code, shape, label="", order="<", rank=None):
    rank = len(shape) if rank is None else rank
    return struct.pack(f"{order}8s8s{1 + len(shape)}q", code.encode(), label.encode(), rank, *shape)


def multipart(*arrays, labels=(), order="<"):
    frames = []
    for array, label in zip(arrays, [*labels, *[""] * len(arrays)]):
        code = array.dtype.str[1:]
        frames += [header(code, array.shape, label, order), array.astype(order + code).tobytes()]
    return frames


def single(*arrays, labels=(), order="<"):
    chunks = (
        b"~TenBin~" + struct.pack(f"{order}q", len(block)) + block + bytes(-len(block) % 64)
        for block in multipart(*arrays, labels=labels, order=order)
    )
    return [b"".join(chunks)]

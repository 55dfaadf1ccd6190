"""Small models in ONNX text, with seeded weights, and a runner that owes nothing to layoutopt."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def parse(text, opset=18, **weights):
    """Each keyword is an initializer: an array, or the shape of a random float32 one."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> g {text}')
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        array = rng.normal(size=weight).astype(np.float32) if isinstance(weight, tuple) else weight
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def keras_style():
    """Two convolutions between channels-last ends, as tf2onnx writes them."""
    return parse(
        """(float[n,h,w,3] x) => (float[n,h,w,5] y) {
            scaled = Mul(x, gain)
            a = Transpose<perm=[0,3,1,2]>(scaled)
            b = Conv<pads=[1,1,1,1]>(a, w1)
            c = Transpose<perm=[0,2,3,1]>(b)
            d = Softmax<axis=3>(c)
            e = Transpose<perm=[0,3,1,2]>(d)
            f = Conv(e, w2)
            g = Transpose<perm=[0,2,3,1]>(f)
            y = Tanh(g)
        }""",
        gain=(3,),
        w1=(4, 3, 3, 3),
        w2=(5, 4, 1, 1),
    )


def noise(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def run(model, optimizes=False, **feeds):
    options = onnxruntime.SessionOptions()
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]

"""Small models from text, and the comparison that every test of the pass makes."""

import tempfile
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import layoutopt

TO_LAST = "Transpose <perm = [0, 2, 3, 1]>"
TO_FIRST = "Transpose <perm = [0, 3, 1, 2]>"
SIZES = ({"n": 2, "h": 4, "w": 6, "t": 5}, {"n": 3, "h": 10, "w": 8, "t": 7})
MICROSOFT = ', "com.microsoft" : 1'
RUNTIME_VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))

needs_attention = pytest.mark.skipif(
    RUNTIME_VERSION < (1, 23), reason="this onnxruntime does not run opset 23"
)


def integers(*values):
    return np.array(values, np.int64)


def signed(*shape):
    """A weight of both signs, under which a Softmax or a norm shows a wrong axis."""
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype("f")


def codes(*shape, dtype=np.int8):
    return np.random.default_rng(shape).integers(0, 60, shape).astype(dtype)


def parse(text, opset=18, ir_version=8, imports="", **weights):
    """A model from ONNX text. Each weight is an array, or the shape of a random float one."""
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}{imports}]>'
    text = text.replace("TO_LAST", TO_LAST).replace("TO_FIRST", TO_FIRST)
    model = onnx.parser.parse_model(f"{header} model {text}")
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.uniform(0.2, 1, given).astype("f") if isinstance(given, tuple) else given
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def feeds_for(model, sizes):
    rng, feeds = np.random.default_rng(1), {}
    stored = {tensor.name for tensor in model.graph.initializer}
    for info in model.graph.input:
        if info.name not in stored:
            tensor = info.type.tensor_type
            shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            low = -1 if dtype.kind == "f" else 0
            feeds[info.name] = np.asarray(rng.uniform(low, 2, shape)).astype(dtype)
    return feeds


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def optimized(model, sizes=SIZES, tolerance=1e-4, **keywords):
    """The result of `optimize`, shown to be valid, equal to `model` and a fixed point."""
    result = layoutopt.optimize(model, **keywords)
    onnx.checker.check_model(result.model)
    for each in sizes:
        feeds = feeds_for(model, each)
        for want, got in zip(run(model, feeds), run(result.model, feeds), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
    assert layoutopt.optimize(result.model, **keywords).model == result.model
    assert result.report.after.transposes == layoutopt.count_transposes(result.model)
    return result


def left(model, **keywords):
    return optimized(model, **keywords).report.after.transposes


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def kernels(model):
    """The ops that onnxruntime runs for a model, after its own fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/fused.onnx"
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        return ops(onnx.load(options.optimized_model_filepath, load_external_data=False))


def tensors(model, sizes=SIZES[0]):
    """Every tensor that a node of the main graph writes, by name, as onnxruntime computes it."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [name for node in model.graph.node for name in node.output if name]
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return dict(zip(names, run(exposed, feeds_for(model, sizes)), strict=True))


def attribute(model, op, name):
    """That of the only node of this type; None if it is not set."""
    (node,) = (node for node in model.graph.node if node.op_type == op)
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), None)


def target_file(folder, text, name="npu"):
    path = folder / f"{name}.toml"
    path.write_text(text, encoding="utf-8")
    return path

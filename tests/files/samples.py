"""Small models with weights in every place that one can be, and ways to store and run them."""

from copy import deepcopy

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from layoutopt.files.load import load
from layoutopt.files.save import save
from layoutopt.files.stubs import tensor_of
from layoutopt.files.weights import PermutedWeight, StoredWeight

NCHW, NHWC = [2, 5, 12, 13], [2, 12, 13, 5]
PLACES = ("initializer", "constant", "subgraph", "function")


def info(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model_of(nodes, inputs, outputs, initializers=(), functions=(), opset=18):
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid("local", 1)] * len(functions)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=9)


def sandwich(place="initializer", seed=0):
    """Two Transposes that go once `w` is permuted, then a weight `v` that stays as it is."""
    rng = np.random.default_rng(seed)
    w = numpy_helper.from_array(rng.standard_normal(NHWC, np.float32), "w")
    v = numpy_helper.from_array(rng.standard_normal(NCHW, np.float32), "v")
    nodes = [
        helper.make_node("Transpose", ["x"], ["a"], "to_last", perm=[0, 2, 3, 1]),
        helper.make_node("Add", ["a", "w"], ["b"], "add"),
        helper.make_node("Transpose", ["b"], ["c"], "to_first", perm=[0, 3, 1, 2]),
        helper.make_node("Mul", ["c", "v"], ["y"], "mul"),
    ]
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in (w, v)]
    x, y, z = (info(name, NCHW) for name in "xyz")
    if place == "initializer":
        return model_of(nodes, [x], [y], [w, v])
    if place == "constant":
        return model_of(constants + nodes, [x], [y])
    if place == "function":
        opsets = [helper.make_opsetid("", 18)]
        function = helper.make_function("local", "F", ["x"], ["y"], constants + nodes, opsets)
        call = helper.make_node("F", ["x"], ["y"], domain="local")
        return model_of([call], [x], [y], functions=[function])
    taken = helper.make_graph(nodes, "then", [], [y], [w, v])
    other = helper.make_graph(
        [helper.make_node("Neg", ["x"], ["n"])], "else", [], [info("n", NCHW)]
    )
    branch = helper.make_node("If", ["go"], ["z"], then_branch=taken, else_branch=other)
    return model_of([branch], [x], [z], [numpy_helper.from_array(np.array(True), "go")])


def store(model, path, location=None):
    """Saves a copy of `model`, with its large tensors in the data file `location` if given."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    external = {"save_as_external_data": True, "convert_attribute": True, "location": location}
    onnx.save(copy, path, **external if location else {})
    return path


def copy_model(source, target):
    return save(load(source, lazy=True), target)


def with_first_weight_flipped(source):
    """A draft of a model file in which the first initializer has other bytes."""
    draft = load(source, lazy=True)
    first = draft.proto.graph.initializer[0]
    old = StoredWeight(deepcopy(first), draft.folder)
    flipped = PermutedWeight(old, (2, int(np.prod(old.shape)) // 2), (1, 0), old.shape)
    first.CopyFrom(tensor_of(flipped, first.name, draft.folder))
    return draft


def run(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    shape = session.get_inputs()[0].shape
    return session.run(None, {"x": np.random.default_rng(9).standard_normal(shape, np.float32)})[0]


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

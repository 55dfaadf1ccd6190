"""Runs a model as written, and gives back every tensor of its main graph."""

import math
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from .case import bodies

onnxruntime.set_default_logger_severity(4)

_NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2", "seq(", "optional(")


class CannotRun(Exception):
    """The runtime refused the model or its inputs."""


class Flatten(OpRun):
    """onnx's own evaluator asks numpy for ``(0, -1)``, and so fails on an empty batch."""

    def _run(self, x, axis=1):
        return (x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),)


def _session(model, optimizer, merges_grids):
    options = onnxruntime.SessionOptions()
    if not optimizer:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not merges_grids:
        options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    serialized = model.SerializeToString()
    return onnxruntime.InferenceSession(
        serialized, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


@cache
def broadcasts_empty_products():
    """Older releases of onnxruntime refuse a MatMul that broadcasts against an empty batch."""
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[1,2,3,4] a, float[0,1,4,5] b) => (float[0,2,3,5] y) {y = MatMul(a, b)}"""
    feeds = {"a": np.ones((1, 2, 3, 4), "f"), "b": np.ones((0, 1, 4, 5), "f")}
    try:
        Runner(onnx.parser.parse_model(text)).run(feeds)
    except CannotRun:
        return False
    return True


@cache
def newest_opset():
    """The newest opset that both onnx and onnxruntime know."""
    text = '<ir_version: 8, opset_import: ["": %d]> g (float[1] x) => (float[1] y) {y = Abs(x)}'
    for opset in range(onnx.defs.onnx_opset_version(), 7, -1):
        try:
            Runner(onnx.parser.parse_model(text % opset), in_onnxruntime=True)
            return opset
        except CannotRun:
            continue
    raise CannotRun("onnxruntime runs no opset")


@cache
def _kernels():
    kernels = defaultdict(list)
    for kernel in get_all_opkernel_def():
        kernels[kernel.domain, kernel.op_name].append(kernel)
    return kernels


@cache
def kernel_types(op, opset):
    """The types, as ``tensor(float)``, in onnxruntime's kernels for a standard op, if any."""
    version = onnx.defs.get_schema(op, opset).since_version
    types = {
        name
        for kernel in _kernels()["", op]
        if kernel.version_range[0] <= version <= kernel.version_range[1]
        for names in kernel.type_constraints.values()
        for name in names
    }
    return types | {"tensor(float16)"} if "tensor(float)" in types else types


def _spell_out(scope):
    """GemmFastGelu has no kernel for a CPU, so it runs as the two ops that define it."""
    for index, node in reversed(list(enumerate(scope.node))):
        for body in bodies(node):
            _spell_out(body)
        if node.op_type == "GemmFastGelu":
            product = onnx.helper.make_node("MatMul", node.input[:2], [f"{node.output[0]} product"])
            node.op_type, node.input[:2] = "FastGelu", product.output
            scope.node.insert(index, product)


class Runner:
    """onnxruntime, or onnx's own evaluator for an opset beyond it.

    With `optimizer`, it is a default session, and gives only the model's own outputs. Such a
    session merges two quantizers in a row into one with a new scale, unless `merges_grids` is off.
    """

    def __init__(self, model, in_onnxruntime=False, optimizer=False, merges_grids=True):
        exposed = onnx.ModelProto()
        exposed.CopyFrom(model)
        listed = {"", *(info.name for info in model.graph.output)}
        for node in () if optimizer else model.graph.node:
            for name in node.output:
                if name not in listed:
                    exposed.graph.output.add(name=name)
        for scope in (exposed.graph, *exposed.functions):
            _spell_out(scope)
        try:
            if in_onnxruntime or model.opset_import[0].version <= newest_opset():
                self._runtime = _session(exposed, optimizer, merges_grids)
                self._names = [
                    output.name
                    for output in self._runtime.get_outputs()
                    if not any(word in output.type for word in _NOT_IN_NUMPY)
                ]
            else:
                self._runtime = ReferenceEvaluator(exposed, new_ops=[Flatten])
                self._names = self._runtime.output_names
        except Exception as error:  # the runtimes have no common error class
            raise CannotRun(str(error)) from error

    def run(self, feeds):
        try:
            with np.errstate(all="ignore"):
                arrays = self._runtime.run(self._names, feeds)
        except Exception as error:
            raise CannotRun(str(error)) from error
        return {**feeds, **dict(zip(self._names, map(np.asarray, arrays)))}

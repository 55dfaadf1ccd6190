"""The standard's own operator tests, wrapped in Transposes. None may come out wrong."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import layoutopt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the cases hold NaN and inf


class Wrapped(NamedTuple):
    """An operator test whose tensors of the highest rank enter and leave transposed."""

    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list
    rtol: float
    atol: float


def wrap(case, constant_arguments):
    """None if the case has no matrix, or holds anything but tensors.

    With `constant_arguments`, the inputs of lower rank become initializers, as in real models.
    """
    inputs, outputs = (list(map(as_array, values)) for values in case.data_sets[0])
    if not all(isinstance(array, np.ndarray) for array in inputs + outputs):
        return None
    rank = max(array.ndim for array in inputs + outputs)
    if rank < 2 or (constant_arguments and all(array.ndim == rank for array in inputs)):
        return None
    inward, outward = [*range(1, rank), 0], [rank - 1, *range(rank - 1)]
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, feeds = model.graph, {}
    for info, array in zip(list(graph.input), inputs):
        if array.ndim == rank:
            inner = transpose_declaration(info, outward)
            graph.node.insert(0, helper.make_node("Transpose", [info.name], [inner], perm=inward))
            feeds[info.name] = array.transpose(outward).copy()
        elif constant_arguments:
            graph.initializer.append(numpy_helper.from_array(array, info.name))
            graph.input.remove(info)
            model.ir_version = max(model.ir_version, 4)
        else:
            feeds[info.name] = array
    for index, info in enumerate(graph.output):
        if outputs[index].ndim == rank:
            inner = transpose_declaration(info, outward)
            graph.node.append(helper.make_node("Transpose", [inner], [info.name], perm=outward))
            outputs[index] = outputs[index].transpose(outward)
    return Wrapped(case.name, model, feeds, outputs, case.rtol, case.atol)


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def transpose_declaration(info, perm):
    """Renames a graph input or output and permutes its dims. Returns its old name."""
    name, shape = info.name, info.type.tensor_type.shape
    info.name = f"{name}_wrapped"
    if len(shape.dim) == len(perm):
        shape.CopyFrom(onnx.TensorShapeProto(dim=[shape.dim[axis] for axis in perm]))
    return name


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def fault(run, case, model):
    """Why `model` fails the case in one runtime; None if it passes."""
    try:
        for actual, expected in zip(run(model, case.feeds), case.expected, strict=True):
            assert actual.shape == expected.shape
            if expected.dtype.kind in "OUbiu":
                np.testing.assert_array_equal(actual, expected)
            else:
                assert actual.dtype == expected.dtype
                wide = partial(np.asarray, dtype=np.complex128)
                np.testing.assert_allclose(wide(actual), wide(expected), case.rtol, case.atol)
    except Exception as error:  # the runtimes have no common error class
        return f"{type(error).__name__}: {error}"
    return None


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def optimize_all(cases, constant_arguments, **keywords):
    """The fault of each case that comes out wrong, and the Transposes left in each that
    onnxruntime can run."""
    faults, left = {}, {}
    for case in filter(None, (wrap(case, constant_arguments) for case in cases)):
        result = layoutopt.optimize(case.model, **keywords)
        changed = result.model != case.model
        if constant_arguments and not changed:
            continue
        if fault(run_onnxruntime, case, case.model) is None:
            run, left[case.name] = run_onnxruntime, result.report.after.transposes
        elif changed and fault(run_reference, case, case.model) is None:
            run = run_reference
        else:
            continue
        if changed and (found := fault(run, case, result.model)):
            faults[case.name] = found
    return faults, left


def test_none_is_wrong_and_two_in_five_lose_every_transpose(cases):
    faults, left = optimize_all(cases, constant_arguments=False)
    assert not faults
    assert len(left) > 500
    assert list(left.values()).count(0) >= 0.4 * len(left)


def test_none_is_wrong_with_constant_arguments_and_rewritten_ops(cases):
    plain = [case for case in cases if "_expanded" not in case.name]
    faults, left = optimize_all(plain, constant_arguments=True, rewrite_ops=True)
    assert not faults
    assert len(left) > 100

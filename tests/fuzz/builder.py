"""Builds a random graph node by node, knowing each tensor's shape in every trial."""

import copy
import itertools
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto as Types
from onnx import helper, numpy_helper

from .runtime import kernel_types, newest_opset

FLOATS = (Types.FLOAT, Types.FLOAT16, Types.DOUBLE)
INTEGERS = (Types.INT32, Types.INT64, Types.INT8, Types.UINT8)
DTYPES = (*FLOATS, *INTEGERS, Types.BOOL, Types.STRING)
_MAX_ELEMENTS, _MAX_RANK = 40_000, 7

_MOVES = """CenterCropPad Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand
Flatten Gather GatherElements Identity Pad Reshape Slice SpaceToDepth Split Squeeze Tile Transpose
Trilu Unsqueeze Where Abs Neg Relu Max Min MaxPool ReduceMax ReduceMin"""
_ROUNDS_ALIKE = "Add Cast CastLike Ceil Clip DequantizeLinear Floor Mul Round Sign Sub"
_JUMPS = """ArgMax ArgMin BitCast Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual
Hardmax Less LessOrEqual LpNormalization MeanVarianceNormalization Mod QuantizeLinear Round Shrink
Sign ThresholdedRelu TopK DynamicQuantizeMatMul NonZero"""
UNOFFICIAL = ("SimplifiedLayerNormalization",)
"""onnxruntime has these in the standard domain, and the standard does not."""
MOVES, ROUNDS_ALIKE, JUMPS = (frozenset(ops.split()) for ops in (_MOVES, _ROUNDS_ALIKE, _JUMPS))


class Unfit(Exception):
    """What was drawn does not fit the tensor or the opset at hand. Draw something else."""


def require(condition):
    if not condition:
        raise Unfit


def at(dim, trial):
    """A dim is an int, or a tuple with its size in each trial."""
    return dim if isinstance(dim, int) else dim[trial]


def as_dim(sizes):
    sizes = tuple(sizes)
    return sizes if len(set(sizes)) > 1 else sizes[0]


def each(function, *dims):
    """A function of dims, trial by trial."""
    count = max((len(dim) for dim in dims if not isinstance(dim, int)), default=1)
    return as_dim(function(*(at(dim, trial) for dim in dims)) for trial in range(count))


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: int
    shape: tuple
    home: tuple
    """A key for each axis. Sorting the axes by it is likely to cancel an earlier Transpose."""
    noisy: bool = False
    """Its last digits may depend on the layout, so no op that jumps may read it."""
    values: tuple = ()
    """Its contents in each trial, if shape inference may need them."""

    @property
    def rank(self):
        return len(self.shape)

    def shape_at(self, trial):
        return [at(dim, trial) for dim in self.shape]


@cache
def schema_of(op, opset):
    """None if the opset lacks the op."""
    try:
        schema = onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None
    return None if schema.deprecated else schema


@cache
def input_types(op, opset, index=0):
    """The element types that the standard allows for an input, and that onnxruntime runs."""
    schema = schema_of(op, opset)
    require(schema)
    allowed = set(schema.inputs[index].types)
    if opset <= newest_opset() and (kernels := kernel_types(op, opset)):
        allowed &= kernels
    return [t for t in DTYPES if f"tensor({Types.DataType.Name(t).lower()})" in allowed]


class Builder:
    """One scope. A body's builder shares all but its nodes and tensors with the main graph's."""

    def __init__(self, rng, opset, ir_version, trials):
        self.rng, self.opset, self.ir_version, self.trials = rng, opset, ir_version, range(trials)
        self.root, self.depth, self.in_function = self, 0, False
        self.graph, self.tensors = onnx.GraphProto(name="fuzz"), []
        self.loose = []
        """Tensors to make outputs of this scope, besides the last."""
        self.failed = set()
        """The trials at whose sizes the graph is not valid."""
        self.fed, self.values, self.functions, self.keywords = [], {}, [], {}
        self.invited = []
        """The kinds of rewrite that the graph was written for."""
        self._numbers = itertools.count()

    def body(self):
        inner = copy.copy(self)
        inner.graph, inner.depth = onnx.GraphProto(name=self.name("body")), self.depth + 1
        inner.tensors, inner.loose = list(self.tensors), []
        return inner

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        require(options)
        return self.rng.choice(options)

    def name(self, hint):
        return f"{hint}{next(self._numbers)}"

    def attempt(self, step, *arguments):
        """The step's result, or None with all undone if it does not fit."""
        lists = (self.graph.node, self.tensors, self.loose, self.invited)
        lengths, failed = list(map(len, lists)), set(self.failed)
        try:
            return step(self, *arguments)
        except Unfit:
            for entries, length in zip(lists, lengths):
                del entries[length:]
            self.failed.intersection_update(failed)
            return None

    def give_up(self, trial):
        """Notes that the graph is not valid at one trial's sizes. The first cannot be spared."""
        require(trial)
        self.failed.add(trial)

    def avoid_empty(self, *tensors):
        for trial in self.trials:
            if any(0 in tensor.shape_at(trial) for tensor in tensors):
                self.give_up(trial)

    def declare(self, tensor, exact=True):
        dims = [dim if exact and isinstance(dim, int) else None for dim in tensor.shape]
        return helper.make_tensor_value_info(tensor.name, tensor.dtype, dims)

    def input(self, dtype, shape, contents=None):
        """A new input of the main graph, which is fed noise unless `contents` are given."""
        tensor = Tensor(self.name("x"), dtype, tuple(shape), tuple(range(len(shape))))
        self.fed.append(tensor)
        if contents is None:
            return tensor
        self.values[tensor.name] = contents.tolist()
        return replace(tensor, values=(contents,) * len(self.trials))

    def constant(self, array, dtype=None, name=None):
        array = np.array(array, dtype and helper.tensor_dtype_to_np_dtype(dtype))
        proto = numpy_helper.from_array(array, name or self.name("c"))
        old_node = self.opset < 9 and proto.data_type not in FLOATS
        can_initialize = not self.in_function and (self.ir_version > 3 or self.root is self)
        if old_node and not can_initialize:
            self.root.graph.initializer.append(proto)
        elif can_initialize and (old_node or self.chance(0.85)):
            self.graph.initializer.append(proto)
        else:
            self.graph.node.append(helper.make_node("Constant", [], [proto.name], value=proto))
        values = (array,) * len(self.trials) if array.size <= 64 else ()
        home = tuple(range(array.ndim))
        return Tensor(proto.name, proto.data_type, array.shape, home, values=values)

    def op(self, op, *inputs, like=None, **attributes):
        """Adds a node with one output. `like` is a tensor of that output's type and shape."""
        return self.node(op, inputs, attributes, like=like and [like])[0]

    def node(self, op, inputs, attributes, count=1, like=None):
        """Adds a node and returns its outputs. An input or attribute of None is left out."""
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        given = [tensor for tensor in inputs if tensor]
        noisy = any(tensor.noisy for tensor in given)
        domain, _, op = op.rpartition(".")
        require(domain or op in UNOFFICIAL or schema_of(op, self.opset))
        require(not (noisy and op in JUMPS))
        names = [self.name(op.lower()) for _ in range(len(like) if like else count)]
        proto = helper.make_node(
            op, [t.name if t else "" for t in inputs], names, domain=domain or None, **attributes
        )
        types = [(t.dtype, t.shape) for t in like] if like else self._infer(proto, given)
        outputs = []
        for name, (dtype, shape) in zip(names, types):
            tensor = Tensor(name, dtype, shape, _inherited_home(shape, given))
            largest = max(np.prod(tensor.shape_at(trial)) for trial in self.trials)
            require(largest <= _MAX_ELEMENTS and tensor.rank <= _MAX_RANK)
            require(dtype in FLOATS or not noisy)
            # onnxruntime skips the rounding between two half-precision nodes that are adjacent.
            exact = op in MOVES or (op in ROUNDS_ALIKE and dtype != Types.FLOAT16)
            outputs.append(replace(tensor, noisy=noisy or (dtype in FLOATS and not exact)))
        self.graph.node.append(proto)
        self.tensors += outputs
        return outputs

    def _infer(self, proto, inputs):
        schema, found = schema_of(proto.op_type, self.opset), []
        imports = [helper.make_opsetid("", self.opset)]
        for trial in self.trials:
            types = {
                t.name: helper.make_tensor_type_proto(t.dtype, t.shape_at(trial)) for t in inputs
            }
            data = {t.name: numpy_helper.from_array(t.values[trial]) for t in inputs if t.values}
            try:
                inferred = onnx.shape_inference.infer_node_outputs(
                    schema, proto, {"": onnx.TypeProto(), **types}, data, opset_imports=imports
                )
                found.append([_concrete(inferred.get(name)) for name in proto.output])
                require(all(len(a[1]) == len(b[1]) for a, b in zip(found[0], found[-1])))
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, Unfit):
                self.give_up(trial)
                found[trial:] = [found[0]]
        return [
            (trials[0][0], tuple(map(as_dim, zip(*(shape for _, shape in trials)))))
            for trials in zip(*found)
        ]


def _concrete(inferred):
    require(inferred and inferred.tensor_type.HasField("shape"))
    dims = inferred.tensor_type.shape.dim
    require(all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims))
    return inferred.tensor_type.elem_type, [dim.dim_value for dim in dims]


def _inherited_home(shape, inputs):
    """The keys of the main input, matched up by size if the rank has changed."""
    for tensor in inputs:
        if tensor.rank == len(shape):
            return tensor.home
    left, home = list(zip(inputs[0].shape, inputs[0].home)) if inputs else [], []
    for dim in shape:
        index = next((i for i, (size, _) in enumerate(left) if size == dim), None)
        if index is None:
            home.append(left[0][1] if left else max(home[-1:], default=0))
        else:
            home.append(left[index][1])
            del left[: index + 1]
    return tuple(home)

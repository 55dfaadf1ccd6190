"""If, Loop, Scan and functions round other steps. `inner` adds those steps to a tensor."""

from dataclasses import replace

from onnx import AttributeProto, GraphProto, helper
from onnx import TensorProto as Types

from .builder import FLOATS, Tensor, each, require, schema_of
from .case import bodies, prune, reads
from .operands import any_axis, argument, go_home, operand, permutation, sizes, transpose, with_dim
from .runtime import newest_opset

DOMAIN = "local"
_MAX_DEPTH = 2
_KEEP_SIZES = {"CumSum", "Constant", "Identity", "Relu", "Softmax", "Transpose"}


def _open(b):
    require(b.depth < _MAX_DEPTH)
    return b.body()


def _formal(body, like):
    """An input of a body. It may be the noisy result of an earlier trip."""
    tensor = replace(like, name=body.name("in"), noisy=like.dtype in FLOATS, values=())
    body.graph.input.append(body.declare(tensor, exact=body.chance(0.7)))
    body.tensors.append(tensor)
    return tensor


def _close(body, results, may_pass=False):
    """With `may_pass`, an input can be an output with no Identity between."""
    for tensor in results:
        written = any(tensor.name in node.output for node in body.graph.node)
        passed = may_pass and any(tensor.name == info.name for info in body.graph.input)
        if not (written or passed) or any(tensor.name == info.name for info in body.graph.output):
            tensor = body.op("Identity", tensor)
        body.graph.output.append(body.declare(tensor, exact=body.chance(0.7)))
    prune(body.graph)
    return body.graph


def _work(body, x, inner):
    if body.chance(0.5):
        x = transpose(body, x, permutation(body, x.rank))
    y = inner(body, x)
    return go_home(body, y) if body.chance(0.5) else y


def _same_type(body, y, x):
    """`y` if it can stand for `x`, perhaps after a Transpose."""
    if y.rank == x.rank and sorted(y.home) == sorted(x.home) and y.shape != x.shape:
        left = list(y.home)
        perm = []
        for key in x.home:
            perm.append(left.index(key))
            left[perm[-1]] = None
        y = transpose(body, y, perm)
    return y if (y.dtype, y.shape) == (x.dtype, x.shape) else None


def _results(b, op, inputs, attributes, like):
    outputs = b.node(op, [t and replace(t, noisy=False) for t in inputs], attributes, like=like)
    outputs = [replace(y, home=t.home, noisy=t.dtype in FLOATS) for y, t in zip(outputs, like)]
    b.rng.shuffle(outputs)
    b.loose += outputs[1:]
    return outputs[0]


def _after_impossible_step(body, z, x):
    """`z`, by way of a step that may fail. Nothing may be concluded from it outside."""
    axis = body.pick(*(axis for axis, dim in enumerate(x.shape) if not isinstance(dim, int)))
    require(body.opset >= 13 and z.dtype == x.dtype == Types.FLOAT)
    if body.chance(0.4):
        like = replace(x, shape=x.shape[:axis] + x.shape[axis + 1 :])
        step = body.op("Squeeze", x, body.constant([axis]), like=like)
    else:
        pads = [-4 * (place == axis) for place in range(2 * x.rank)]
        step = body.op("Pad", x, body.constant(pads), like=x)
        length = sizes(body.root, [x.shape[axis]], x) if body.depth == 1 else None
        if length and not body.in_function:
            excess = body.root.op("Sub", length, body.root.constant([4]))
            body.root.loose.append(body.root.op("Max", excess, body.root.constant([0])))
    return body.op("Add", z, body.op("ReduceSum", step, keepdims=0))


def branch(b, x, inner):
    """From opset 11, the branch that is not taken may give another shape."""
    taken, other = _open(b), _open(b)
    y, z = _work(taken, x, inner), _work(other, x, inner)
    if (z.dtype, z.rank) != (y.dtype, y.rank) or b.opset < 11 or b.chance(0.5):
        z = _same_type(other, z, y) or operand(other, y.dtype, y.shape, y.home)
    if b.chance(0.3):
        z = other.attempt(_after_impossible_step, z, x) or z
    truth, count = b.chance(0.5), b.pick(1, 1, 2)
    graphs = [_close(taken, [y] * count), _close(other, [z] * count)][:: 1 if truth else -1]
    attributes = dict(zip(("then_branch", "else_branch"), graphs))
    return _results(b, "If", [argument(b, truth, Types.BOOL)], attributes, [y] * count)


def _counters(body):
    """Declares a Loop body's trip number and condition, and returns the latter."""
    _formal(body, Tensor("", Types.INT64, (), ()))
    return _formal(body, Tensor("", Types.BOOL, (), ()))


def _stacked(y, axis, length):
    shape, home = (*y.shape[:axis], length, *y.shape[axis:]), (*y.home[:axis], -1, *y.home[axis:])
    return replace(y, shape=shape, home=home)


def loop(b, x, inner):
    """Its body reads the state or a capture. It may pass a second state on unchanged."""
    body, trips = _open(b), b.pick(1, 2, 2, 3)
    going = _counters(body)
    initial = [x, *([operand(b, x.dtype, x.shape, x.home)] if b.chance(0.3) else [])]
    states = [_formal(body, tensor) for tensor in initial]
    y = _work(body, b.pick(*states, states[0], x), inner)
    carried = _same_type(body, y, x)
    results = [carried or states[0], *states[1:]][:: b.pick(1, 1, -1)]
    scanned = [y] if not carried or b.chance(0.3) else []
    require(y.dtype != Types.STRING)  # onnxruntime empties a string that two trips scan out
    like = [*initial, *(_stacked(tensor, 0, trips) for tensor in scanned)]
    if not scanned and b.chance(0.15):
        trips = 0
    elif b.chance(0.15) and all(isinstance(dim, int) for dim in y.shape):
        trips, like = 0, [*initial, *(_stacked(tensor, 0, 0) for tensor in scanned)]
    inputs = [argument(b, trips), b.constant(True), *initial]
    graph = _close(body, [going, *results, *scanned], may_pass=b.chance(0.3))
    if scanned and not trips and b.chance(0.7):  # unless it is declared, the runtime makes it up
        graph.output[-1].type.CopyFrom(body.declare(y).type)
    return _results(b, "Loop", inputs, {"body": graph}, like)


def turning_loop(b, x, inner):
    """Its state comes back transposed, so its shape differs from trip to trip."""
    body, perm, like = _open(b), permutation(b, x.rank), x
    going = _counters(body)
    state = _formal(body, x)
    graph = _close(body, [going, transpose(body, body.op("Identity", state), perm)])
    for info in (graph.input[-1], graph.output[-1]):
        for dim in info.type.tensor_type.shape.dim:
            dim.Clear()
    for _ in range(trips := b.pick(1, 2, 3)):
        like = replace(x, shape=tuple(like.shape[axis] for axis in perm))
    return _results(b, "Loop", [argument(b, trips), b.constant(True), x], {"body": graph}, [like])


def growing_loop(b, x, inner):
    """Its state doubles along one axis on every trip."""
    body, axis, perm = _open(b), any_axis(b, x.rank), permutation(b, x.rank)
    going = _counters(body)
    y = transpose(body, _formal(body, x), perm)
    y = body.op("Concat", y, y, axis=perm.index(axis))
    graph = _close(body, [going, transpose(body, y, list(map(perm.index, range(x.rank))))])
    for info in (graph.input[-1], graph.output[-1]):
        info.type.tensor_type.shape.dim[axis].Clear()
    like = replace(x, shape=with_dim(x.shape, axis, each(lambda size: size * 4, x.shape[axis])))
    return _results(b, "Loop", [argument(b, 2), b.constant(True), x], {"body": graph}, [like])


def scan(b, x, inner):
    require(b.opset >= 9 and x.rank > 1)
    body, axis = _open(b), b.pick(0, 0, any_axis(b, x.rank))
    b.avoid_empty(x)
    shape, home = (each[:axis] + each[axis + 1 :] for each in (x.shape, x.home))
    initial = [operand(b, x.dtype, shape, home)] if b.chance(0.5) else []
    states = [_formal(body, tensor) for tensor in initial]
    y = _work(body, _formal(body, replace(x, shape=shape, home=home)), inner)
    results = [_same_type(body, y, state) or state for state in states]
    stacking = b.pick(0, 0, b.rng.randint(0, y.rank))
    attributes = {
        "body": _close(body, [*results, y]),
        "num_scan_inputs": 1,
        "scan_input_axes": [axis] if axis else None,
        "scan_output_axes": [stacking] if stacking else None,
        "scan_input_directions": b.pick(None, [1]),
    }
    like = [*initial, _stacked(y, stacking, x.shape[axis])]
    return _results(b, "Scan", [*initial, x], attributes, like)


def _left_to_caller(b, graph):
    """Turns one axis or perm into a reference, and returns what a caller must set it to."""
    names = ("axis", "axes", "perm")
    attributes = [each for node in graph.node for each in node.attribute if each.name in names]
    if not attributes:
        return {}
    attribute = b.pick(*attributes)
    setting = helper.get_attribute_value(attribute)
    attribute.CopyFrom(
        AttributeProto(name=attribute.name, type=attribute.type, ref_attr_name="set")
    )
    return {"set": setting}


def _equivalent_opset(b, graph):
    """At times another opset than the model's, at which every op of a function is the same."""
    ops = {node.op_type for node in graph.node if not node.domain}

    def versions(opset):
        return [(schema := schema_of(op, opset)) and schema.since_version for op in ops]

    others = [each for each in range(9, newest_opset() + 1) if versions(each) == versions(b.opset)]
    flat = not any(map(bodies, graph.node))
    return b.pick(*others) if others and flat and b.chance(0.25) else b.opset


def call(b, x, inner):
    """A function, called once or twice. Whatever its steps read from outside is a parameter."""
    require(b.ir_version >= 8 and b.opset >= 9)
    body = _open(b)
    body.in_function = True
    formal = _formal(body, x)
    y = _work(body, formal, inner)
    graph = _close(body, [y])
    known = {tensor.name: tensor for tensor in (*b.tensors, *b.fed)}
    outer = list(
        dict.fromkeys(name for node in graph.node for name in reads(node) if name in known)
    )
    name, imports = b.name("Function"), opset_imports(_equivalent_opset(b, graph))
    parameters, results = [formal.name, *outer], [graph.output[0].name]
    given = _left_to_caller(b, graph) if b.chance(0.3) else {}
    b.functions.append(
        helper.make_function(DOMAIN, name, parameters, results, graph.node, imports, list(given))
    )
    others = [known[each] for each in outer]
    if b.chance(0.4):
        shape, like = x.shape, y
        any_size = {node.op_type for node in graph.node} <= _KEEP_SIZES
        if any_size and sorted(set(x.home)) == sorted(y.home) and len(set(x.home)) == x.rank > 0:
            shape = with_dim(shape, axis := any_axis(b, x.rank), b.pick(1, 5))
            like = replace(y, shape=with_dim(y.shape, y.home.index(x.home[axis]), shape[axis]))
        second = operand(b, x.dtype, shape, x.home)
        b.loose.append(_results(b, f"{DOMAIN}.{name}", [second, *others], given, [like]))
    return _results(b, f"{DOMAIN}.{name}", [x, *others], given, [y])


def reuse_names(model):
    """Gives the tensors of sibling bodies, and those of functions, the same names."""
    outer = [name for node in model.graph.node for name in node.output if name]
    for function in model.functions:
        local = [*function.input, *(name for node in function.node for name in node.output if name)]
        spare = [name for name in outer if name not in local]
        names = dict(zip(local, spare))
        _rename(function, names)
        for listed in (function.input, function.output):
            listed[:] = [names.get(name, name) for name in listed]
    for node in model.graph.node:
        for body in bodies(node):
            local = [name for inner in body.node for name in inner.output if name]
            _rename(body, {name: f"local{index}" for index, name in enumerate(local)})


def _rename(scope, names):
    for node in scope.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
        for body in bodies(node):
            _rename(body, names)
    for info in scope.output if isinstance(scope, GraphProto) else ():
        info.name = names.get(info.name, info.name)


def opset_imports(opset):
    versions = {"": opset, "com.microsoft": 1, DOMAIN: 1}
    return [helper.make_opsetid(domain, version) for domain, version in versions.items()]


SCOPES = (branch, branch, loop, loop, turning_loop, growing_loop, scan, call, call)

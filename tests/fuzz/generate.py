"""From a seed to a case: one op under test, between Transposes that can cancel, among others."""

import random
from functools import cache, partial

import onnx
from onnx import TensorProto as Types
from onnx import helper

from . import attention_ops, axis_ops, fused_ops, phrases  # noqa: F401  (they fill GENERATORS)
from .builder import DTYPES, UNOFFICIAL, Builder, as_dim, schema_of
from .case import Case, all_nodes, prune_model, retain
from .generators import GENERATORS, PHRASES
from .keywords import draw_keywords
from .operands import away, fed, go_home, permutation, transpose, weight
from .runtime import broadcasts_empty_products, newest_opset
from .scopes import SCOPES, opset_imports, reuse_names
from .views import MOVES, VIEWS, merged, split, transposed

_COMMON = ["Add", "Concat", "Conv", "Gemm", "MatMul", "MatMul", "Relu", "Slice", "Split"] * 2
_ATTEMPTS = 400


@cache
def opsets_of(op):
    """The opsets that have `op`: those that onnxruntime runs, or else the newer ones."""
    known = range(7, onnx.defs.onnx_opset_version() + 1)
    if op in PHRASES:
        return [opset for opset in PHRASES[op] if opset <= newest_opset()]
    opsets = [opset for opset in known if "." in op or op in UNOFFICIAL or schema_of(op, opset)]
    has_kernel = op != "SwiGLU"
    return [opset for opset in opsets if (opset <= newest_opset()) == has_kernel] or opsets


@cache
def _families():
    """The ops of each generator. Drawing a generator first keeps the many activations rare."""
    groups = {}
    for op, generator in GENERATORS.items():
        if opsets_of(op) and op not in PHRASES:
            groups.setdefault(generator, []).append(op)
    return list(groups.values())


def _any_op(rng):
    return rng.choice(_COMMON if rng.random() < 0.3 else rng.choice(_families()))


def _any_subject(rng):
    if rng.random() < 0.3:
        return rng.choice([*PHRASES, "Attention", "spelled-attention", "spelled-norm"])
    return _any_op(rng)


def _apply(b, x, op):
    return GENERATORS[op](b, x, op)


def _step(b, x, budget):
    """Adds an op, or a view or scope with further steps inside."""
    for _ in range(6):
        inner, draw = partial(_steps, budget=budget - 1), b.rng.random()
        if draw < 0.55 or budget <= 0:
            y = b.attempt(_apply, x, _any_op(b.rng))
        else:
            y = b.attempt(b.pick(*VIEWS if draw < 0.93 else SCOPES), x, inner)
        if y:
            return y
    return x


def _steps(b, x, budget):
    for _ in range(b.pick(0, 1, 1, 1, 2)):
        x = _step(b, x, budget)
    return x


def _first_shape(b, home):
    """Trial 0 and 1 are of ordinary sizes, 2 has sizes of 1, and 3 some empty axes."""
    rank = len(home)
    batch = home.index(0) if b.chance(0.75) else b.rng.randrange(rank)
    empty = {batch if b.chance(0.5) else b.rng.randrange(rank) for _ in range(b.pick(1, 1, 2, 3))}
    sizes = b.pick((2, 3, 4, 5, 6), (2, 3, 4, 6, 8), (1, 1, 2, 3, 4, 6), (2, 2, 4, 4, 4), (3,) * 5)
    shape = b.rng.sample(sizes, rank)
    if b.chance(0.06):  # large enough for weights that are not read
        shape = b.rng.sample([2, 3, 1, 2][: rank - 2] + ([66, 64] if rank < 4 else [36, 34]), rank)
    elif b.chance(0.02):
        shape[b.rng.randrange(rank)] = 0
    for axis, size in enumerate(shape):
        if (
            len(b.trials) > 1
            and 0 < size < 10
            and b.chance(0.7 if axis in (batch, *empty) else 0.3)
        ):
            unit = b.pick(1, 1, 2) if size % 2 == 0 else 1
            other = size + unit * b.pick(1, 2, 3)
            shape[axis] = as_dim(
                [size, other, b.pick(unit, unit, size), size * (axis not in empty)]
            )
    return shape


def _graph(b, op):
    """Builds the graph, and returns its last tensor."""
    rank = b.pick(2, 3, 3, 3, 4, 4, 4, 4, 5)
    home = permutation(b, rank) if b.chance(0.85) else range(rank)
    dtype = Types.FLOAT if b.chance(0.65) else b.pick(*DTYPES)
    make = weight if b.chance(0.08) else fed
    x = away(b, make, dtype, _first_shape(b, home), home)
    subject = partial(_apply, op=op)
    if b.opset > newest_opset():  # onnx's own evaluator is too loose to trust with more
        return go_home(b, b.pick(transposed, merged, split)(b, x, subject))

    def middle(b, x):
        for _ in range(b.pick(0, 0, 0, 0, 0, 2, 4)):  # a chain of views
            x = b.attempt(b.pick(*MOVES), x, lambda b, y: y) or x
        x = _step(b, x, 1) if b.chance(0.3) else x
        y = subject(b, x)
        return _step(b, y, 1) if b.chance(0.3) else y

    x = _step(b, x, 2) if b.chance(0.25) else x
    y = (
        b.pick(*VIEWS if b.chance(0.7) else SCOPES)(b, x, middle)
        if b.chance(0.45)
        else middle(b, x)
    )
    return _step(b, y, 2) if b.chance(0.3) else y


def _finish(b, op):
    results = [_graph(b, op), *(tensor for tensor in b.loose if b.chance(0.8))]
    outputs = []
    for y in results:
        if y.rank > 1 and b.chance(0.9):
            y = go_home(b, y) if b.chance(0.85) else transpose(b, y, permutation(b, y.rank))
        outputs.append(y)
    inner = [tensor for tensor in b.tensors if tensor.dtype in DTYPES]
    if inner and b.chance(0.15):
        outputs.append(b.pick(*inner))
    return list({tensor.name: tensor for tensor in outputs}.values())


def _declare_inputs(b):
    """Dims that are equal in every trial may share a name, and so may dims that only share a
    position. A few have no name that counts, and a few inputs have not even a rank."""
    names, by_position = {}, b.chance(0.3)
    for tensor in b.fed:
        dims = [
            dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}")
            for dim in tensor.shape
        ]
        if by_position:
            dims = [dim if isinstance(dim, int) else f"a{i}" for i, dim in enumerate(dims)]
        if b.chance(0.1):
            dims = [dim if isinstance(dim, int) else b.pick(None, "?") for dim in dims]
        if tensor.rank > 1 and b.chance(0.02):
            dims = None
        b.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.dtype, dims))
    if b.ir_version < 4:
        for tensor in b.graph.initializer:
            b.graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            )


def _model(b, outputs):
    _declare_inputs(b)
    b.graph.output.extend(b.declare(tensor, exact=b.chance(0.5)) for tensor in outputs)
    if b.chance(0.3):
        listed = {tensor.name for tensor in outputs}
        inner = {tensor.name: tensor for tensor in b.tensors if tensor.name not in listed}
        b.graph.value_info.extend(map(b.declare, inner.values()))
    model = helper.make_model(
        b.graph, ir_version=b.ir_version, opset_imports=opset_imports(b.opset)
    )
    model.functions.extend(b.functions)
    if b.chance(0.95):
        prune_model(model)
    domains = {"", *(node.domain for node in all_nodes(model))}
    for owner in (model, *model.functions):
        retain(owner.opset_import, lambda entry: entry.domain in domains)
    if b.chance(0.7):
        for node in all_nodes(model):
            node.name = f"{node.output[0]}_node"
    if b.chance(0.4):
        reuse_names(model)
    return model


def _is_open(info):
    tensor = info.type.tensor_type
    sized = (dim.HasField("dim_value") for dim in tensor.shape.dim)
    return not tensor.HasField("shape") or not all(sized)


def generate(seed, op=None):
    """The case of a seed, which tests `op` if one is given."""
    rng = random.Random(seed)
    op = op or _any_subject(rng)
    for _ in range(_ATTEMPTS):
        opset = rng.choice(opsets_of(op))
        newest_ir = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        old = opset < 12 and rng.random() < 0.3
        b = Builder(rng, opset, 3 if old else min(max(newest_ir, 8), 10), rng.choice((1, 4)))
        if outputs := b.attempt(_finish, op):
            break
    else:
        raise RuntimeError(f"no graph with {op} could be built from seed {seed}")
    model = _model(b, outputs)
    names = {info.name: info for info in model.graph.input}
    dynamic = [t for t in b.fed if t.name in names and _is_open(names[t.name])]
    trials = [{t.name: t.shape_at(i) for t in dynamic} for i in b.trials if i not in b.failed]
    keywords, trials = draw_keywords(b, model, trials)
    values = {name: contents for name, contents in b.values.items() if name in names}
    if keywords.keys() & {"rewrite_ops", "target"} and not broadcasts_empty_products():
        trials[1:] = [t for t in trials[1:] if not any(0 in shape for shape in t.values())]
    return Case(model, keywords, trials if trials[1:] != trials[:-1] else trials[:1], values)

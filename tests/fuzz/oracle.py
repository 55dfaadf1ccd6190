"""Optimizes a case, and checks every promise that `optimize` makes."""

import copy
import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto as Types
from onnx import helper, numpy_helper

from layoutopt import LayoutoptError, OptionError, optimize
from layoutopt.files.load import load
from layoutopt.interface.opset import with_opset
from layoutopt.ir.dims import never_negative
from layoutopt.options import resolve_options
from layoutopt.plan.price import CostModel
from layoutopt.rules.traits import TARGET_REWRITES
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes

from .case import all_nodes, reads
from .runtime import CannotRun, Runner

_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_MAY_BE_ADDED = _VIEWS | {
    *("Add", "Concat", "Div", "Gather", "Mul", "Shape", "Slice", "Sub"),  # shape arithmetic
    *("Cast", "Constant", "ConstantOfShape", "DequantizeLinear", "QuantizeLinear"),  # copies
    *("Gemm", "MatMul"),
    *("GatherND", "NonZero", "ScatterND"),  # with a flat mask
}
_TAKE_ANY_NUMBER = {
    *_VIEWS,
    "Add",
    "Attention",
    "Cast",
    "Constant",
    "Expand",
    "IsInf",
    "IsNaN",
    "Softmax",
    "Where",
}
"""The ops that a mask passes through. What they make of an infinity does not vary with layout."""


class Failure(Exception):
    """A broken promise. `kind` names the promise, and stays the same while a case shrinks."""

    def __init__(self, kind, detail=""):
        super().__init__(kind, " ".join(str(detail).split())[:300])
        self.kind = kind

    def __str__(self):
        return ": ".join(filter(None, self.args))


def expect(condition, kind, detail=""):
    if not condition:
        raise Failure(kind, detail)


def run_original(case):
    """Each trial in which the model runs, as its feeds and all its tensors.

    Raises CannotRun if the first fails: a model that runs only when empty is an accident.
    """
    runner, runs = Runner(case.model), []
    for feeds in map(case.feeds, case.trials):
        try:
            runs.append((feeds, runner.run(feeds)))
        except CannotRun:
            if not runs:
                raise
    return runs[:1] + [run for run in runs[1:] if _joins_fit(case.model, run[1])]


def run_optimized_original(case):
    """For its crash alone."""
    with suppress(CannotRun):
        runner = Runner(case.model, optimizer=True)
        for trial in case.trials:
            with suppress(CannotRun):
                runner.run(case.feeds(trial))


def _joins_fit(model, tensors):
    """onnxruntime skips an empty operand of a Concat, and may then leave elements unwritten."""
    for node in model.graph.node:
        if node.op_type in ("Concat", "QLinearConcat"):
            operands = node.input if node.op_type == "Concat" else node.input[2::3]
            known = _constants(model) | tensors
            sizes = [known[name].size for name in (*operands, *node.output) if name in known]
            if len(sizes) > len(operands) and sum(sizes[:-1]) != sizes[-1]:
                return False
    return True


def check(case):
    """Returns the report. Raises Failure, or CannotRun if the model was no good to begin with."""
    given, (case, runs) = case.model, _with_opset(case, run_original(case))
    model, serialized = case.model, given.SerializeToString()
    try:
        result = _optimize(given, case)
    except Failure as failure:
        if "dim" in case.keywords and failure.kind == "OptionError":  # a branch does not fit
            return check(_without(replace(case, model=given), "dim"))
        raise
    expect(given.SerializeToString() == serialized, "argument changed")
    if result.model == model:
        expect(result.report.before == result.report.after, "report")
    else:
        _check_structure(case, result)
        agreeing = runs if _options(case).distinct_dims else _with_true_names(model, runs)
        _check_runs(case, result, agreeing)
        if case.optimizer:
            _check_optimized_runs(case, result.model, agreeing)
        if len(serialized) % 4 == 0:  # a sample will do
            expect(_optimize(given, case).model == result.model, "not deterministic")
        if not {"include", "exclude"} & set(case.keywords):  # those select among other nodes now
            again = _optimize(result.model, case)
            expect(again.model == result.model, "second run", again.report)
    _check_inference(model, [tensors for _, tensors in runs])
    return result.report


def _with_true_names(model, runs):
    sizes = (_sizes_by_name(model, feeds).values() for feeds, _ in runs)
    return [run for run, each in zip(runs, sizes) if max(map(len, each), default=1) == 1]


def _without(case, keyword):
    return replace(case, keywords={k: v for k, v in case.keywords.items() if k != keyword})


def _with_opset(case, runs):
    """The case and its runs at the opset that it asks for, unless onnx cannot get there."""
    if "opset" not in case.keywords:
        return case, runs
    try:
        raised = replace(case, model=with_opset(load(case.model), case.keywords["opset"]).proto)
    except OptionError:
        return _without(case, "opset"), runs
    try:
        runner = Runner(raised.model)
        later = [(feeds, runner.run(feeds)) for feeds, _ in runs]
    except CannotRun as error:
        raise Failure("raised opset does not run", error) from error
    for (_, old), (_, new) in zip(runs, later):
        for name in (info.name for info in case.model.graph.output):
            _compare(old[name], new[name], _tolerance(case.model, old), "raised opset", name)
    return raised, later


def _options(case):
    return resolve_options(
        **{k: v for k, v in case.arguments().items() if k not in ("dim", "opset")}
    )


def _may_pay_more(case):
    """Whether a limit is set, which is worth any number of Transposes to keep."""
    options = _options(case)
    return CostModel(options).has_limits


def _counts_the_file(case):
    """Whether what must not grow is the number of Transposes in the file, and their bytes."""
    target = _options(case).target
    plain = target.objective == "count" and target.kernel_layout == "channels-first"
    return plain and not _may_pay_more(case)


def _optimize(model, case):
    try:
        return optimize(model, **case.arguments())
    except LayoutoptError as error:
        raise Failure(type(error).__name__, error) from error


def _check_structure(case, result):
    before, after, report = case.model, result.model, result.report
    pinned, options = case.keywords.get("dim"), _options(case)
    expect(_interface(before, pinned) == _interface(after, pinned), "interface")
    if (complaint := _complaint(after)) and not _complaint(before):
        raise Failure("checker", complaint)
    old, new = (Counter(node.op_type for node in all_nodes(model)) for model in (before, after))
    counted = old["Transpose"], new["Transpose"]
    expect(counted == (report.before.transposes, report.after.transposes), "report", counted)
    _check_figures(case, report)
    added = set(new - old) - _MAY_BE_ADDED
    expect(not added or report.rewritten, "added ops", added)
    kinds = {each.kind for each in report.rewritten}
    expect(kinds <= options.rewrites, "forbidden rewrite", kinds)
    expect(after.ByteSize() <= 1.1 * before.ByteSize() + 65536, "file grew")
    names = Counter(node.name for node in after.graph.node if node.name)
    expect(len(names) == names.total(), "node names", names.most_common(1))
    _check_selection(case, after)
    _check_groups(case, after)


def _check_figures(case, report):
    """The layout work is no more than it was, by the measure that the target has for it."""
    options = _options(case)
    if _may_pay_more(case) or {each.kind for each in report.rewritten} & TARGET_REWRITES.keys():
        return
    old, new = (
        (report.target.before, report.target.after)
        if report.target
        else (report.before, report.after)
    )
    if options.target.objective == "count" or options.count_first:
        expect(new.transposes <= old.transposes, "more Transposes")
        expect(new.bytes_transposed <= old.bytes_transposed, "more bytes")


def _interface(model, pinned):
    """Where dims are `pinned`, the inputs have their sizes, and the outputs may be more exact."""
    baked = {tensor.name for tensor in model.graph.initializer if model.ir_version < 4}
    inputs = [info for info in model.graph.input if info.name not in baked]
    inputs, outputs = copy.deepcopy((inputs, list(model.graph.output)))
    for info in inputs if pinned else ():
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in pinned:
                dim.dim_value = pinned[dim.dim_param]
    for info in outputs if pinned else ():
        info.type.tensor_type.ClearField("shape")
    return inputs, outputs, list(model.opset_import), model.ir_version


def _complaint(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error)
    return None


def _check_selection(case, after):
    """Kept tensors are still there. A node that may not change is as it was, or has died."""
    keywords = case.keywords
    written = {name for node in all_nodes(after) for name in node.output}
    written.update(tensor.name for tensor in after.graph.initializer)
    for node in case.model.graph.node:
        lost = set(node.output).intersection(keywords.get("keep", ())) - written
        expect(not lost, "kept tensor", lost)
    now = {node.name: node for node in after.graph.node if node.name}
    for node in case.model.graph.node:
        if node.name in now and node.op_type not in ("If", "Loop", "Scan"):
            excluded = (
                node.name in keywords.get("exclude", ())
                or node.name not in (keywords.get("include") or [node.name])
                or node.op_type in keywords.get("exclude_op", ())
            )
            same = (node.op_type, node.attribute) == (
                now[node.name].op_type,
                now[node.name].attribute,
            )
            expect(same or not excluded, "excluded node", node.name)


def _quantized_sides(model, kept=()):
    """For each named node: how many inputs come straight from a DequantizeLinear, and whether its
    result goes only to QuantizeLinear."""
    nodes = model.graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    sides, named = {}, {*kept, *(info.name for info in model.graph.output)}
    for node in nodes if dequantized else ():
        if node.name and node.op_type not in _VIEWS and "uantize" not in node.op_type:
            readers = {each.op_type for each in nodes if node.output[0] in each.input}
            count = sum(name in dequantized for name in node.input)
            sides[node.name] = count, readers == {"QuantizeLinear"} and node.output[0] not in named
    return sides


def _check_groups(case, after):
    now = _quantized_sides(after)
    for name, sides in _quantized_sides(case.model, case.keywords.get("keep", ())).items():
        if all(sides) and name in now:
            expect(now[name][1] and now[name][0] >= sides[0], "QDQ group", name)


def _check_runs(case, result, runs):
    after, report = result.model, result.report
    try:
        runner = Runner(after)
        pairs = [(old, runner.run(feeds)) for feeds, old in runs]
    except CannotRun as error:
        raise Failure("does not run", error) from error
    counts_bytes = (
        _counts_the_file(case)
        and not report.nominal_sizes
        and {each.kind for each in report.rewritten}.isdisjoint(TARGET_REWRITES)
        and not any(map(_has_inner_transposes, (case.model, after)))
    )
    for old, new in pairs:
        old, new = _constants(case.model) | old, _constants(after) | new
        allowed = _tolerance(case.model, old)
        for info in after.graph.output:
            _compare(old[info.name], new[info.name], allowed, "wrong output", info.name)
        for name in old.keys() & new.keys():
            _compare(old[name], new[name], allowed, "name reused", name)
        for name, moved in report.renamed.items():
            if name in old and moved.name in new:
                _check_renamed(old[name], new[moved.name], moved.perm, allowed, name)
        for info in after.graph.value_info:
            if info.name in new and info not in case.model.graph.value_info:
                _check_declaration(info, new[info.name], after, new)
        if limit := _options(case).max_rank:
            highest = max(limit, *(array.ndim for array in old.values()))
            expect(all(array.ndim <= highest for array in new.values()), "max_rank")
        if counts_bytes:
            expect(not _bytes_moved(after, new) > _bytes_moved(case.model, old), "more bytes")


def _check_optimized_runs(case, after, runs):
    """Wherever a default session is right on the original, it is right on the result."""
    try:
        original = Runner(case.model, optimizer=True)
    except CannotRun:
        return
    names, runner = [info.name for info in after.graph.output], None
    for feeds, wanted in runs:
        allowed = _tolerance(case.model, wanted)
        if allowed and any(node.op_type == "DequantizeLinear" for node in all_nodes(after)):
            allowed = 0.05  # its kernel for a quantized weight rounds the other factor to 8 bits

        def compare(found, wanted=wanted, allowed=allowed):
            for name in filter(found.__contains__, names):
                _compare(wanted[name], found[name], allowed, "wrong when optimized", name)

        try:
            compare(original.run(feeds))
        except (CannotRun, Failure):
            continue
        try:
            runner = runner or Runner(after, optimizer=True)
            try:
                compare(runner.run(feeds))
            except Failure:  # it may have rounded once where the model rounds twice, as it means to
                compare(Runner(after, optimizer=True, merges_grids=False).run(feeds))
        except CannotRun as error:
            raise Failure("does not run when optimized", error) from error


def _tolerance(model, tensors):
    """None if an op meets a NaN or an infinity, whose effect may vary with the layout."""
    odd = {name for name, a in tensors.items() if a.dtype.kind == "f" and not np.isfinite(a).all()}
    for node in model.graph.node if odd else ():
        if node.op_type not in _TAKE_ANY_NUMBER and not odd.isdisjoint(
            (*reads(node), *node.output)
        ):
            return None
    return 0.05 if _has_halves(model) else 1e-3


def _has_halves(model):
    return any(
        attribute.name == "to" and attribute.i == Types.FLOAT16
        for node in all_nodes(model)
        for attribute in node.attribute
    ) or any(info.type.tensor_type.elem_type == Types.FLOAT16 for info in model.graph.input)


def _constants(model):
    tensors = (tensor for tensor in model.graph.initializer if tensor.data_type != Types.INT4)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def _compare(old, new, tolerance, kind, name):
    types = [f"{array.dtype}{list(array.shape)}" for array in (old, new)]
    expect(types[0] == types[1], kind, f"{name} was {types[0]}, is {types[1]}")
    if tolerance is not None and not np.array_equal(old, new):
        expect(old.dtype.kind == "f", kind, f"{name} differs")
        old, new = (np.nan_to_num(array, nan=-99, posinf=99, neginf=-98) for array in (old, new))
        error = np.abs(old.astype(float) - new).max() / max(np.abs(old).max(), 1)
        expect(error <= tolerance, kind, f"{name} is off by {error:.2g}")


def _check_renamed(old, new, perm, tolerance, name):
    if perm is None:
        # The default sort of float16 depends on the CPU's vector instructions; this one does not.
        old, new = (np.sort(array, axis=None, kind="stable") for array in (old, new))
    else:
        expect(len(perm) == old.ndim, "renamed", f"{name} has a perm of another rank")
        old = old.transpose(perm)
    _compare(old, new, tolerance, "renamed", name)


def _sizes_by_name(model, tensors):
    sizes = defaultdict(set)
    for info in model.graph.input:
        shape = tensors[info.name].shape if info.name in tensors else ()
        for dim, size in zip(info.type.tensor_type.shape.dim, shape):
            if dim.dim_param not in ("", "?"):
                sizes[dim.dim_param].add(size)
    return sizes


def _check_declaration(info, array, model, tensors):
    named, declared = _sizes_by_name(model, tensors), info.type.tensor_type
    true = len(declared.shape.dim) == array.ndim and all(
        size in named[dim.dim_param] if dim.dim_param else size == dim.dim_value
        for dim, size in zip(declared.shape.dim, array.shape)
        if dim.ListFields()
    )
    typed = helper.tensor_dtype_to_np_dtype(declared.elem_type) == array.dtype
    expect(true and typed, "value_info", info.name)


def _has_inner_transposes(model):
    total = sum(node.op_type == "Transpose" for node in all_nodes(model))
    return total > sum(node.op_type == "Transpose" for node in model.graph.node)


def _bytes_moved(model, tensors):
    moved = [node.output[0] for node in model.graph.node if node.op_type == "Transpose"]
    # A type that numpy lacks is not read back, so its bytes are not known.
    return sum(tensors[name].nbytes if name in tensors else math.nan for name in moved)


def _check_inference(model, runs):
    """Whatever shape inference claims is so, even where no rewrite has relied on it yet."""
    imported = import_model(load(model))
    infer_shapes(imported)
    for tensors in runs:
        sizes = {}
        for value in imported.graph.values():
            if value.shape is None or (array := tensors.get(value.name)) is None:
                continue
            claim = f"{value!r} is {list(array.shape)}"
            expect(_agree(value.shape, array.shape, sizes), "inferred shape", claim)
            if value.data is not None and value.data.dtype == object:
                dims, numbers = value.data.ravel().tolist(), array.ravel().tolist()
                claim = f"{value.name} = {dims} is {numbers}"
                expect(_agree(dims, numbers, sizes), "inferred contents", claim)
            elif value.data is not None:
                _compare(array, value.data, 1e-3, "inferred contents", value.name)


def _agree(dims, numbers, sizes):
    """Whether `numbers` fit symbolic `dims`, given the `sizes` of the products seen so far."""
    for dim, number in zip(dims, numbers):
        if not isinstance(dim, int):
            if number < 0 and never_negative(dim):
                return False
            dim = dim.coefficient * sizes.setdefault(dim.atoms, number // dim.coefficient)
        if dim != number:
            return False
    return len(dims) == len(numbers)

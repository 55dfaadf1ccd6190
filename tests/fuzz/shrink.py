"""Makes a failing case as small as it can be while it fails in the same way."""

import copy

from onnx import helper

from .builder import as_dim
from .case import all_nodes, bodies, prune, prune_model, retain
from .runtime import CannotRun


def shrink(case, failure, sandbox, judge):
    """The smallest case found that `judge` fails in the same way, and its failure."""
    while True:
        for smaller in _smaller(case, sandbox):
            found = sandbox.judge(smaller, judge).failure
            if found and found.kind == failure.kind:
                case, failure = smaller, found
                break
        else:
            return case, failure


def _size(case):
    nodes = list(all_nodes(case.model))
    extras = len(case.keywords) + len(_own_keys(case)) + len(case.trials)
    extras += sum(bool(node.name) for node in nodes)
    return len(nodes), len(case.model.graph.output), extras, len(case.model.graph.value_info)


def _smaller(case, sandbox):
    try:
        runs = sandbox.run_original(case)
    except CannotRun:
        return
    for edit, *arguments in _edits(case, runs):
        edited = copy.deepcopy(case)
        edit(edited, *arguments)
        _tidy(edited)
        if _size(edited) < _size(case):
            yield edited


def _edits(case, runs):
    graph = case.model.graph
    if len(runs) < len(case.trials):
        yield (
            _keep_trials,
            [{name: list(feeds[name].shape) for name in case.trials[0]} for feeds, _ in runs],
        )
        return
    arrays = {name: [tensors[name] for _, tensors in runs] for name in runs[0][1]}
    inner = [name for node in graph.node for name in node.output if name in arrays]
    for name in inner:
        yield _end_at, name, arrays[name]
    for info in graph.output if len(graph.output) > 1 else ():
        yield _drop_output, info.name
    for name in reversed(inner):
        yield _start_at, name, arrays[name]
    for index in range(len(list(all_nodes(case.model)))):
        yield _bypass, index
    for index in range(1, len(case.trials)):
        yield _keep_trials, case.trials[:index] + case.trials[index + 1 :]
    for name in case.keywords:
        yield _drop_keyword, name
    for name in _own_keys(case):
        yield _drop_target_key, name
    yield (lambda case: case.model.graph.ClearField("value_info"),)
    yield (_drop_names,)


def _declaration(name, arrays, exact):
    dims = map(as_dim, zip(*(array.shape for array in arrays)))
    dims = [dim if exact and isinstance(dim, int) else None for dim in dims]
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(arrays[0].dtype), dims
    )


def _end_at(case, name, arrays):
    del case.model.graph.output[:]
    case.model.graph.output.append(_declaration(name, arrays, exact=False))


def _start_at(case, name, arrays):
    """Makes an input of an inner tensor."""
    graph = case.model.graph
    for node in graph.node:
        node.output[:] = [f"{each}_unused" if each == name else each for each in node.output]
    graph.input.append(_declaration(name, arrays, exact=True))
    retain(graph.value_info, lambda info: info.name != name)
    if len({array.shape for array in arrays}) > 1:
        for trial, array in zip(case.trials, arrays):
            trial[name] = list(array.shape)
    elif arrays[0].size <= 16:
        case.values[name] = arrays[0].tolist()


def _bypass(case, index):
    """Lets the readers of a node read its first input."""
    nodes = list(all_nodes(case.model))
    skipped = nodes[index]
    for node in nodes if skipped.input else ():
        node.input[:] = [skipped.input[0] if n == skipped.output[0] else n for n in node.input]


def _drop_output(case, name):
    retain(case.model.graph.output, lambda info: info.name != name)


def _keep_trials(case, trials):
    case.trials = copy.deepcopy(trials)


def _drop_keyword(case, name):
    del case.keywords[name]


def _own_keys(case):
    target = case.keywords.get("target")
    return sorted(target.keys() - {"base"}) if isinstance(target, dict) else []


def _drop_target_key(case, name):
    del case.keywords["target"][name]


def _drop_names(case):
    for node in all_nodes(case.model):
        node.ClearField("name")


def _tidy(case):
    for node in all_nodes(case.model):
        for body in bodies(node):
            prune(body)
    prune_model(case.model)
    names = {info.name for info in case.model.graph.input}
    case.values = {name: contents for name, contents in case.values.items() if name in names}
    case.trials = [{n: shape for n, shape in trial.items() if n in names} for trial in case.trials]

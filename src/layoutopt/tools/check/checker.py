"""`layoutopt.check`: whether two models compute the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.inputs import InputShapes, requested_shapes
from layoutopt.interface.record import perms_between
from layoutopt.tools.check.compare import compare, overall, worst
from layoutopt.tools.check.locate import first_difference
from layoutopt.tools.check.result import CheckResult, Comparison
from layoutopt.tools.check.shaking import Shaken
from layoutopt.tools.check.tolerance import Tolerance
from layoutopt.tools.check.trials import RandomTrials, Trial, given_trial
from layoutopt.tools.runtime.feeds import required_inputs
from layoutopt.tools.runtime.given import Inputs, given_feeds
from layoutopt.tools.runtime.remote import Mode
from layoutopt.tools.runtime.runner import ONNXRUNTIME, runtime_name
from layoutopt.tools.runtime.subject import Subject, Tensors
from layoutopt.util.text import some_of

_OPTIMIZED = "with onnxruntime's optimizer on, as in a default session"
_BATCHES = (0, 8, 8, 16, 16)
"""How many more runs are measured each time that an output still differs."""


def check(
    a: ModelSource | Loaded,
    b: ModelSource | Loaded,
    *,
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    distinct_dims: bool = True,
    progress: Callable[[str], None] | None = None,
) -> CheckResult:
    """Runs two models, or model files, on the same inputs and compares their outputs.

    Inputs are random, from `seed`, and of two sizes where dims are dynamic. `input_shape` gives
    sizes by input name, `dim` by dim name, and `inputs` gives arrays by name, or an .npz file; all
    describe the inputs of `a`. A change of layout that `optimize` made to the interface is
    followed. Dims of one name also get different sizes, unless `distinct_dims` is false.

    An element passes within ``atol + rtol * abs(expected)``, and by default `atol` is measured from
    how far rounding moves the outputs of `a`. If `a` works with onnxruntime's optimizer on, then
    `b` must too. `progress` is called with a line of text before each long step.

    The result is true only if the outputs are equal and could have differed. Raises RunError if
    a model cannot be run, ModelError if it cannot be read, and OptionError for a bad option.
    Neither model is changed.
    """
    if inputs is not None and (input_shape or dim):
        raise OptionError(
            "--inputs fixes the shapes, so it cannot be used with --input-shape or --dim"
        )
    if seed < 0:
        raise OptionError(f"the seed must not be negative: {seed}")
    say = progress or (lambda _: None)
    old, new = load(a), load(b)
    first = Subject(old, "the first model", {})
    second = Subject(new, "the second model", perms_between(old.proto, new.proto))
    tolerance = Tolerance(rtol, atol)

    warnings = list(_interface_warnings(first, second))
    if inputs is None:
        search = RandomTrials(first, seed, say)
        given = requested_shapes(required_inputs(first.graph), input_shape, dim)
        trials = search.find(second, given, distinct_dims)
        warnings += search.warnings
    else:
        trials = [given_trial(first, given_feeds(first.graph, inputs), seed)]

    say(f"running {second.label}")
    judged = _as_written(first, second, trials, tolerance)
    outputs, difference = tuple(map(worst, zip(*judged))), None
    if overall(outputs) == "differs":
        failed = trials[len(judged) - 1]
        if failed.unequal_dims:
            warnings.append(failed.disagreement)
        say("looking for the first tensor that differs")
        try:
            difference = first_difference(first, second, failed.feeds, judged[-1], tolerance)
        except RunError as error:
            warnings.append(f"the inner tensors could not be compared: {error}")
    elif runtime_name() == ONNXRUNTIME:
        say("running both models with onnxruntime's optimizer on")
        faults = {}
        try:
            faults = _optimized(first, second, trials, tolerance, "default")
            ran = any(fault.max_abs_error for fault in faults.values())
            if ran and not _optimized(first, second, trials, tolerance, "precise"):
                faults = {}
                warnings.append(f"{_OPTIMIZED}, {second.label} gets a less precise integer kernel")
        except RunError as error:
            warnings.append(f"{_OPTIMIZED}, {error}")
        outputs = tuple(faults.get(output.name, output) for output in outputs)
    defaults = {value.name for value in first.graph.initializers} if inputs is None else ()
    fed = [{n: s for n, s in trial.shapes.items() if n not in defaults} for trial in trials]
    shapes = {tuple(each.items()): each for each in fed}
    return CheckResult(
        overall(outputs), outputs, difference, runtime_name(), (*shapes.values(),), (*warnings,)
    )


def _interface_warnings(first: Subject, second: Subject) -> Iterator[str]:
    own = {value.name for value in second.graph.inputs}
    lost = [value for value in first.graph.inputs if value.name not in own]
    frozen = [value.name for value in lost if value in first.graph.initializers]
    yield from (f"{second.label} has no input {v.name!r}" for v in lost if v.name not in frozen)
    if frozen:
        yield f"in {second.label}, {some_of(frozen)} can no longer be overridden"
    compared = {value.name for value in first.graph.outputs}
    for value in second.graph.outputs:
        if value.name not in compared:
            yield f"only {second.label} has the output {value.name!r}, so it was not compared"


def _as_written(
    first: Subject, second: Subject, trials: list[Trial], tolerance: Tolerance
) -> list[list[Comparison]]:
    """Compares the outputs with the runtime's optimizer off, until a trial differs."""
    runner, shaken = second.start(), Shaken(first)
    judged: list[list[Comparison]] = []
    for trial in trials:
        try:
            actual = second.run(runner, trial.feeds)
        except RunError as error:
            if trial.unequal_dims:
                raise RunError(f"{trial.disagreement}: {error}") from error
            raise
        runs = shaken.runs(trial.feeds) if tolerance.atol is None else iter(())
        judged.append(_judge(trial, actual, tolerance, runs))
        if overall(judged[-1]) == "differs":
            break
    return judged


def _optimized(
    first: Subject, second: Subject, trials: list[Trial], tolerance: Tolerance, mode: Mode
) -> dict[str, Comparison]:
    """Finds the outputs that differ with the optimizer on. Raises RunError if `first` fails."""
    runner, other, shaken = first.start(mode=mode), None, Shaken(first)
    for trial in trials:
        if trial.unequal_dims:
            continue  # such a session takes dims of one name to be equal
        own = first.run(runner, trial.feeds)
        try:
            other = other or second.start(mode=mode)
            actual = second.run(other, trial.feeds)
            found = _judge(trial, actual, tolerance, shaken.runs(trial.feeds), [own])
        except RunError as error:
            found = [Comparison(name, "differs", reason=str(error)) for name in own]
        if wrong := [one for one in found if one.status == "differs"]:
            return {one.name: replace(one, reason=f"{_OPTIMIZED}, {one.reason}") for one in wrong}
    return {}


def _judge(
    trial: Trial,
    actual: Tensors,
    tolerance: Tolerance,
    runs: Iterator[Tensors],
    known: Sequence[Tensors] = (),
) -> list[Comparison]:
    """Compares each output, and measures the first model's rounding only as far as needed.

    `runs` and `known` hold results of the first model from runs that rounded differently.
    """
    lost = "the second model has no output of that name"
    found = {name: Comparison(name, "differs", reason=lost) for name in trial.expected}
    pending = [name for name in trial.expected if name in actual]
    samples: list[Tensors] = []
    for batch in _BATCHES:
        samples += islice(runs, batch)
        if batch and not samples:
            break
        for name in pending:
            expected, contrast = trial.expected[name], trial.contrast.get(name)
            own = [run[name] for run in (*known, *samples)]
            found[name] = compare(name, expected, actual[name], contrast, tolerance, own)
        pending = [name for name in pending if found[name].status == "differs"]
        # Only a near miss is worth the longer batches: it may be a step that is seldom crossed.
        near = any((found[name].max_abs_error or 0) < (found[name].atol or 0) for name in pending)
        if not pending or (len(samples) > 8 and not near):
            break
    return [*found.values()]

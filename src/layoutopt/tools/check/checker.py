"""`layoutopt.check`: whether two models compute the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.inputs import InputShapes, requested_shapes
from layoutopt.interface.record import perms_between
from layoutopt.tools.check.compare import compare, overall, worst
from layoutopt.tools.check.locate import first_difference
from layoutopt.tools.check.result import CheckResult, Comparison, Difference
from layoutopt.tools.check.tolerance import Tolerance, tolerance_for
from layoutopt.tools.check.trials import RandomTrials, Trial, given_trial
from layoutopt.tools.runtime.feeds import required_inputs
from layoutopt.tools.runtime.given import Inputs, given_feeds
from layoutopt.tools.runtime.runner import runtime_name
from layoutopt.tools.runtime.subject import Subject, Tensors
from layoutopt.util.text import some_of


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
    followed. An element passes within ``atol + rtol * abs(expected)``, and the defaults suit the
    models' precision. Dims of one name also get different sizes, unless `distinct_dims` is false.
    `progress` is called with a line of text before each long step.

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
    tolerance = tolerance_for(first.model, second.model, rtol, atol)

    warnings = _interface_warnings(first, second)
    if inputs is None:
        search = RandomTrials(first, tolerance, seed, say)
        given = requested_shapes(required_inputs(first.graph), input_shape, dim)
        trials = search.find(second, given, distinct_dims)
        warnings += search.warnings
    else:
        trials = [given_trial(first, given_feeds(first.graph, inputs), seed)]

    say(f"running {second.label}")
    judged = _judge(second, trials, tolerance)
    difference = None
    if failed := next(
        (pair for pair in zip(trials, judged) if overall(pair[1]) == "differs"), None
    ):
        warnings += [failed[0].disagreement] * bool(failed[0].unequal_dims)
        say("looking for the first tensor that differs")
        try:
            difference = _locate(first, second, *failed, tolerance)
        except RunError as error:
            warnings.append(f"the inner tensors could not be compared: {error}")
    outputs = tuple(map(worst, zip(*judged)))
    defaults = {value.name for value in first.graph.initializers} if inputs is None else ()
    fed = [{n: s for n, s in trial.shapes.items() if n not in defaults} for trial in trials]
    shapes = {tuple(each.items()): each for each in fed}
    return CheckResult(
        overall(outputs), outputs, difference, runtime_name(), (*shapes.values(),), (*warnings,)
    )


def _interface_warnings(first: Subject, second: Subject) -> list[str]:
    own = {value.name for value in second.graph.inputs}
    lost = [value for value in first.graph.inputs if value.name not in own]
    frozen = [value.name for value in lost if value in first.graph.initializers]
    compared = {value.name for value in first.graph.outputs}
    return [
        *(
            f"{second.label} has no input {v.name!r}"
            for v in lost
            if v not in first.graph.initializers
        ),
        *[f"in {second.label}, {some_of(frozen)} can no longer be overridden"] * bool(frozen),
        *(
            f"only {second.label} has the output {value.name!r}, so it was not compared"
            for value in second.graph.outputs
            if value.name not in compared
        ),
    ]


def _judge(second: Subject, trials: list[Trial], tolerance: Tolerance) -> list[list[Comparison]]:
    """For each trial, the comparison of each output."""
    runner = second.start()
    judged: list[list[Comparison]] = []
    for trial in trials:
        try:
            actual = second.run(runner, trial.feeds)
        except RunError as error:
            if any(overall(comparisons) == "differs" for comparisons in judged):
                break  # a difference that was seen says more than a later size that fails
            if trial.unequal_dims:
                raise RunError(f"{trial.disagreement}: {error}") from error
            raise
        judged.append([_compare_output(name, trial, actual, tolerance) for name in trial.expected])
    return judged


def _compare_output(name: str, trial: Trial, actual: Tensors, tolerance: Tolerance) -> Comparison:
    if name not in actual:
        return Comparison(name, "differs", reason="the second model has no output of that name")
    return compare(name, trial.expected[name], actual[name], trial.contrast.get(name), tolerance)


def _locate(
    first: Subject, second: Subject, trial: Trial, outputs: list[Comparison], tolerance: Tolerance
) -> Difference | None:
    """Where no inner tensor is past its own tolerance, the output itself is the first."""
    wrong = {output.name: output for output in outputs if output.status == "differs"}
    if found := first_difference(first, second, trial.feeds, wrong, tolerance):
        return found
    for value in second.graph.outputs:
        if value.name in wrong and (node := value.producer):
            return Difference(
                value.name, value.name, node.op, node.name, wrong[value.name].reason or ""
            )
    return None

"""`layoutopt.check`: whether two models compute the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice, takewhile

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.inputs import InputShapes
from layoutopt.runtimes.runtime import Runtime
from layoutopt.tools.check.compare import CHAOTIC, compare, overall, worst
from layoutopt.tools.check.locate import first_difference
from layoutopt.tools.check.result import CheckResult, Comparison, Difference
from layoutopt.tools.check.shaking import Shaken
from layoutopt.tools.check.tolerance import Tolerance
from layoutopt.tools.check.trials import Trial, Trials
from layoutopt.tools.runtime.clock import Clock
from layoutopt.tools.runtime.given import Inputs
from layoutopt.tools.runtime.subject import ONNXRUNTIME, Mode, Subject, Tensors, runtime_name
from layoutopt.util.text import inputs_text, some_of

_OPTIMIZED = "with onnxruntime's optimizer on, as in a default session"
_BATCHES = (8, 8, 16, 16)
"""How many more runs are measured each time that an output still differs."""

Outputs = tuple[Comparison, ...]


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
    runtime: str | None = None,
    provider: str | None = None,
    python: str | None = None,
    budget: float = 300,
    progress: Callable[[str], None] | None = None,
) -> CheckResult:
    """Runs two models, or model files, on the same inputs and compares their outputs.

    Inputs are random, from `seed`, and of two sizes where dims are dynamic. `input_shape` gives
    sizes by input name, `dim` by dim name, and `inputs` gives arrays by name, or an .npz file; all
    describe the inputs of `a`. A change of layout that `optimize` made to the interface is
    followed. Dims of one name also get different sizes, unless `distinct_dims` is false. A model
    with caches also runs a few steps in a row, in which each model is fed its own.

    An element passes within ``atol + rtol * abs(expected)``, and by default `atol` is measured from
    how far rounding moves the outputs of `a`. If `a` works with onnxruntime's optimizer on, then
    `b` must too. With a `runtime`, both run there instead, as for `profile`, and `b` may be off by
    about as much as `a` is. No step may take longer than `budget` seconds, and after that long no
    more inputs are tried. `progress` is called with a line of text before each long step.

    The result is true only if the outputs are equal and could have differed. Raises RunError if
    a model cannot be run, ModelError if it cannot be read, and OptionError for a bad option.
    Neither model is changed.
    """
    if seed < 0:
        raise OptionError(f"the seed must not be negative: {seed}")
    clock, old = Clock(budget, progress), load(a)
    first = Subject(old, "the first model", None, budget)
    second = Subject(load(b), "the second model", old, budget)
    search = Trials([first, second], clock, inputs, input_shape, dim, seed)
    tolerance, warnings = Tolerance(rtol, atol), list(_interface_warnings(first, second))
    is_named = provider or python or runtime not in (None, runtime_name())
    with Runtime(runtime or ONNXRUNTIME, provider, python) if is_named else nullcontext() as named:
        if named and "run" not in named.abilities:
            raise OptionError(f"{named.name} only compiles, so it cannot check a model's numbers")
        trials = search.find(distinct_dims)
        warnings += search.warnings
        judge = _Judge(first, second, trials, tolerance, clock, warnings)
        outputs, difference = judge.verdict(named)
    if clock.ran_out:
        warnings.append(f"the --budget of {budget:g} s ran out, so some runs were left out")
    defaults = {value.name for value in first.graph.initializers} if inputs is None else ()
    drawn = [trial for trial in judge.covered if trial.fed_back is None]
    fed = [{n: s for n, s in trial.shapes.items() if n not in defaults} for trial in drawn]
    shapes = (*{tuple(each.items()): each for each in fed}.values(),)
    status, unique = overall(outputs), (*dict.fromkeys(warnings),)
    runs = len(drawn), inputs is not None, len(judge.covered) - len(drawn)
    return CheckResult(status, outputs, difference, judge.runtime, shapes, unique, *runs)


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


@dataclass
class _Judge:
    """Runs the models on the trials, first as they are written and then as a user would."""

    first: Subject
    second: Subject
    trials: list[Trial]
    tolerance: Tolerance
    clock: Clock
    warnings: list[str]
    runtime: str = field(default_factory=runtime_name)
    covered: list[Trial] = field(default_factory=list)
    """The trials that were compared in `runtime`."""

    def verdict(self, named: Runtime | None) -> tuple[Outputs, Difference | None]:
        outputs = self._as_written()
        if overall(outputs) == "differs":
            return outputs, self._locate(outputs)
        if named:
            self.runtime = named.name
            return self._deployed(named, f"in {named.name}"), None
        if self.runtime == ONNXRUNTIME:
            covered = self.covered
            try:
                if overall(found := self._deployed("default", _OPTIMIZED)) == "differs":
                    ran = any(one.max_abs_error for one in found)
                    if not ran or overall(self._deployed("precise", _OPTIMIZED)) == "differs":
                        return found, None
                    self.warnings.append(
                        f"{_OPTIMIZED}, {self.second.label} gets a less precise integer kernel"
                    )
            except RunError as error:
                self.warnings.append(f"{_OPTIMIZED}, {error}")
            self.covered = covered
        return outputs, None

    def _each(self, trials: list[Trial], what: str, judge: Callable[[Trial], Outputs]) -> Outputs:
        """Each output at its worst. Stops when a trial differs, or when the time is up."""
        judged, self.covered = list[Outputs](), []
        for number, trial in enumerate(trials, 1):
            if judged and (overall(judged[-1]) == "differs" or not self.clock.has_time()):
                break
            self.clock.say(
                f"running {what}: {number} of {len(trials)}, {inputs_text(trial.shapes)}"
            )
            self.covered.append(trial)
            judged.append(judge(trial))
        return tuple(map(worst, zip(*judged)))

    def _as_written(self) -> Outputs:
        shaken, last = Shaken(self.first), Tensors()

        def judge(trial: Trial) -> Outputs:
            own = {past: last[present] for past, present in (trial.fed_back or {}).items()}
            try:
                actual = self.second.run(trial.feeds | self.second.turned(own, back=True))
            except RunError as error:
                if own:
                    raise RunError(f"its caches cannot be fed back: {error}") from error
                if trial.unequal_dims:
                    raise RunError(f"{trial.disagreement}: {error}") from error
                raise
            last.update(self.second.turned(actual))
            runs = shaken.runs(trial.feeds) if self.tolerance.atol is None else iter(())
            return self._compare(trial, actual, runs)

        return self._each(self.trials, self.second.label, judge)

    def _locate(self, outputs: Outputs) -> Difference | None:
        if (failed := self.covered[-1]).unequal_dims:
            self.warnings.append(failed.disagreement)
        self.clock.say("looking for the first tensor that differs")
        try:
            return first_difference(
                self.first, self.second, failed.feeds, outputs, self.tolerance, self.clock
            )
        except RunError as error:
            self.warnings.append(f"the inner tensors could not be compared: {error}")
            return None

    def _deployed(self, mode: Mode, where: str) -> Outputs:
        """Compares with the runtime's optimizer on. Raises RunError if both models fail there."""
        shaken = Shaken(self.first, least=0 if isinstance(mode, str) else mode.about.rounding)

        def judge(trial: Trial) -> Outputs:
            results, errors = [], {}
            for subject in (self.first, self.second):
                try:
                    results.append(subject.run(trial.feeds, mode=mode, like=trial.expected))
                except RunError as error:
                    errors[subject] = error
            if not results or (self.first in errors and isinstance(mode, str)):
                raise errors[self.first]
            if refusal := errors.get(self.second):
                return tuple(Comparison(n, "differs", reason=str(refusal)) for n in results[0])
            self.warnings += map(str, errors.values())
            return self._compare(trial, results.pop(), shaken.runs(trial.feeds), results)

        # Such a session takes dims of one name to be equal, and converters make defaults constant.
        trials = [
            trial for trial in self.trials if not trial.unequal_dims and trial.fed_back is None
        ]
        if isinstance(mode, Runtime):
            trials = [trial for trial in trials if trial.feeds.keys() == trials[0].feeds.keys()]
        found = self._each(trials, f"both {where}", judge)
        return tuple(replace(one, reason=one.reason and f"{where}, {one.reason}") for one in found)

    def _compare(
        self, trial: Trial, actual: Tensors, runs: Iterator[Tensors], known: Sequence[Tensors] = ()
    ) -> Outputs:
        """Compares each output, and measures the first model's rounding only as far as needed.

        `known` and `runs` hold results of the first model from runs that rounded differently.
        """
        lost = "the second model has no output of that name"
        found = {name: Comparison(name, "differs", reason=lost) for name in trial.expected}
        pending = [name for name in trial.expected if name in actual]
        samples: list[Tensors] = []
        runs = chain(known, takewhile(lambda _: self.clock.has_time(), runs))
        for batch in (0, len(known), *_BATCHES):
            samples += islice(runs, batch)
            for name in pending:
                expected, contrast = trial.expected[name], trial.contrast.get(name)
                own = [run[name] for run in samples]
                found[name] = compare(name, expected, actual[name], contrast, self.tolerance, own)
            pending = [name for name in pending if found[name].status == "differs"]
            # Only a near miss is worth the longer batches: it may be a step that is seldom crossed.
            near = any((found[n].max_abs_error or 0) < (found[n].atol or 0) for n in pending)
            if not pending or (len(samples) > 8 + len(known) and not near):
                break
        if self.clock.ran_out and self.tolerance.atol is None and len(samples) <= len(known):
            # Rounding may explain the errors that are smaller than the values themselves.
            for name in pending:
                if (found[name].max_rel_error or 1) < 1:
                    found[name] = replace(found[name], status="inconclusive", reason=CHAOTIC)
        return tuple(found.values())

"""Chooses the inputs of a check, and runs the first model on them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx

from layoutopt.errors import RunError
from layoutopt.files.payload import Array
from layoutopt.interface.declarations import declared_shape, with_shape
from layoutopt.interface.inputs import InputShapes, pinned
from layoutopt.ir.dtypes import NUMPY_TYPES
from layoutopt.tools.check.compare import compare, overall
from layoutopt.tools.check.result import inputs_text
from layoutopt.tools.check.tolerance import Tolerance
from layoutopt.tools.runtime.clock import Clock
from layoutopt.tools.runtime.feeds import SIGNED, Feeds, input_dtype, random_feeds, required_inputs
from layoutopt.tools.runtime.given import Inputs, given_feeds
from layoutopt.tools.runtime.input_shapes import Shapes, candidate_shapes, unequal_namesakes
from layoutopt.tools.runtime.subject import Subject, Tensors
from layoutopt.util.text import some_of

_SIZES = 2
_SPANS = (SIGNED, (0.0, 1.0), (0.0, 255.0))
_INTEGERS = (range(8), range(2), range(1, 2))


@dataclass(frozen=True)
class Trial:
    """Inputs, the first model's outputs for them, and its outputs for others of the same shape."""

    feeds: Feeds
    expected: Tensors
    contrast: Tensors
    unequal_dims: tuple[str, ...] = ()
    """The names of the dims in which the inputs disagree."""

    @property
    def shapes(self) -> Shapes:
        return {name: array.shape for name, array in self.feeds.items()}

    @property
    def disagreement(self) -> str:
        """The message for the case that only this trial, with its unequal dims, fails."""
        return (
            f"the first model takes inputs that disagree in the dims named "
            f"{some_of(self.unequal_dims)} ({inputs_text(self.shapes)}), and the second does not; "
            "if they never disagree in your data, say so with --no-distinct-dims"
        )


def given_trial(first: Subject, feeds: Feeds, say: Callable[[str], None]) -> Trial:
    """Makes a trial of the caller's own inputs. It has no contrast, as no others may be run."""
    say(f"running {first.label} on the inputs given")
    return Trial(feeds, first.run(first.start(), feeds), {})


class RandomTrials:
    """Finds random inputs that the first model takes, at two sizes if its dims are dynamic."""

    def __init__(self, first: Subject, seed: int, clock: Clock, say: Callable[[str], None]) -> None:
        self.first, self.seed, self.clock, self.say = first, seed, clock, say
        self.runner = first.start()
        self.warnings: list[str] = []

    def find(self, second: Subject, given: InputShapes, distinct_dims: bool) -> list[Trial]:
        """Makes two trials for each size. Raises RunError if the model accepts no size tried."""
        inputs = _narrowed(required_inputs(self.first.graph), second.input_types())
        trials = self.at_sizes(inputs, given, _SIZES)
        if distinct_dims:  # also try inputs that disagree on dims of one name, if they run
            free = pinned(inputs, given)
            for names, shapes in unequal_namesakes(free, trials[0].shapes, trials[-1].shapes):
                with suppress(RunError):
                    if self.clock.has_time():
                        trials.append(replace(self._pair(shapes)[0], unequal_dims=names))
        return trials + self._overriding(trials[0], second)

    def at_sizes(
        self, inputs: list[onnx.ValueInfoProto], given: InputShapes, count: int
    ) -> list[Trial]:
        """Makes two trials for each of the first `count` sizes at which the model runs."""
        integral = any(input_dtype(info).kind in "iu" for info in inputs)
        candidates = list(candidate_shapes(inputs, given))
        if len(candidates) > 1:  # a model may never finish on a size that it was not made for
            self.runner.timeout = self.clock.budget / 10
        trials, failures = list[Trial](), list[tuple[Shapes, RunError]]()
        for integers in _INTEGERS if integral else _INTEGERS[:1]:
            self.integers = integers
            for shapes in candidates:
                if len(trials) == 2 * count or ((trials or failures) and not self.clock.has_time()):
                    break
                self.say(f"running {self.first.label} on {inputs_text(shapes)}")
                try:
                    trials += self._pair(shapes)
                except RunError as error:
                    failures.append((shapes, error))
                    if trials and getattr(error.__cause__, "kind", "") == "timed out":
                        break
            if trials:
                break
        else:
            shapes, cause = failures[0]
            flags = "--dim, --input-shape or --inputs" if len(candidates) > 1 else "--inputs"
            raise RunError(f"{cause} (on random {inputs_text(shapes)}; {flags} may help)")
        if len(trials) < 2 * count and len(candidates) > 1:
            self.warnings.append("the dims are dynamic, but only one of the sizes tried would run")
        return trials

    def _overriding(self, trial: Trial, second: Subject) -> list[Trial]:
        """Makes trials that override the inputs with a default: first floats, then the others."""
        graph, shared = self.first.graph, {value.name for value in second.graph.inputs}
        defaults = {
            value.name: weight.read()
            for value in graph.inputs
            if (weight := graph.initializers.get(value)) and value.name in shared
            if weight.dtype in NUMPY_TYPES and weight.readable
        }
        rng, found = np.random.default_rng(self.seed), []
        for kinds in ("f", "biu"):
            other = {n: _nudged(a, rng) for n, a in defaults.items() if a.dtype.kind in kinds}
            try:
                if other:
                    feeds = trial.feeds | other
                    found.append(Trial(feeds, self.first.run(self.runner, feeds), trial.contrast))
            except RunError:
                self.warnings.append(
                    f"{some_of(other)} can be overridden, but only the defaults would run"
                )
        return found

    def _pair(self, shapes: Shapes) -> list[Trial]:
        """Makes two trials that contrast, from the first span of values that moves the outputs."""
        # Any change will do here. The check itself reports one that is too small.
        unbounded = Tolerance(atol=0)
        pairs = []
        for span in _SPANS:
            seeds = (2 * self.seed, 2 * self.seed + 1)
            feeds = [random_feeds(self.first.graph, shapes, s, span, self.integers) for s in seeds]
            one, other = (self.first.run(self.runner, fed) for fed in feeds)
            pairs.append([Trial(feeds[0], one, other), Trial(feeds[1], other, one)])
            to_itself = [compare(n, one[n], one[n], other[n], unbounded) for n in one]
            if overall(to_itself) == "equal":
                return pairs[-1]
        return pairs[0]


def _narrowed(
    inputs: list[onnx.ValueInfoProto], others: Mapping[str, onnx.ValueInfoProto]
) -> list[onnx.ValueInfoProto]:
    """Pins those dynamic dims of `inputs` that the second model's `others` declare as fixed."""
    narrowed = []
    for info in inputs:
        own, other = declared_shape(info), declared_shape(others.get(info.name, info))
        if own is None and other is not None:
            info = with_shape(info, other)
        elif own and other and len(own) == len(other):
            pins = (
                b if isinstance(b, int) and not isinstance(a, int) else a
                for a, b in zip(own, other)
            )
            info = with_shape(info, tuple(pins))
        narrowed.append(info)
    return narrowed


def _nudged(default: Array, rng: np.random.Generator) -> Array:
    """Changes each element a little, and keeps its sign."""
    if default.dtype.kind != "f":
        return np.asarray(default ^ default.dtype.type(1))
    factors = rng.uniform(1.05, 1.25, default.shape)
    return np.asarray(default * factors if default.any() else factors - 1, default.dtype)


def sample_feeds(
    models: list[Subject], inputs: Inputs | None, given: InputShapes, say: Callable[[str], None]
) -> Feeds:
    """Inputs to measure `models` on: the caller's, or random ones of the first size that runs."""
    model = models[0]
    if inputs is not None:
        return given_feeds(model.graph, inputs)
    declared = _narrowed(required_inputs(model.graph), models[-1].input_types())
    first, *others = candidate_shapes(declared, given)
    if others:
        with suppress(RunError):  # the model may run only in the caller's own runtime
            return RandomTrials(model, 0, Clock(120), say).at_sizes(declared, given, 1)[0].feeds
    return random_feeds(model.graph, first)

"""Chooses the inputs of a check, and runs the first model on them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx

from layoutopt.errors import OptionError, RunError
from layoutopt.files.payload import Array
from layoutopt.interface.caches import find_caches
from layoutopt.interface.declarations import declared_shape, with_shape
from layoutopt.interface.inputs import InputShapes, pinned, requested_shapes
from layoutopt.interface.sizes import Shapes, candidate_shapes, step_shapes, unequal_namesakes
from layoutopt.ir.dtypes import NUMPY_TYPES
from layoutopt.ir.names import inverse
from layoutopt.tools.check.compare import compare, overall
from layoutopt.tools.check.tolerance import Tolerance
from layoutopt.tools.runtime.clock import Clock
from layoutopt.tools.runtime.feeds import SIGNED, Feeds, input_dtype, random_feeds, required_inputs
from layoutopt.tools.runtime.given import Inputs, given_feeds
from layoutopt.tools.runtime.subject import Subject, Tensors, shapes_of
from layoutopt.util.text import inputs_text, some_of

_SIZES = 2
_GENERATED = range(3, 7)
"""The length of the caches before each step of a generation."""
_SAMPLING_SECONDS = 120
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
    fed_back: dict[str, str] | None = None
    """In a generation, the output of the step before that each cache takes."""

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.feeds)

    @property
    def disagreement(self) -> str:
        """The message for the case that only this trial, with its unequal dims, fails."""
        return (
            f"the first model takes inputs that disagree in the dims named "
            f"{some_of(self.unequal_dims)} ({inputs_text(self.shapes)}), and the second does not; "
            "if they never disagree in your data, say so with --no-distinct-dims"
        )


class Trials:
    """Takes the caller's inputs, or finds random ones that the first of the `subjects` accepts.

    Raises OptionError if the arrays or sizes that were given clash, or do not fit the model.
    """

    def __init__(
        self,
        subjects: Sequence[Subject],
        clock: Clock,
        inputs: Inputs | None,
        input_shape: InputShapes | None = None,
        dim: Mapping[str, int] | None = None,
        seed: int = 0,
    ) -> None:
        if inputs is not None and (input_shape or dim):
            raise OptionError(
                "--inputs fixes the shapes, and cannot be used with --input-shape or --dim"
            )
        self.first, self.second, self.clock, self.seed = subjects[0], subjects[-1], clock, seed
        required = required_inputs(self.first.graph)
        self.declared = [_narrowed(info, self.second) for info in required]
        self.sizes = requested_shapes(required, input_shape, dim)
        self.given = None if inputs is None else given_feeds(self.first.graph, inputs)
        self.caches = find_caches(self.first.model)
        self.warnings: list[str] = []

    def sample(self) -> Feeds:
        """Gives one set of inputs to measure on. Random ones have the first size that runs."""
        if self.given is not None:
            return self.given
        first, *others = candidate_shapes(self.declared, self.sizes, self.caches)
        if others:
            with suppress(RunError):  # the model may run only in the caller's own runtime
                return self._at_sizes(1, Clock(_SAMPLING_SECONDS, self.clock.say))[0].feeds
        return random_feeds(self.first.graph, first)

    def find(self, distinct_dims: bool) -> list[Trial]:
        """Makes the trials of a check. Raises RunError if the model accepts no inputs tried."""
        if self.given is not None:  # these have no contrast, as no others may be run
            self.clock.say(f"running {self.first.label} on the inputs given")
            return [Trial(self.given, self.first.run(self.given), {})]
        trials = self._at_sizes(_SIZES, self.clock)
        if distinct_dims:  # also try inputs that disagree on dims of one name, if they run
            free = pinned(self.declared, self.sizes)
            for names, shapes in unequal_namesakes(free, trials[0].shapes, trials[-1].shapes):
                with suppress(RunError):
                    if self.clock.has_time():
                        trials.append(replace(self._pair(shapes)[0], unequal_dims=names))
        trials += self._overriding(trials[0])
        with suppress(RunError):  # pinned sizes may keep a cache from growing
            trials += list(self._generation(trials[0])) if self.caches else []
        return trials

    def _generation(self, first: Trial) -> Iterator[Trial]:
        """Runs a few steps, each on the caches that the one before has left."""
        declared = {i.name: declared_shape(i) or () for i in pinned(self.declared, self.sizes)}
        grows, results = any(cache.axis is not None for cache in self.caches), Tensors()
        for length in _GENERATED:
            shapes = step_shapes(declared, self.caches, length) if grows else first.shapes
            feeds = random_feeds(self.first.graph, shapes, 2 * length, SIGNED, self.integers)
            # A merged decoder returns its encoder's caches empty, and the caller keeps the old.
            fed = {c.past: c.present for c in self.caches if np.size(results.get(c.present, ()))}
            feeds |= {past: results[present] for past, present in fed.items()}
            results = self.first.run(feeds)
            yield Trial(feeds, results, {} if grows else first.contrast, fed_back=fed)

    def _at_sizes(self, count: int, clock: Clock) -> list[Trial]:
        """Makes two trials for each of the first `count` sizes at which the model runs."""
        job = self.first.start()
        integral = any(input_dtype(info).kind in "iu" for info in self.declared)
        candidates = list(candidate_shapes(self.declared, self.sizes, self.caches))
        if len(candidates) > 1:  # a model may never finish on a size that it was not made for
            job.timeout = clock.budget / 10
        trials, failures = list[Trial](), list[tuple[Shapes, RunError]]()
        for integers in _INTEGERS if integral else _INTEGERS[:1]:
            self.integers = integers
            for shapes in candidates:
                if len(trials) == 2 * count or ((trials or failures) and not clock.has_time()):
                    break
                clock.say(f"running {self.first.label} on {inputs_text(shapes)}")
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

    def _overriding(self, trial: Trial) -> list[Trial]:
        """Makes trials that override the inputs with a default: first floats, then the others."""
        graph, shared = self.first.graph, {value.name for value in self.second.graph.inputs}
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
                    found.append(Trial(feeds, self.first.run(feeds), trial.contrast))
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
            one, other = map(self.first.run, feeds)
            pairs.append([Trial(feeds[0], one, other), Trial(feeds[1], other, one)])
            to_itself = [compare(n, one[n], one[n], other[n], unbounded) for n in one]
            if overall(to_itself) == "equal":
                return pairs[-1]
        return pairs[0]


def _narrowed(info: onnx.ValueInfoProto, second: Subject) -> onnx.ValueInfoProto:
    """Pins those dynamic dims of an input that the second model declares as fixed."""
    twin = next((each for each in second.graph.input_types if each.name == info.name), info)
    own, other = declared_shape(info), declared_shape(twin)
    if other is None or (own is not None and len(own) != len(other)):
        return info
    if twin is not info and len(perm := second.perms.get(info.name, ())) == len(other):
        other = tuple(other[axis] for axis in inverse(perm))
    pairs = zip(own or other, other)
    pins = (b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs)
    return with_shape(info, tuple(pins))


def _nudged(default: Array, rng: np.random.Generator) -> Array:
    """Changes each element a little, and keeps its sign."""
    if default.dtype.kind != "f":
        return np.asarray(default ^ default.dtype.type(1))
    factors = rng.uniform(1.05, 1.25, default.shape)
    return np.asarray(default * factors if default.any() else factors - 1, default.dtype)

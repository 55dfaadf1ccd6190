"""`layoutopt.tune`: settles what is measured, runs the search, and checks the winner."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from layoutopt.errors import OptionError, RunError
from layoutopt.files import formats
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.optimizer import optimize
from layoutopt.options import listed
from layoutopt.runtimes.command import Command
from layoutopt.runtimes.runtime import Job, Runtime
from layoutopt.target.loader import TargetSource, load_target
from layoutopt.target.model import Target
from layoutopt.tools.check.checker import check as check_models
from layoutopt.tools.check.trials import Trials
from layoutopt.tools.count import count_transposes
from layoutopt.tools.runtime.clock import Clock
from layoutopt.tools.runtime.feeds import Feeds
from layoutopt.tools.runtime.given import Inputs
from layoutopt.tools.runtime.subject import Subject
from layoutopt.tools.tune.candidates import starting_points
from layoutopt.tools.tune.result import ORIGINAL, Tuned, TuneReport
from layoutopt.tools.tune.search import Entry, Measure, Search

_INTERFACE = (
    *("input_shape", "dim", "channels_first", "channels_last", "permute"),
    *("freeze_initializers", "opset"),
)


def tune(
    model: ModelSource | Loaded,
    *,
    measure: Measure | None = None,
    run: str | Sequence[str] | None = None,
    runtime: str | None = None,
    pattern: str | None = None,
    budget: float = 300,
    timeout: float | None = None,
    target: TargetSource | None = None,
    inputs: Inputs | None = None,
    check: bool = True,
    progress: Callable[[str], None] | None = None,
    **keywords: Any,
) -> Tuned:
    """Finds the plan that is best by a measure of your own. The argument is not changed.

    It tries the original, each built-in target, and then single changes to the best so far. A plan
    wins only if it stays ahead when it and the best so far are measured again in turn, so the
    result is never worse than the original. A plan on which the measure fails just loses. On
    KeyboardInterrupt, the best so far is returned.

    Args:
        measure: Takes the path of a model and returns a number. Lower is better.
        run: Instead, a command that prints the number last. ``{model}`` in it stands for the path.
        runtime: Instead, a runtime that can time a model or estimate its traffic. The search
            begins from its target, and the check runs in it. The keywords `provider`, `python` and
            `threads` go with it, as for `profile`.
        pattern: A regular expression that finds the number in what `run` prints. The first group
            of the last match counts.
        budget: The seconds after which no new plan is tried.
        timeout: The seconds after which one `run`, or one timing in `runtime`, fails.
        target: Starts from this target alone, and keeps its prohibitions.
        inputs: Arrays by name, or an .npz file, to time and check with instead of random ones.
        check: Takes a winner only if `layoutopt.check` finds its outputs equal to the original's.
        progress: Is called with a line of text at each step.
        keywords: Go to `optimize` for every plan. Those that change the interface, such as `dim`,
            apply to the original too, and so does `opset`.

    Raises:
        RunError: The measure failed on every candidate.
        ModelError, OptionError: As for `optimize`.
    """
    if sum(each is not None for each in (measure, run, runtime)) != 1:
        raise OptionError("say what to measure, by exactly one of --runtime, --run and measure=")
    if pattern is not None and run is None:
        raise OptionError("--pattern needs --run")
    provider, python = keywords.pop("provider", None), keywords.pop("python", None)
    threads = keywords.pop("threads", 1)
    if (provider or python) and runtime is None:
        raise OptionError("--provider and --python need --runtime")
    if keywords.get("rewrite_ops"):
        raise OptionError("tune tries the plan of --rewrite-ops by itself, so leave that flag out")
    if keywords.get("cache_layout") == "auto":
        raise OptionError("all plans must have one interface, so apply --cache-layout before tune")
    clock = Clock(budget, progress, timeout)
    given = None if target is None else load_target(target)
    checking = {"inputs": inputs, "distinct_dims": keywords.get("distinct_dims", True)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        loaded, own = load(model, lazy=True), "portable"
        original = _original(loaded, keywords)
        if run is not None:
            measure = _cost_in(Command(run, pattern), dict, clock)
        elif runtime is not None:
            opened = stack.enter_context(Runtime(runtime, provider, python, threads))
            if not {"time", "estimate"} & {*opened.abilities}:
                raise OptionError(f"{runtime} can neither time a model nor estimate its cost")
            own = opened.target
            if "run" in opened.abilities:
                checking |= {"runtime": runtime, "provider": provider, "python": python}
            else:  # no check would show a form that this compiler gets wrong
                given = given or load_target(own)

            def feeds() -> Feeds:
                return Trials([Subject(load(original.path), "the model")], clock, inputs).sample()

            measure = _cost_in(opened, cache(feeds), clock)
        assert measure is not None
        search = Search(
            lambda each: optimize(loaded, target=each, **keywords),
            measure,
            partial(check_models, **checking) if check else None,
            clock,
            Path(folder),
        )
        try:
            search.run(original, starting_points(given, own), given is not None)
            stopped = "budget" if clock.ran_out else "done"
        except KeyboardInterrupt:
            if not search.champions:
                raise
            stopped = "interrupted"
    if not search.champions:
        errors = {entry.error: f"on {entry.name}, {entry.error}" for entry in search.entries[::-1]}
        raise RunError(f"no candidate is usable: {'; '.join([*errors.values()][::-1][:2])}")
    best, warnings = search.champions[-1], list[str]()
    if error := original.error:
        warnings.append(f"the winner was not compared with the original, on which {error}")
    if best.target is None and keywords.get("max_rank"):
        warnings.append("the original won, so its ranks were not lowered")
    if best.report:
        warnings += [*best.report.warnings, *best.report.risks]
    report = TuneReport(
        best.name,
        tuple(entry.candidate() for entry in search.entries),
        stopped,
        checked=check and best.target is not None,
        warnings=(*dict.fromkeys(search.warnings), *warnings),
        interface=best.report.interface if best.report else (),
    )
    settings = best.target and _with_limits(best.target, keywords)
    return Tuned(best.draft, model, report, settings, best.file)


def _cost_in(runtime: Runtime | Command, feeds: Callable[[], Feeds], clock: Clock) -> Measure:
    """The runtime keeps the last few models loaded, since a duel measures two in turn."""
    job_for = lru_cache(3)(lambda path: Job(path, feeds()))

    def cost(path: Path) -> float:
        job = job_for(path)
        job.timeout = clock.limit()
        return runtime.cost(job)

    return cost


def _with_limits(target: Target, keywords: dict[str, Any]) -> Target:
    """The target that plans alone as `target` does with the keywords that a file can state."""
    skipped = listed(keywords.get("skip_rewrite") or ())
    return replace(
        target,
        max_rank=keywords.get("max_rank") or target.max_rank,
        rewrites=tuple(kind for kind in target.rewrites if kind not in skipped),
    )


def _original(loaded: Loaded, keywords: dict[str, Any]) -> Entry:
    if interface := {name: keywords[name] for name in _INTERFACE if keywords.get(name)}:
        result = optimize(loaded, exclude="*", **interface)
        return Entry(ORIGINAL, None, result._draft, result.report.after.transposes, result.report)
    return Entry(ORIGINAL, None, loaded, count_transposes(loaded), file=_whole_file(loaded))


def _whole_file(loaded: Loaded) -> Path | None:
    """The file that the model was read from, if that is binary and holds all of it."""
    path = loaded.folder.model_file
    if path is None or loaded.folder.data_files or not path.is_file():
        return None
    with path.open("rb") as file:
        return None if formats.text_form(file.read(formats.HEAD)) else path

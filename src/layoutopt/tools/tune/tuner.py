"""`layoutopt.tune`: settles what is measured, runs the search, and checks the winner."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from layoutopt.errors import OptionError, RunError
from layoutopt.files import formats
from layoutopt.files.folder import Folder
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.optimizer import optimize
from layoutopt.options import listed
from layoutopt.serde.exporter import draft_unchanged
from layoutopt.target.loader import TargetSource, load_target
from layoutopt.target.model import Target
from layoutopt.tools.check.checker import check as check_models
from layoutopt.tools.count import count_transposes
from layoutopt.tools.runtime.given import Inputs
from layoutopt.tools.tune.measures import Command, Latency
from layoutopt.tools.tune.result import ORIGINAL, Tuned, TuneReport
from layoutopt.tools.tune.search import Clock, Entry, Measure, Search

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
        runtime: Instead, ``"onnxruntime"`` or ``"openvino"``, for milliseconds on this CPU.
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
    if keywords.get("rewrite_ops"):
        raise OptionError("tune tries the plan of --rewrite-ops by itself, so leave that flag out")
    say, clock = progress or (lambda _: None), Clock(budget, timeout)
    given = None if target is None else load_target(target)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with ExitStack() as stack:
            if run is not None:
                measure = Command(run, pattern, clock.limit)
            elif runtime is not None:
                measure = stack.enter_context(closing(Latency(runtime, inputs, clock.limit)))
            assert measure is not None
            loaded = load(model, lazy=True)
            search = Search(
                lambda each: optimize(loaded, target=each, **keywords),
                measure,
                clock,
                Path(folder),
                say,
            )
            try:
                stopped = "done" if search.run(_original(loaded, keywords), given) else "budget"
            except KeyboardInterrupt:
                if not search.champions:
                    raise
                stopped = "interrupted"
        try:
            checking = {"inputs": inputs, "distinct_dims": keywords.get("distinct_dims", True)}
            best, warnings = _winner(search, checking if check else None, say)
        except KeyboardInterrupt:
            best = next(each for each in reversed(search.champions) if not each.error)
            warnings, stopped, check = ["the check was interrupted"], "interrupted", False
    if error := search.entries[0].error:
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
    draft = draft_unchanged(loaded)
    return Entry(ORIGINAL, None, draft, count_transposes(loaded), file=_whole_file(loaded))


def _whole_file(loaded: Loaded) -> Path | None:
    """The file that the model was read from, if that is binary and holds all of it."""
    folder = loaded.folder
    path = folder.model_file if isinstance(folder, Folder) and not folder.data_files else None
    if path is None or not path.is_file():
        return None
    with path.open("rb") as file:
        return None if formats.text_form(file.read(formats.HEAD)) else path


def _winner(
    search: Search, checking: dict[str, Any] | None, say: Callable[[str], None]
) -> tuple[Entry, list[str]]:
    """The last champion that passes the check, and why each later one did not."""
    original, warnings = search.entries[0], list[str]()
    if not search.champions:
        count = len(search.entries)
        which = "the only candidate" if count == 1 else f"all {count} candidates"
        raise RunError(f"the measure failed on {which}; on the original, {original.error}")
    for entry in reversed(search.champions):
        if entry is original or checking is None:
            return entry, warnings
        say(f"checking {entry.name}")
        try:
            status: str = check_models(original.path, entry.path, **checking).status
        except RunError as error:
            status = str(error)
        if status == "equal":
            return entry, warnings
        entry.error = f"the check did not pass ({status})"
        advice = "; --inputs or --no-check may help" * (status != "differs")
        warnings.append(f"{entry.name} measured better, but {entry.error}{advice}")
    raise RunError(f"the measure failed on the original, and {warnings[0]}")

"""`layoutopt.profile`: hands one or two models to a runtime, and traces its kernels to nodes."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace

from layoutopt.errors import OptionError, RunError
from layoutopt.files.load import Loaded, ModelSource, load
from layoutopt.interface.inputs import InputShapes
from layoutopt.runtimes.runtime import Job, Runtime
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.tools.check.trials import Trials
from layoutopt.tools.explain.explainer import Analysis
from layoutopt.tools.explain.provenance import Provenance, exchanges
from layoutopt.tools.graphs import title_of
from layoutopt.tools.profile.result import Move, Profile
from layoutopt.tools.runtime.clock import Clock
from layoutopt.tools.runtime.given import Inputs
from layoutopt.tools.runtime.subject import Subject, shapes_of


def profile(
    model: ModelSource | Loaded,
    other: ModelSource | Loaded | None = None,
    *,
    runtime: str = "onnxruntime",
    provider: str | None = None,
    python: str | None = None,
    threads: int = 1,
    input_shape: InputShapes | None = None,
    dim: Mapping[str, int] | None = None,
    inputs: Inputs | None = None,
    budget: float = 600,
    explain: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Profile:
    """Asks a real runtime what it executes for a model, and how much of its time is layout.

    Args:
        other: A second form of the model, which gets the same inputs and is timed in turn.
        runtime: One of those that ``layoutopt runtimes`` lists.
        provider: An execution provider of onnxruntime, such as ``"CUDA"``.
        python: The interpreter of another environment, which has the runtime.
        threads: How many the runtime may use. 0 gives it all cores.
        input_shape, dim, inputs: As for `check`. By default, the inputs are random.
        budget: The seconds that one step, such as converting a model, may take.
        explain: Gives the moves of the last model their advice, which takes as long as `explain`.
        progress: Is called with a line of text before each long step.

    Raises:
        RunError: The runtime refused every model, crashed on it or ran out of time.
        ModelError, OptionError: A model is unreadable, an option is bad or the runtime missing.
    """
    clock = Clock(budget, progress)
    models = [load(each, lazy=True) for each in (model, other) if each is not None]
    subjects = [
        Subject(_with_names(each), title_of(each, unnamed), models[0], budget)
        for each, unnamed in zip(models, ("the model", "the result"))
    ]
    trials = Trials(subjects, clock, inputs, input_shape, dim)
    with Runtime(runtime, provider, python, threads) as opened:
        if "kernels" not in opened.abilities:
            raise OptionError(f"{runtime} does not list its kernels")
        feeds, found = trials.sample(), []
        jobs = [subject.job(opened, feeds) for subject in subjects]
        for subject, job in zip(subjects, jobs):
            clock.say(f"profiling {subject.label} in {runtime}")
            found.append(_inspected(subject, opened, job))
        if not (taken := [index for index, each in enumerate(found) if not each.error]):
            raise RunError(f"could not profile {found[0].model}: {found[0].error}")
        times = opened.times([jobs[i] for i in taken]) if "time" in opened.abilities else []
    for index, rounds in zip(taken, times):
        found[index] = replace(found[index], milliseconds=statistics.median(rounds))
    if explain and any(move.node for move in found[-1].moves):
        clock.say("explaining the moves")
        advice = _advice(models[-1], opened.target)
        moves = (replace(move, advice=advice.get(move.node, ())) for move in found[-1].moves)
        found[-1] = replace(found[-1], moves=tuple(moves))
    ratio = statistics.median(b / a for a, b in zip(*times)) if len(times) == 2 else None
    return replace(found[0], other=found[1] if found[1:] else None, time_ratio=ratio)


def _with_names(loaded: Loaded) -> Loaded:
    """A copy in which the nodes have names, since a runtime names its kernels after them."""
    copy = Loaded(deepcopy(loaded.proto), loaded.folder)
    nodes = list(import_model(copy).nodes())
    taken = {node.name for node in nodes}
    for node in nodes:
        if node.proto and node.label not in taken:
            node.proto.name = node.label
    return copy


def _inspected(subject: Subject, runtime: Runtime, job: Job) -> Profile:
    shapes = shapes_of(job.feeds)
    blank = Profile(subject.label, runtime.name, runtime.version, runtime.target, shapes)
    has_run = False
    try:
        if "time" in runtime.abilities:
            runtime.run(job)  # alone, so that a failure is laid to the right model
            has_run = True
        found = runtime.inspect(job)
    except RunError as error:
        if has_run:
            return replace(blank, warning=f"its kernels are unknown, since {error}")
        return replace(blank, error=str(error))
    nodes = list(subject.model.nodes())
    names = {value.name: node for node in nodes for value in node.outputs if value}
    names |= {node.label: node for node in nodes}

    def traced(kernel: str) -> str | None:
        """Runtimes add endings, such as ``_nchwc``. A kernel that ends in a number is new."""
        while kernel not in names and (shorter := re.match(r"(.+)[_/]\w*[a-zA-Z]$", kernel)):
            kernel = shorter[1]
        return names[kernel].label if kernel in names else None

    timed = [] if found.estimates else [each for each in found.kernels if each.cost]
    total, by_node = sum(each.cost or 0 for each in timed), defaultdict[str, float](float)
    for kernel in timed:
        if node := traced(kernel.name):
            by_node[node] += kernel.cost or 0
    kernels = [*(found.transposes or ()), *found.reorders]
    moves = [
        Move(op, name, traced(name), size, (cost or 0) / total if total else None)
        for op, name, size, cost in sorted(kernels, key=lambda k: -(k.cost or k.bytes or 0))
    ]
    return replace(
        blank,
        layout_share=sum(each.cost or 0 for each in kernels) / total if total else None,
        shuffle_share=sum((k.cost or 0) / total for k in timed if k.op == "ShuffleChannels"),
        executed_transposes=None if found.transposes is None else len(found.transposes),
        reorders=len(found.reorders),
        cpu_ops=found.cpu_ops,
        partitions=found.partitions,
        off_accelerator=dict(Counter(found.refused).most_common()),
        estimates=found.estimates,
        moves=tuple(moves),
        node_milliseconds=dict(by_node),
    )


def _advice(loaded: Loaded, target: str) -> dict[str | None, tuple[str, ...]]:
    """Says, for each Transpose of the model by its name, what removes it or else what holds it."""
    analysis = Analysis(loaded, {"target": target})
    infer_shapes(given := import_model(loaded))
    advice: dict[str | None, tuple[str, ...]] = {}
    for old, new in exchanges(Provenance(given, analysis.provenance.given), analysis.provenance):
        trade = f", by trading {len(old)} for {len(new)} new" if new else ""
        lines = [f"fix: layoutopt --target {target} removes it{trade}"]
        if len(old) == len(new) == 1:
            stays = analysis.remaining[new[0]]
            lines = [f"from {stays.before}", f"to {stays.after}", f"fix: {stays.advice()[0]}"]
        advice |= dict.fromkeys((node.label for node in old), tuple(lines))
    return advice

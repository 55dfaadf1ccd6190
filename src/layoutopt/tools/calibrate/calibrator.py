"""Asks the questions in the order of their use, and makes a target of the answers."""

from __future__ import annotations

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from layoutopt.errors import OptionError, RunError
from layoutopt.files.atomic import write_bytes
from layoutopt.rules.traits import ALL_REWRITES, TARGET_REWRITES
from layoutopt.runtimes.command import Command
from layoutopt.runtimes.runtime import Runtime
from layoutopt.target.loader import TargetSource, builtin_names, load_target, target_text
from layoutopt.target.model import FORBIDDEN, Refusal, Target
from layoutopt.tools.calibrate.asking import Answer, Asker, OutOfTime
from layoutopt.tools.calibrate.fit import Fit, Sample, best_facts, fit, unseen_errors
from layoutopt.tools.calibrate.probes import Probe, cost_probes, form_probes, limit_probes

_BATCH = 8
_FOR_FITTING = 0.1  # of the budget
_FORM_SIZES = 3
_FALLBACK = 20  # a limit's probe that costs so many times the usual has left the accelerator
_CLEAR_CHANGE = 0.04
_WORST_ERROR = 0.3  # if half of the unseen probes are further off, the rates are not used


@dataclass(frozen=True)
class Calibration:
    """A target that was learned from a toolchain, and how far it can be trusted."""

    _target: Target
    probes: int
    """How many graphs the toolchain was asked about."""
    errors: tuple[float, ...]
    """For each probe, the share by which a fit that had not seen it missed its cost."""
    unmeasured: tuple[str, ...]
    """What keeps the value of the target that it started from."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the target file."""
        portable = load_target("portable")
        is_careful = all(map(self._target.forbids, filter(portable.forbids, portable.traits)))
        write_bytes(
            path, target_text(self._target, "portable" if is_careful else "fewest").encode()
        )

    def notes(self) -> list[str]:
        """What was learned, in a few lines."""
        target = self._target
        refused = dict.fromkeys(f"some {e.op}" if e.op else e.when for e in target.refuses)
        lines = [
            f"asked about {self.probes:,} graphs",
            f"kernels: {target.kernel_layout} {', '.join(target.turned_ops)}".rstrip(),
            f"highest rank: {target.max_rank or 'no limit found'}",
            f"avoids: {', '.join(refused) or 'nothing'}",
            f"fails or gives wrong numbers on: {', '.join(target.mishandles) or 'none'}",
            f"rewrites: {', '.join(target.rewrites) or 'none'}",
        ]
        if self.errors:
            half, most = np.quantile(self.errors, [0.5, 0.9])
            lines.append(
                f"of the graphs that the fit did not see, it predicts half within {half:.0%}, "
                f"and nine in ten within {most:.0%}"
            )
        return lines + [f"not measured: {each}" for each in self.unmeasured]


def calibrate(
    *,
    runtime: str | None = None,
    run: str | Sequence[str] | None = None,
    pattern: str | None = None,
    provider: str | None = None,
    python: str | os.PathLike[str] | None = None,
    target: TargetSource | None = None,
    budget: float = 600,
    least_margin: float = 0,
    progress: Callable[[str], None] | None = None,
) -> Calibration:
    """Learns a target from a `runtime`, or from a command to `run` that prints a model's cost.

    `pattern`, `provider` and `python` are as for `tune`. What is not measured within `budget`
    seconds keeps its value in `target`, which is by default the runtime's built-in one, or else
    the portable one. `least_margin` widens the margin, as for a file that other machines will use.
    Raises RunError if the toolchain fails even on the simplest graph.
    """
    if (runtime is None) == (run is None):
        raise OptionError("give either a runtime or a command to run")
    if not 0 < budget < math.inf or not 0 <= least_margin < math.inf:
        raise OptionError("the budget must be a positive number, and the margin not negative")
    deadline, progress = time.monotonic() + budget, progress or (lambda _: None)
    with ExitStack() as stack:
        tool = (
            Command(run, pattern) if run is not None else Runtime(runtime or "", provider, python)
        )
        is_builtin = isinstance(tool, Runtime) and not provider
        own = tool.target if isinstance(tool, Runtime) and is_builtin else "portable"
        start = load_target(target or own)
        if isinstance(tool, Runtime):
            label = f"{runtime} {stack.enter_context(tool).version}"
            start = replace(start, measured_with=label, consumer=start.consumer or tool.name)
        if isinstance(tool, Command) or not start.consumer:
            start = replace(start, description="", measured_with="a command", consumer="")
        folder = Path(stack.enter_context(TemporaryDirectory()))
        study = _Study(Asker(tool, folder, deadline - _FOR_FITTING * budget), start, progress)
        with suppress(OutOfTime):
            study.ask()
    progress("fitting")
    return study.result(deadline, least_margin)


class _Pair(NamedTuple):
    """A probe without and with a form."""

    old: Sample
    new: Sample
    bytes: int

    @property
    def ratio(self) -> float:
        return (self.new.answer.cost or 0) / (self.old.answer.cost or 1)

    def excess(self, target: Target, found: Fit) -> float:
        """What the form cost beyond the prediction, in Transposes of its data."""
        was, now = (each.predicted(target, found.rates) for each in (self.old, self.new))
        surprise = self.ratio - now / (was or 1)
        is_clear = surprise > max(target.margin, _CLEAR_CHANGE)
        return surprise * was / (found.unit * self.bytes) if is_clear else 0


class _Study:
    """The answers so far."""

    def __init__(self, asker: Asker, start: Target, progress: Callable[[str], None]) -> None:
        self.asker, self.target, self.progress = asker, start, progress
        self.samples: list[Sample] = []
        self.forms: dict[str, list[_Pair]] = defaultdict(list)
        self.open = dict.fromkeys(["the limits", "the rates and the kernels", "the forms"])

    def ask(self) -> None:
        try:
            (plain,) = self.asker.ask([Probe("plain", "plain", "y = Sigmoid(x)").model()])
        except OutOfTime:
            raise RunError("the budget ran out before even the simplest graph was done") from None
        if plain.failure:
            raise RunError(f"even on the simplest graph, {plain.failure}")
        if self.asker.can("placement") or not self.asker.tool.abilities:
            self._ask_limits(plain)
        del self.open["the limits"]
        for size, probes in enumerate(cost_probes()):
            for start in range(0, len(probes), _BATCH):
                self.progress(f"measuring costs, pass {size + 1}: {probes[start].name}")
                models = [probe.model() for probe in probes[start : start + _BATCH]]
                answers = zip(models, self.asker.ask(models))
                self.samples += [
                    Sample(m, a) for m, a in answers if not a.failure and not a.cpu_ops
                ]
            self.open.pop("the rates and the kernels", None)
            if size < _FORM_SIZES:
                self._ask_forms(size)
            self.open.pop("the forms", None)
            if not self.asker.gives_costs:
                return

    def _ask_limits(self, plain: Answer) -> None:
        axes: dict[str, dict[int, bool]] = {}
        for probe, shown in limit_probes():
            self.progress(f"looking for limits: {shown.op or f'rank {shown.rank}'}")
            (answer,) = self.asker.ask([probe.model()])
            is_dear = bool(plain.cost) and (answer.cost or 0) > _FALLBACK * (plain.cost or 0)
            is_refused = bool(answer.failure or (answer.cpu_ops or 0) > (plain.cpu_ops or 0))
            is_refused |= is_dear and not self.asker.can("placement")
            if shown.axes:
                (tried := axes.setdefault(shown.op, {}))[shown.axes[0]] = not is_refused
                is_refused = len(tried) == 4 and not all(tried.values())
                shown = Refusal(shown.op, axes=tuple(axis for axis in tried if tried[axis]))
            if is_refused and shown.rank:
                rank = min(self.target.max_rank or shown.rank, shown.rank - 1)
                self.target = replace(self.target, max_rank=rank)
            elif is_refused and shown not in self.target.refuses:
                self.target = replace(self.target, refuses=(*self.target.refuses, shown))

    def _ask_forms(self, size: int) -> None:
        for probe, changed in form_probes(size):
            if not self.target.forbids(probe.name):
                self.progress(f"trying forms: {probe.name}")
                old, new = self.asker.ask([model := probe.model(), changed], run=True)
                if not old.failure and (new.failure or _differ(old, new)):
                    mishandles = tuple(sorted({*self.target.mishandles, probe.name}))
                    self.target = replace(self.target, mishandles=mishandles)
                elif old.cost and new.cost and (new.cpu_ops or 0) <= (old.cpu_ops or 0):
                    pair = _Pair(Sample(model, old), Sample(changed, new), probe.bytes)
                    self.forms[probe.name].append(pair)

    def result(self, deadline: float, least_margin: float) -> Calibration:
        can, errors, unmeasured = self.asker.can, [], [*self.open]
        unit = "traffic" if can("estimate") else "time" if can("time") else "cost"
        target = replace(self.target, unit=unit)
        samples = self.samples + [pair.new for pairs in self.forms.values() for pair in pairs]
        samples = [each for each in samples if not each.is_refused(target)]
        if "the rates and the kernels" not in self.open:
            target = best_facts(samples, target, deadline)
            if len({each.answer.cost for each in samples if each.answer.cost}) < 2:
                unmeasured = [*unmeasured, "the rates, since it gives no costs that differ"]
            elif np.median(errors := unseen_errors(samples, target)) > _WORST_ERROR:
                target = self.target
                unmeasured = [*unmeasured, "the rates, since no fit explains the costs"]
            else:
                margin = max(round(float(np.median(errors)), 2), least_margin)
                target = self._priced(replace(target, margin=margin), fit(samples, target))
        kinds = tuple(kind for kind in target.rewrites if not target.forbids(kind))
        target = replace(target, rewrites=kinds)
        return Calibration(target, self.asker.asked, tuple(errors), tuple(unmeasured))

    def _priced(self, target: Target, found: Fit) -> Target:
        """A rewrite is used only if it paid in a probe that was made for it to pay in."""
        forbidden = {name: FORBIDDEN for name in target.traits if target.forbids(name)}
        traits = {**load_target("fewest").traits, "parts-fused-pair": 1, **forbidden}
        kinds = {*target.rewrites, "fold-shapes"}
        hazards = {name for each in builtin_names() for name in load_target(each).mishandles}
        for name, pairs in self.forms.items():
            ratios = [pair.ratio for pair in pairs]
            pays = np.median(ratios) < 1 - _CLEAR_CHANGE and max(ratios) < 1 - _CLEAR_CHANGE / 2
            excess = np.median([pair.excess(target, found) for pair in pairs])
            if excess and name not in TARGET_REWRITES:  # those are used wherever they match
                traits[name] = round(float(excess), 2)
            if name in ALL_REWRITES and (name not in hazards or self.asker.can("run")):
                kinds = kinds | {name} if pays else kinds - {name}
        if "fuse-norm" in kinds:  # each would undo the other
            kinds.discard("layer-norm")
        return replace(
            target,
            objective="cost",
            rates=found.rates_for_a_target(),
            traits=traits,
            rewrites=tuple(sorted(kinds)),
        )


def _differ(old: Answer, new: Answer) -> bool:
    pairs = zip((old.outputs or {}).values(), (new.outputs or {}).values())
    return any(a.shape != b.shape or not abs(a - b).max() <= 0.02 * abs(a).max() for a, b in pairs)

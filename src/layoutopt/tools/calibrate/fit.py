"""Finds the rates, and the facts about kernels, that best explain what the probes cost."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from layoutopt.files.load import load
from layoutopt.ir.dtypes import nominal_bytes
from layoutopt.ir.orders import Move
from layoutopt.options import Options
from layoutopt.plan.price import CostModel
from layoutopt.rules.traits import ABSORBED, PUSHES
from layoutopt.serde.importer import import_model
from layoutopt.shapes.infer import infer_shapes
from layoutopt.target.execution import execution_of, step_of
from layoutopt.target.features import FEATURES, Reorder, move_features
from layoutopt.target.model import Target
from layoutopt.tools.calibrate.asking import Answer
from layoutopt.tools.calibrate.probes import probed_ops

Rates = dict[str, float]

_FOLDS = 5
_LEAST_MOVE = 0.25  # of a swap or a layer. Were a move free, plans would add some for no reason
_PER_MISCOUNT = 0.25  # a Transpose too many or too few is as bad as a cost that is so far off
_CLEAR = 0.01  # the share of the loss that another fact must save to be believed
_KERNELS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")
_TILES = ((), (8, 4, 32), (4,), (8,), (16,), (32,))


class Prediction(NamedTuple):
    features: Counter[str]
    moves: tuple[int, int]
    """How many Transposes and reorders would run, with those to channels last and without."""


class Sample:
    """A probe with its answer."""

    def __init__(self, model: onnx.ModelProto, answer: Answer) -> None:
        self.model, self.answer = import_model(load(model)), answer
        infer_shapes(self.model)
        self._words = {*PUSHES, *(node.op for node in self.model.nodes())}
        self._known: dict[object, Prediction] = {}

    def under(self, target: Target) -> Prediction:
        """Most facts bear on few probes, so a prediction is kept for those that bear on this."""
        lists = (self._words.intersection(x) for x in (target.kernel_ops, target.pushes_through))
        facts = target.kernel_layout, target.kernel_channels, target.absorbs, target.tile
        if (key := (facts, *map(frozenset, lists))) not in self._known:
            self._known[key] = self._predict(target)
        return self._known[key]

    def _predict(self, target: Target) -> Prediction:
        costs, execution = CostModel(Options(target)), execution_of(self.model, target)
        found, moves = Counter({"each run": 1}), [m for m in execution.moves if not m.is_absorbed]
        for move in moves:
            found.update(move_features(move.step, nominal_bytes(move.value), target.tile))
        for node in (node for node in self.model.nodes() if not step_of(node)):
            features = dict(costs.features(node, execution.pushed.get(node, ())))
            if "other_byte" in features:  # these ops have little in common
                features[f"other_byte {node.op}"] = features.pop("other_byte")
            found.update(features)
        steps = [move.step for move in moves if isinstance(move.step, Move | Reorder)]
        to_last = sum(isinstance(step, Reorder) and step.is_last for step in steps)
        return Prediction(found, (len(steps), len(steps) - to_last))

    def is_refused(self, target: Target) -> bool:
        """Its cost is then that of leaving the accelerator, and says nothing of the rates."""
        return bool(CostModel(Options(target)).price_of(self.model).violations)

    def miscount(self, target: Target) -> int:
        real, expected = self.answer.moves, self.under(target).moves
        return 0 if real is None else min(*(abs(real - each) for each in expected), 4)

    def predicted(self, target: Target, rates: Rates) -> float:
        return sum(
            rates.get(name, 0) * amount for name, amount in self.under(target).features.items()
        )


class Fit(NamedTuple):
    rates: Rates
    """In the toolchain's own unit."""
    errors: list[float]
    """For each sample with a cost, the share by which the prediction is off."""

    @property
    def unit(self) -> float:
        """What a byte in a Transpose costs. If that is next to nothing, another rate stands in."""
        per_byte = max(rate for name, rate in self.rates.items() if "byte" in name)
        transposed = self.rates.get("transpose_byte", 0) + self.rates.get("swap_byte", 0)
        return max(transposed, per_byte / 100, max(self.rates.values()) / 1e8) or 1

    def rates_for_a_target(self) -> Rates:
        others = [rate for name, rate in self.rates.items() if name.startswith("other_byte")]
        rates = self.rates | {"other_byte": float(np.median(others or [0]))}
        for name in rates.keys() & {"transpose_byte", "reorder_byte", "reorder_last_byte"}:
            rates[name] = max(rates[name], _LEAST_MOVE * self.unit)
        calls = rates.get("transpose", 0), rates.get("reshape", 0), _LEAST_MOVE * rates["layer"]
        rates["transpose"] = max(calls)
        return {name: float(f"{rates.get(name, 0) / self.unit:.3g}") for name in FEATURES}


def fit(samples: Sequence[Sample], target: Target) -> Fit:
    """Least squares on the relative errors, in which a sample that is far off counts for less."""
    timed = [each for each in samples if each.answer.cost]
    works = [each.under(target).features for each in timed]
    names = sorted({name for work in works for name, amount in work.items() if amount})
    if not names:
        return Fit({}, [])
    matrix = np.array([[work[name] for name in names] for work in works], float)
    matrix /= np.array([[each.answer.cost] for each in timed])
    matrix, weights = matrix / (scales := np.linalg.norm(matrix, axis=0)), np.ones(len(timed))
    for _ in range(4):
        solution = _non_negative(matrix * weights[:, None], weights)
        errors = np.abs(matrix @ solution - 1)
        weights = np.maximum(errors, max(np.median(errors), 1e-3)) ** -0.5
        weights /= weights.max()
    return Fit(dict(zip(names, (solution / scales).tolist())), errors.tolist())


def _non_negative(matrix: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """Lawson and Hanson's least squares with no negative unknown."""
    gram, moment = matrix.T @ matrix + 1e-9 * np.eye(matrix.shape[1]), matrix.T @ wanted
    solution, free = np.zeros(len(moment)), np.zeros(len(moment), bool)
    for _ in range(3 * len(moment)):
        if (slopes := np.where(free, 0, moment - gram @ solution)).max() < 1e-9:
            break
        free[slopes.argmax()] = True
        while free.any():
            trial = np.zeros(len(moment))
            trial[free] = np.linalg.solve(gram[np.ix_(free, free)], moment[free])
            if not (below := trial < 0).any():
                solution = trial
                break
            solution += (solution[below] / (solution - trial)[below]).min() * (trial - solution)
            free &= solution > 1e-12
    return solution


def unseen_errors(samples: Sequence[Sample], target: Target) -> list[float]:
    """For each sample, how far off a fit is that was made without it."""
    timed, errors = [each for each in samples if each.answer.cost], []
    for fold in range(_FOLDS):
        rates = fit([each for i, each in enumerate(timed) if i % _FOLDS != fold], target).rates
        for each in timed[fold::_FOLDS]:
            errors.append(abs(each.predicted(target, rates) / (each.answer.cost or 1) - 1))
    return errors


def best_facts(samples: Sequence[Sample], target: Target, deadline: float) -> Target:
    """Changes one fact after another, wherever that explains the answers clearly better."""

    def loss(trial: Target) -> float:
        errors = sum(min(error, 1) for error in fit(samples, trial).errors)
        return errors + _PER_MISCOUNT * sum(each.miscount(trial) for each in samples)

    least, start = loss(target), None
    while target is not start:
        start = target
        for key, options in takewhile(lambda _: time.monotonic() < deadline, _questions(start)):
            trials = [replace(target, **changes) for changes in _changes(target, key, options)]
            for score, trial in sorted(zip(map(loss, trials), trials), key=lambda x: x[0])[:1]:
                if score < least - max(_CLEAR * least, 0.05):
                    least, target = score, trial
    return target


def _questions(target: Target) -> Iterator[tuple[str, Sequence[Any]]]:
    yield "kernel_layout", ("channels-first", "channels-last", "blocked")
    yield "tile", () if target.unit == "time" else _TILES
    yield from (("absorbs", [name]) for name in ABSORBED)
    yield from (("pushes_through", [name]) for name in (*PUSHES, "Split", *probed_ops()))
    yield from (("kernel_ops", [op]) for op in probed_ops())
    yield "kernel_channels", (1, 4, 8)


def _changes(target: Target, key: str, options: Sequence[Any]) -> Iterator[dict[str, Any]]:
    now = getattr(target, key)
    for option in options:
        if key == "kernel_layout" and option != now:
            ops = () if option == "channels-first" else target.kernel_ops or _KERNELS
            ranks = (4,) if option == "blocked" else Target.kernel_ranks
            for pushes in (), ("elementwise", "Concat"), ("elementwise", "Concat", "eagerly"):
                changes = {"kernel_ops": ops, "kernel_ranks": ranks, "pushes_through": pushes}
                yield {key: option, **changes}
        elif key in ("tile", "kernel_channels") and option != now:
            yield {key: option}
        elif len(options) == 1 and (key == "absorbs" or target.turned_ops):
            yield {key: tuple(sorted({*now} ^ {option}))}

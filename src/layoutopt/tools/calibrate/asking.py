"""Puts probes to a runtime or a command, for as long as the budget lasts."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from layoutopt.errors import RunError
from layoutopt.runtimes.command import Command
from layoutopt.runtimes.drivers import Arrays
from layoutopt.runtimes.runtime import Job, Runtime
from layoutopt.tools.calibrate.probes import Probe

_SECONDS_EACH = 0.06
_LONGEST_WAIT = 120
_YARDSTICK = Probe("yardstick", "tokens", "a = MatMul(x, random[$C,$C]); y = Softmax(a)")


class OutOfTime(Exception):
    """The budget is spent."""


@dataclass
class Answer:
    """What a toolchain says of one model. None stands for what it cannot tell."""

    failure: str = ""
    cost: float | None = None
    moves: int | None = None
    """How many Transposes and reorders it executes."""
    cpu_ops: int | None = None
    outputs: Arrays | None = None


class Asker:
    def __init__(self, tool: Runtime | Command, folder: Path, deadline: float) -> None:
        self.tool, self.folder, self.deadline, self.asked = tool, folder, deadline, 0
        self.can: Callable[[str], bool] = tool.abilities.__contains__
        self.gives_costs = not tool.abilities or self.can("time") or self.can("estimate")
        self._pace: float | None = None

    def ask(self, models: Sequence[onnx.ModelProto], run: bool = False) -> list[Answer]:
        """Models that are asked together are timed in turn, so their times compare best."""
        jobs, answers = [], []
        for model in models:
            jobs.append(self._job(model))
            try:
                answers.append(self._answer(jobs[-1], run))
            except RunError as error:
                if time.monotonic() >= self.deadline:
                    raise OutOfTime from error
                answers.append(Answer(str(error)))
        if isinstance(self.tool, Runtime) and self.can("time"):
            with suppress(RunError):  # they then have no cost
                self._time(self.tool, [(j, a) for j, a in zip(jobs, answers) if not a.failure])
        for job in jobs:
            job.model.unlink(missing_ok=True)
        return answers

    def _job(self, model: onnx.ModelProto) -> Job:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        self.asked += 1
        onnx.save(model, path := self.folder / f"probe{self.asked}.onnx")
        data = model.graph.input[0]
        shape = [dim.dim_value for dim in data.type.tensor_type.shape.dim]
        feeds = {data.name: np.random.default_rng(0).normal(size=shape).astype(np.float32)}
        return Job(path, feeds, min(left, _LONGEST_WAIT))

    def _answer(self, job: Job, run: bool) -> Answer:
        if isinstance(self.tool, Command):
            cost = self.tool.cost(job)
            return Answer(cost=cost) if 0 <= cost < math.inf else Answer(f"it printed {cost}")
        found = self.tool.inspect(job)
        count = None if found.transposes is None else len(found.transposes) + len(found.reorders)
        outputs = self.tool.run(job) if run and self.can("run") else None
        return Answer("", found.estimates.get("traffic_bytes"), count, found.cpu_ops, outputs)

    @cached_property
    def _yardstick(self) -> Job:
        return self._job(_YARDSTICK.model())

    def _time(self, runtime: Runtime, asked: list[tuple[Job, Answer]]) -> None:
        """A machine's speed drifts, so each time is taken relative to one model's in that round."""
        jobs = [self._yardstick, *(job for job, _ in asked)]
        pace, *rounds = np.array(runtime.times(jobs, _SECONDS_EACH * len(jobs)))
        self._pace = self._pace or float(np.median(pace))
        for (_, answer), times in zip(asked, rounds):
            answer.cost = float(np.median(times / pace)) * self._pace

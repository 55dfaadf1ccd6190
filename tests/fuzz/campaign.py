"""Checks many seeds in a second process, since onnxruntime crashes on some valid models."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from layoutopt import driver

from .generate import generate
from .oracle import Failure, check, run_optimized_original, run_original
from .runtime import CannotRun

_SECONDS_PER_CALL = 120


class Verdict(NamedTuple):
    outcome: str
    """``improved``, ``unchanged``, ``unrunnable`` or ``failed``."""
    failure: Failure | None = None
    rewrites: frozenset = frozenset()


def _limited(function, *arguments):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller
    signal.alarm(_SECONDS_PER_CALL)  # ends the process, which the caller sees as a crash
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


def verdict_on(case):
    try:
        report = check(case)
    except CannotRun:
        return Verdict("unrunnable")
    except Failure as failure:
        return Verdict("failed", failure)
    outcome = "unchanged" if report.before == report.after else "improved"
    return Verdict(outcome, rewrites=frozenset(each.kind for each in report.rewritten))


def verdict_with_lost_gains(case):
    """Also fails a case for which the driver dropped a plan. That is safe, but hints at a bug."""
    rewrite, losses = driver.rewrite, []

    def watched_rewrite(stripped, *arguments):
        if stripped.frozen:
            losses.append(Failure("round dropped", sorted(map(repr, stripped.frozen))))
        step = rewrite(stripped, *arguments)
        if step.stuck:
            losses.append(Failure("round stuck", sorted(map(repr, step.stuck))))
        return step

    with mock.patch.object(driver, "rewrite", watched_rewrite):
        verdict = verdict_on(case)
    return Verdict("failed", losses[0]) if losses and not verdict.failure else verdict


def _verdict_on_seed(judge, seed, op):
    return judge(generate(seed, op))


class Sandbox:
    """A process that is replaced whenever it dies."""

    def __init__(self):
        self._pool = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def call(self, function, *arguments):
        """Raises BrokenProcessPool if the process died."""
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self._pool.submit(_limited, function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            raise

    def run_original(self, case):
        try:
            return self.call(run_original, case)
        except BrokenProcessPool as error:
            raise CannotRun("the runtime crashed") from error

    def judge(self, case, judge=verdict_on):
        try:
            return self.call(judge, case)
        except BrokenProcessPool:
            try:
                self.run_original(case)
            except CannotRun:
                return Verdict("unrunnable")
            if case.optimizer and self._crashes_optimizer(case):
                return self.judge(replace(case, optimizer=False), judge)
            return Verdict("failed", Failure("crash or hang"))

    def _crashes_optimizer(self, case):
        try:
            self.call(run_optimized_original, case)
        except BrokenProcessPool:
            return True
        return False

    def judge_seed(self, seed, op=None, judge=verdict_on, confirm=True):
        """With `confirm`, a failure counts only if it comes again in a fresh process."""
        try:
            verdict = self.call(_verdict_on_seed, judge, seed, op)
            if not (verdict.failure and confirm):
                return verdict
        except BrokenProcessPool:
            pass
        self.close()  # an earlier model may have damaged the runtime's memory
        return self.judge(generate(seed, op), judge)

"""Judges a run of the second model, measuring the first one's rounding only as far as needed."""

from collections.abc import Iterator, Sequence
from itertools import islice

from layoutopt.tools.check.compare import compare
from layoutopt.tools.check.result import Comparison
from layoutopt.tools.check.tolerance import Tolerance
from layoutopt.tools.check.trials import Trial
from layoutopt.tools.runtime.subject import Tensors

_BATCHES = (0, 8, 8, 16, 16)
"""How many more runs are measured each time that an output still differs."""


def judge(
    trial: Trial,
    actual: Tensors,
    tolerance: Tolerance,
    runs: Iterator[Tensors],
    known: Sequence[Tensors] = (),
) -> list[Comparison]:
    """Compares each output. `runs` and `known` are the first model's, rounded in other ways."""
    lost = "the second model has no output of that name"
    found = {name: Comparison(name, "differs", reason=lost) for name in trial.expected}
    pending = [name for name in trial.expected if name in actual]
    samples: list[Tensors] = []
    for batch in _BATCHES:
        samples += islice(runs, batch)
        if batch and not samples:
            break
        for name in pending:
            expected, contrast = trial.expected[name], trial.contrast.get(name)
            own = [run[name] for run in (*known, *samples)]
            found[name] = compare(name, expected, actual[name], contrast, tolerance, own)
        pending = [name for name in pending if found[name].status == "differs"]
        # Only a near miss is worth the longer batches: it may be a step that is seldom crossed.
        near = any((found[name].max_abs_error or 0) < (found[name].atol or 0) for name in pending)
        if not pending or (len(samples) > 8 and not near):
            break
    return [*found.values()]

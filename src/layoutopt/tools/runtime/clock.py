"""The time budget of a command that runs models, and its lines of progress."""

from collections.abc import Callable
from time import monotonic

from layoutopt.errors import OptionError

_LEAST_SECONDS = 5


class Clock:
    def __init__(
        self, budget: float, progress: Callable[[str], None] | None, timeout: float | None = None
    ) -> None:
        for flag, seconds in (("budget", budget), ("timeout", 1 if timeout is None else timeout)):
            if not 0 < seconds < 1e9:
                raise OptionError(f"the {flag} must be a positive number of seconds, not {seconds}")
        self.budget, self.timeout, self.say = budget, timeout, progress or (lambda _: None)
        self.end, self.longest, self.ran_out = monotonic() + budget, 0.0, False

    def has_time(self) -> bool:
        """Ask before each step that may be left out, so that `ran_out` says whether one was."""
        self.ran_out = monotonic() >= self.end
        return not self.ran_out

    def limit(self) -> float:
        """By default what is left, but so much that an ordinary run is not cut short."""
        return self.timeout or max(self.end - monotonic(), 3 * self.longest, _LEAST_SECONDS)

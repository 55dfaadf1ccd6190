"""Optimizes one model under several sets of flags, and does the work that they share only once."""

from functools import cache, partial

from layoutopt.driver import Outcome, Progress
from layoutopt.files.load import Loaded
from layoutopt.ir.copying import copy_of
from layoutopt.optimizer import Prepared, Request, import_at, narrow, plan, resolve_request
from layoutopt.tools.explain.option_changes import Changes, Keywords

_AFTER_NARROWING = ("target", "cache_layout", "channels_first", "channels_last", "permute")
"""Trials that differ only in these keywords start from the same inferred model."""


class Trials:
    """Runs the stages of `optimize`, with changes on top of the caller's own `keywords`."""

    def __init__(self, given: Loaded, keywords: Keywords) -> None:
        self.given, self.keywords = given, keywords
        self.imported = cache(partial(import_at, given))
        """This gives the model at an opset. It is shared, so only a copy may be edited."""
        self._narrowed: dict[Changes, Prepared] = {}

    def request(self, changes: Changes) -> Request:
        keywords = self.keywords
        for change in changes:
            keywords = change.apply(keywords)
        return resolve_request(**keywords)

    def narrowed(self, changes: Changes) -> Prepared:
        """Returns the model with its shapes inferred. It is shared, like the imported one."""
        key = tuple(change for change in changes if change.keyword not in _AFTER_NARROWING)
        if key not in self._narrowed:
            request = self.request(key)
            self._narrowed[key] = narrow(copy_of(self.imported(request.opset)), self.given, request)
        return self._narrowed[key]

    def run(self, changes: Changes, say: Progress) -> tuple[Prepared, Outcome]:
        return plan(self.narrowed(changes).copy(), self.request(changes), say)

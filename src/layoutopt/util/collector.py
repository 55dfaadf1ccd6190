"""Holds Python's cycle collector back while a large graph is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Pauses the collector, which would only walk the graph again and again.

    Nearly all that the pass allocates stays alive. On a large graph, those walks take as long as
    the pass itself.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

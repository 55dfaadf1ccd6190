"""Holds Python's cycle collector back while a large graph is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Nearly all that the pass allocates stays alive, so the collector would only walk it again
    and again, which on a large graph takes as long as the pass itself."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

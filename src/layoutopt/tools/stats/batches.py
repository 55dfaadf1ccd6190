"""A batch is some named arrays. Every source of data is turned into a stream of these."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from layoutopt.errors import LayoutoptError
from layoutopt.files.weights import Array
from layoutopt.ir.names import Namer

Batch = dict[str, Array]


class SourceError(LayoutoptError):
    """A source of batches cannot be read."""


def named(arrays: Iterable[tuple[str, Array]]) -> Batch:
    """A batch of labelled arrays. One without a label goes by its position.

    >>> list(named([("", np.ones(1)), ("y", np.ones(1)), ("y", np.ones(1))]))
    ['0', 'y', 'y_2']
    """
    namer = Namer(())
    return {namer.fresh(label or str(index)): array for index, (label, array) in enumerate(arrays)}


def as_batch(item: Any) -> Batch:
    """Converts an item of a caller's iterable: an array, or a mapping, list or tuple of them."""
    try:
        if isinstance(item, Mapping):
            return {str(name): np.asarray(part) for name, part in item.items()}
        several = isinstance(item, tuple) or (
            isinstance(item, list) and any(hasattr(part, "__len__") for part in item)
        )
        return named(("", np.asarray(part)) for part in (item if several else [item]))
    except (TypeError, ValueError) as error:
        raise SourceError(f"a batch cannot be read as arrays: {error}") from None

"""The defaults of `stats`. They have a module of their own so that ``--help`` needs no numpy."""

DEFAULT_URL = "zsub://127.0.0.1:7880"
DEFAULT_COUNT = 20
"""Batches to take from a source that has no end."""
DEFAULT_TIMEOUT = 10.0

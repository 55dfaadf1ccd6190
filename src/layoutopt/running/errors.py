"""The error of running a model."""

from layoutopt.errors import LayoutoptError


class RunError(LayoutoptError):
    """A model could not be run: the runtime refused it, or no inputs were found that it takes."""

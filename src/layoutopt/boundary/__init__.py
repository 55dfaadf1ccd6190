"""Edits to a model's own inputs and outputs, made before the pass runs."""

from layoutopt.boundary.freezing import freeze_initializers
from layoutopt.boundary.hints import layout_hints
from layoutopt.boundary.layouts import change_layouts

__all__ = ["change_layouts", "freeze_initializers", "layout_hints"]

"""Edits to a model's own inputs and outputs, made before the pass runs."""

"""Runs a model, and makes up inputs that it accepts."""

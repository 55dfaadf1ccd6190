"""The type and dims of every tensor, symbolic where dynamic, and the contents of small ones."""

from layoutopt.shapes.infer import infer_shapes

__all__ = ["infer_shapes"]

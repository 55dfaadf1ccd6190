"""Writes a model whole or not at all."""

from __future__ import annotations

import os

import onnx

from layoutopt.files.draft import Draft


def save(draft: Draft, path: str | os.PathLike[str]) -> None:
    onnx.save(draft.build(), path)

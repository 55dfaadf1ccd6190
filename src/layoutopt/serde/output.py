"""A model that layoutopt made, to hold in memory or to save."""

import os
from functools import cached_property

import onnx

from layoutopt.files.load import Loaded
from layoutopt.files.save import save
from layoutopt.files.stubs import filled


class ModelOutput:
    """The base of the results that hold a model. `source` is the model that the caller passed."""

    def __init__(self, draft: Loaded, source: object) -> None:
        self._draft = draft
        if not isinstance(source, bytes | str | os.PathLike | Loaded):
            self.model = filled(draft)  # copied now, since the caller may edit `source` later

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model, with all its weights in memory. `save` needs far less."""
        return filled(self._draft)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, with any edits to `model`, whole or not at all.

        Raises ModelError if it cannot be written.
        """
        draft = self._draft
        # Only the draft knows which weights were external, so it serves unless there are edits.
        if "model" in vars(self) and (not draft.folder.data_files or self.model != filled(draft)):
            draft = Loaded(self.model, draft.folder)
        save(draft, path)

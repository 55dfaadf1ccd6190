"""The evaluator that comes with onnx. It is slow, but needs nothing else installed."""

import os
from typing import Any

import onnx
from onnx.reference import ReferenceEvaluator

from layoutopt.runtimes.drivers import Arrays, Driver


class Reference(Driver):
    version = onnx.__version__

    def load(self) -> None:
        model = onnx.load(self.path, load_external_data=False)
        onnx.load_external_data_for_model(model, self.data_folder or os.path.dirname(self.path))
        self.evaluator = ReferenceEvaluator(model)

    def run(self, feeds: Arrays) -> Any:
        return self.evaluator.run(self.outputs, feeds)

"""Apple's converter, behind onnxsim's translator. Nothing is run."""

import coremltools
import onnx
from onnxsim.coreml_export import convert_to_coreml

from layoutopt.runtimes.drivers import Driver, Inspection, Kernel


class CoreMl(Driver):
    version = coremltools.__version__

    def load(self) -> None:
        self.model = convert_to_coreml(onnx.load(self.path), skip_model_load=True)

    def inspect(self) -> Inspection:
        ops = self.model._mil_program.functions["main"].operations
        kernels = [Kernel(op.op_type, op.name) for op in ops if op.op_type != "const"]
        return Inspection.of(kernels, "transpose")

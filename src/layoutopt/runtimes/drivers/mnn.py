"""MNN in float32. Only its C modules are imported: its Python converter uploads usage data."""

import math
import time
from pathlib import Path
from typing import Any

import _mnncengine as engine
import _tools
import numpy as np

from layoutopt.runtimes.drivers import Arrays, Driver, Inspection, Kernel, narrowed, printed

_FILE = "model.mnn"
expr = engine._expr


class Mnn(Driver):
    version = engine.version()

    def load(self) -> None:
        _tools.mnnconvert(["convert", "-f", "ONNX", "--modelFile", self.path, "--MNNModel", _FILE])
        if not Path(_FILE).exists():
            raise RuntimeError(f"the converter wrote no model: {printed()[-160:]}")
        dynamic, resizable, rearrange = False, True, False
        modes = expr.MemoryMode.Normal, expr.PowerMode.Normal, expr.PrecisionMode.High
        settings = dynamic, resizable, rearrange, expr.Backend.CPU, *modes, self.threads or 4
        names = [*self.feeds], self.outputs
        self.module = engine._nn.load_module_from_file(None, *names, _FILE, *settings)

    def run(self, feeds: Arrays) -> Any:
        types, arrays = {"f": expr.float, "i": expr.int}, [*map(narrowed, feeds.values())]
        inputs = [expr.const(x, [*x.shape], expr.NCHW, types[x.dtype.kind]) for x in arrays]
        unpacked = [expr.convert(each, expr.NCHW) for each in self.module.forward(inputs)]
        return [np.array(each.read()) for each in unpacked]

    def inspect(self) -> Inspection:
        """MNN runs every copy as a Raster op, whether it transposes, packs or concatenates."""
        interpreter = engine.Interpreter(_FILE)
        session = interpreter.createSession({"numThread": self.threads or 4, "precision": "high"})
        slots = [(interpreter.getSessionInput(session, n), x) for n, x in self.feeds.items()]
        for slot, array in slots:
            interpreter.resizeTensor(slot, array.shape)
        interpreter.resizeSession(session)
        types = {"f": engine.Halide_Type_Float, "i": engine.Halide_Type_Int}
        kernels: dict[str, Kernel] = {}
        starts = [0.0]

        def before(*_: object) -> bool:
            starts[0] = time.perf_counter()
            return True

        def after(results: list[Any], op: Any) -> bool:
            ms, name = 1000 * (time.perf_counter() - starts[0]), op.getName()
            new = Kernel(op.getType(), name, 4 * math.prod(results[0].getShape()), ms)
            kernels[name] = min(kernels.get(name, new), new)
            return True

        for _ in range(5):
            for slot, array in slots:
                x, plain = narrowed(array), engine.Tensor_DimensionType_Caffe
                slot.copyFrom(engine.Tensor(x.shape, types[x.dtype.kind], x, plain))
            interpreter.runSessionWithCallBackInfo(session, before, after)
        return Inspection.of([*kernels.values()], None, "Raster")

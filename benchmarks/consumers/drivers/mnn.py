"""MNN, which runs every copy as a Raster op, whether it transposes, packs or concatenates.

Only its two C modules are imported. The Python wrapper of its converter uploads usage data.
"""

import math
from pathlib import Path

import _mnncengine as engine
import _tools
import numpy as np
import onnx

from drivers import MODEL, layout_work, narrowed

CONVERTED = "model.mnn"
SUBGRAPH_OPS = {"If", "Loop", "LSTM"}
expr = engine._expr


def run(feeds, output_names):
    _tools.mnnconvert(
        ["convert", "--framework", "ONNX", "--modelFile", MODEL, "--MNNModel", CONVERTED]
    )
    if not Path(CONVERTED).exists():
        raise RuntimeError("MNN could not convert the model")
    feeds = {name: narrowed(array) for name, array in feeds.items()}
    outputs = compute(feeds, output_names)
    # Only a session can be watched, and it cannot run what MNN converts to a subgraph.
    watchable = SUBGRAPH_OPS.isdisjoint(node.op_type for node in onnx.load(MODEL).graph.node)
    return outputs, layout_work(copies(feeds)) if watchable else {}


def compute(feeds, output_names):
    dynamic, resizable, rearrange, threads = False, True, False, 1
    modes = expr.MemoryMode.Normal, expr.PowerMode.Normal, expr.PrecisionMode.Normal
    settings = dynamic, resizable, rearrange, expr.Backend.CPU, *modes, threads
    module = engine._nn.load_module_from_file(None, [*feeds], output_names, CONVERTED, *settings)
    types = {"f": expr.float, "i": expr.int}
    inputs = [expr.const(x, [*x.shape], expr.NCHW, types[x.dtype.kind]) for x in feeds.values()]
    unpacked = [expr.convert(each, expr.NCHW) for each in module.forward(inputs)]
    return [np.array(each.read()) for each in unpacked]


def copies(feeds):
    interpreter = engine.Interpreter(CONVERTED)
    session = interpreter.createSession()
    slots = [(interpreter.getSessionInput(session, name), feeds[name]) for name in feeds]
    for slot, array in slots:
        interpreter.resizeTensor(slot, array.shape)
    interpreter.resizeSession(session)
    types = {"f": engine.Halide_Type_Float, "i": engine.Halide_Type_Int}
    for slot, x in slots:
        plain = engine.Tensor_DimensionType_Caffe
        slot.copyFrom(engine.Tensor(x.shape, types[x.dtype.kind], x, plain))

    written = []

    def note(results, op):
        written.append((op.getType(), results[0].getShape()))
        return True

    interpreter.runSessionWithCallBackInfo(session, lambda inputs, op: True, note)
    return [4 * math.prod(shape) for op, shape in written if op == "Raster"]

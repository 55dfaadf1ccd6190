"""LiteRT in float32, after onnx2tf has converted the model without TensorFlow."""

import numpy as np
from ai_edge_litert import interpreter as litert
from onnx2tf.onnx2tf import convert

from drivers import MODEL, layout_work


def is_channels_first_image(array):
    return array.ndim == 4 and array.shape[1] <= 4


def run(feeds, output_names):
    """Images go in channels-last, as a TFLite user feeds them. Other inputs stay as they are."""
    kept = [name for name, array in feeds.items() if not is_channels_first_image(array)]
    convert(
        MODEL,
        output_folder_path="converted",
        keep_shape_absolutely_input_names=kept or None,
        tflite_backend="flatbuffer_direct",
        non_verbose=True,
    )
    interpreter = litert.Interpreter(
        "converted/model_float32.tflite",
        experimental_op_resolver_type=litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    for slot, array in zip(interpreter.get_input_details(), feeds.values(), strict=True):
        turned = list(slot["shape"]) != list(array.shape)
        data = np.moveaxis(array, 1, -1) if turned else array
        interpreter.set_tensor(slot["index"], data.astype(slot["dtype"]))
    interpreter.invoke()

    tensors = {each["index"]: each for each in interpreter.get_tensor_details()}
    ops = interpreter._get_ops_details()
    moved = [tensors[op["outputs"][0]] for op in ops if op["op_name"] == "TRANSPOSE"]
    sizes = [np.prod(each["shape"]) * np.dtype(each["dtype"]).itemsize for each in moved]
    outputs = [interpreter.get_tensor(slot["index"]) for slot in interpreter.get_output_details()]
    return outputs, layout_work(sizes)

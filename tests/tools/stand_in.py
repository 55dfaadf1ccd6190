"""A made-up NPU with odd costs and limits. As a command, it prints a model's cost, or fails."""

import math
import sys

import onnx

PER_CONV_PRODUCT, PER_MATMUL_PRODUCT, PER_MOVED_BYTE, PER_OTHER_BYTE = 0.02, 0.3, 5, 0.4


def cost(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    described = (*graph.input, *graph.value_info, *graph.output)
    shapes = {v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in described}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    total = 0
    for node in graph.node:
        result = shapes[node.output[0]]
        axis = next((each.i for each in node.attribute if each.name == "axis"), -1)
        if len(result) > 4 or (node.op_type == "Softmax" and axis not in (-1, len(result) - 1)):
            raise ValueError(f"cannot compile {node.op_type}")
        if node.op_type == "Conv":
            work = PER_CONV_PRODUCT * math.prod(shapes[node.input[1]][1:])
        elif node.op_type in ("MatMul", "Gemm"):
            work = PER_MATMUL_PRODUCT * shapes[node.input[0]][-1]
        else:
            rates = {"Transpose": PER_MOVED_BYTE, "Reshape": 0, "Flatten": 0}
            work = 4 * rates.get(node.op_type, PER_OTHER_BYTE)
        total += work * math.prod(result)
    return total


if __name__ == "__main__":
    print(cost(onnx.load(sys.argv[1])))

"""Peak memory of the whole command on large models, beside the bounds in docs/files.md.

Each model is made in a temporary folder (the largest needs 7 GB there) and optimized in a process
of its own. Exits 1 if a bound is exceeded. Needs a Unix.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import common

MB = 10**6


@dataclass(frozen=True)
class Case:
    """`permuted` weights between two Transposes, then `unchanged` ones, each of `megabytes`."""

    megabytes: int
    permuted: int = 1
    unchanged: int = 0
    place: str = "initializer"
    storage: str = "raw_data"
    dtype: int = TensorProto.FLOAT
    in_place: bool = False

    @property
    def shape(self):
        """Of a weight as it is stored: channels last."""
        return [1, self.megabytes, 500, 4000 if self.dtype == TensorProto.INT4 else 500]


CASES = {
    "single file, 40 weights": Case(10, permuted=20, unchanged=20),
    "single file, one weight": Case(400),
    "single file, one weight in float_data": Case(400, storage="float_data"),
    "single file, one 4-bit weight": Case(400, dtype=TensorProto.INT4),
    "single file, one Constant node": Case(400, place="constant"),
    "single file, one weight in a subgraph": Case(400, place="subgraph"),
    "single file, one weight in a function": Case(400, place="function"),
    "external, 32 weights": Case(100, 8, 24, storage="external"),
    "external, 32 weights, in place": Case(100, 8, 24, storage="external", in_place=True),
    "external, 32 weights in a subgraph": Case(100, 8, 24, "subgraph", "external"),
    "external, one weight": Case(2400, storage="external"),
}


def make_weight(case, name, folder):
    tensor = TensorProto(name=name, data_type=case.dtype, dims=case.shape)
    block = np.random.default_rng(list(name.encode())).standard_normal(MB // 4, np.float32)
    blocks = (np.roll(block, shift).tobytes() for shift in range(case.megabytes))
    if case.storage == "external":
        with open(folder / "model.onnx.data", "ab") as file:
            where = {"location": "model.onnx.data", "offset": file.tell()}
            file.writelines(blocks)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in where.items():
            tensor.external_data.add(key=key, value=str(value))
    elif case.storage == "float_data":
        for data in blocks:
            tensor.float_data.extend(np.frombuffer(data, np.float32).tolist())
    else:
        tensor.raw_data = b"".join(blocks)
    return tensor


def make_layers(case, folder):
    """The nodes that lead from x to y, and their weights."""
    nodes, weights = [], []

    def append(op, *operands, **attributes):
        last = nodes[-1].output[0] if nodes else "x"
        nodes.append(helper.make_node(op, [last, *operands], [f"t{len(nodes)}"], **attributes))

    def new_weight():
        weights.append(make_weight(case, f"w{len(weights)}", folder))
        return weights[-1].name

    append("Transpose", perm=[0, 2, 3, 1])
    for _ in range(case.permuted):
        operand = new_weight()
        if case.dtype == TensorProto.INT4:
            weights.append(helper.make_tensor("scale", TensorProto.FLOAT, [], [0.5]))
            nodes.insert(0, helper.make_node("DequantizeLinear", [operand, "scale"], ["real"]))
            operand = "real"
        append("Add", operand)
    append("Transpose", perm=[0, 3, 1, 2])
    for _ in range(case.unchanged):
        append("Add", new_weight())
        weights[-1].dims[:] = [case.shape[axis] for axis in (0, 3, 1, 2)]
    nodes[-1].output[0] = "y"
    return nodes, weights


def make_model(case, folder):
    def declare(name):
        shape = [case.shape[axis] for axis in (0, 3, 1, 2)]
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]

    nodes, weights = make_layers(case, folder)
    opsets, functions, output = [helper.make_opsetid("", 21)], [], "y"
    if case.place in ("constant", "function"):
        nodes[:0] = [helper.make_node("Constant", [], [w.name], value=w) for w in weights]
        weights = []
    if case.place == "function":
        functions = [helper.make_function("local", "F", ["x"], ["y"], nodes, opsets)]
        nodes = [helper.make_node("F", ["x"], ["y"], domain="local")]
        opsets.append(helper.make_opsetid("local", 1))
    if case.place == "subgraph":
        then = helper.make_graph(nodes, "then", [], declare("y"), weights)
        other = helper.make_graph([helper.make_node("Neg", ["x"], ["n"])], "else", [], declare("n"))
        nodes = [helper.make_node("If", ["go"], ["z"], then_branch=then, else_branch=other)]
        weights, output = [helper.make_tensor("go", TensorProto.BOOL, [], [True])], "z"
    graph = helper.make_graph(nodes, "large", declare("x"), declare(output), weights)
    model = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)
    onnx.save(model, folder / "model.onnx")


def measure(case, folder):
    # A child starts with its parent's peak, so the model is not made in this process.
    maker = multiprocessing.Process(target=make_model, args=(case, folder))
    maker.start()
    maker.join()
    size = sum(path.stat().st_size for path in folder.iterdir())
    model = folder / "model.onnx"
    output = model if case.in_place else folder / "out.onnx"
    line = [sys.executable, "-m", "layoutopt", model, "-o", output, "--json"]
    start = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE) as command:
        printed = command.stdout.read()
        _, status, usage = os.wait4(command.pid, 0)
    seconds = time.perf_counter() - start
    if status or json.loads(printed)["after"]["transposes"]:
        sys.exit(f"the weights of {case} were not permuted")
    if case.storage == "external":
        bound = (300 + 2 * case.megabytes) * MB
    else:
        bound = 150 * MB + 3 * size + 4000 * json.loads(printed)["before"]["nodes"]
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"bytes": size, "peak": peak, "bound": bound, "seconds": round(seconds, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_only_argument(parser)
    common.add_output_argument(parser, "memory")
    args = parser.parse_args()
    results, rows = {}, []
    for name in common.select(list(CASES), args.only):
        common.progress(name)
        with tempfile.TemporaryDirectory() as folder:
            found = results[name] = measure(CASES[name], Path(folder))
        figures = (found["bytes"], CASES[name].megabytes * MB, found["peak"], found["bound"])
        rows.append([name, *(f"{figure / MB:,.0f}" for figure in figures)])
    markdown = common.table(["Model", "Size", "Largest tensor", "Peak", "Bound"], rows)
    common.save_results(args.output, results, markdown)
    print(markdown)
    return int(any(found["peak"] > found["bound"] for found in results.values()))


if __name__ == "__main__":
    sys.exit(main())

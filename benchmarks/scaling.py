"""Show how time and memory grow with the size of the graph, for seven shapes of graph.

Memory is the peak beyond what the process held once its imports were done. A smaller graph is run
more often, so that each size is timed for about as long, and the mean counts: on a shared machine
the fastest of many short runs would make the growth look steeper than it is.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path

import onnx
from onnx import TensorProto, helper

import common
import running
import tools

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
SHAPE = (2, 3, 4, 5)


def declare(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, SHAPE)


class Builder:
    """A graph from the channels-first input "x" to one output of the same shape."""

    def __init__(self):
        self.nodes = []
        self.serials = itertools.count()

    def add(self, op, *inputs, **attributes):
        name = f"t{next(self.serials)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def to_last(self, x):
        return self.add("Transpose", x, perm=TO_LAST)

    def to_first(self, x):
        return self.add("Transpose", x, perm=TO_FIRST)

    def pool(self, x):
        """A layer whose layout is fixed."""
        return self.add("MaxPool", x, kernel_shape=(3, 3), pads=(1, 1, 1, 1))

    def body(self, x, op):
        """A subgraph that applies `op` to the outer tensor `x`, between two Transposes."""
        outer, self.nodes = self.nodes, []
        output = self.to_first(self.add(op, self.to_last(x)))
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, output, [], [declare(output)])

    def model(self, output):
        graph = helper.make_graph(self.nodes, "scaling", [declare("x")], [declare(output)])
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def chain(graph, size):
    """One line of activations between two Transposes."""
    x = graph.to_last("x")
    for index in range(size):
        x = graph.add(("Tanh", "Neg")[index % 2], x)
    return graph.to_first(x)


def region(graph, size):
    """Residual blocks with no fixed layer among them, so that all is one problem."""
    x = graph.to_last("x")
    for _ in range(size // 4):
        branch = graph.to_last(graph.add("Tanh", graph.to_first(x)))
        x = graph.add("Add", x, branch)
    return graph.to_first(x)


def fan_out(graph, size):
    """One tensor with a reader in every third node."""
    hub = graph.add("Relu", graph.to_last("x"))
    branches = []
    for index in range(size // 3):
        own = graph.add("LeakyRelu", hub, alpha=index / size)  # no two can be merged
        branches.append(graph.pool(graph.to_first(own)))
    return graph.add("Sum", *branches)


def wide_joins(graph, size):
    """One tensor that every node reads. Half of them meet in a Sum, and half in a Concat."""
    hub = graph.to_last(graph.pool("x"))
    branches = [graph.add("LeakyRelu", hub, alpha=index / size) for index in range(size)]
    joined = graph.add("Concat", *branches[::2], axis=3)
    mean = graph.add("ReduceMean", joined, axes=[3])
    return graph.pool(graph.to_first(graph.add("Sum", mean, *branches[1::2])))


def many_regions(graph, size):
    """Small regions between fixed layers, as in a converted network."""
    x = "x"
    for _ in range(size // 5):
        x = graph.to_last(graph.pool(x))
        x = graph.to_first(graph.add("Mul", x, graph.add("Sigmoid", x)))
    return x


def many_bodies(graph, size):
    """A line of Ifs, with a small subgraph for each branch."""
    flag = graph.add("Cast", graph.add("ReduceMax", "x", keepdims=0), to=TensorProto.BOOL)
    x = "x"
    for _ in range(size // 7):
        then_branch, else_branch = (graph.body(x, op) for op in ("Tanh", "Neg"))
        x = graph.add("If", flag, then_branch=then_branch, else_branch=else_branch)
    return x


def grid(graph, size):
    """A square mesh. Its treewidth is its side, far beyond what an exact solver can take."""
    side = math.isqrt(size)
    row = [graph.to_last(graph.pool("x")) for _ in range(side)]
    for _ in range(side):
        left = row[-1]
        for column, above in enumerate(row):
            row[column] = left = graph.add("Mean", above, left)
    return graph.add("Sum", *(graph.pool(graph.to_first(x)) for x in row))


GRAPHS = {
    build.__name__: build
    for build in (chain, region, fan_out, wide_joins, many_regions, many_bodies, grid)
}


def measure(name, size, args):
    """Each tool's figures on one graph of about `size` nodes."""
    graph = Builder()
    model = graph.model(GRAPHS[name](graph, size))
    before = running.count_ops(model)
    results, repeats = {}, args.repeats * (max(args.sizes) // size)
    args = argparse.Namespace(**vars(args) | {"repeats": repeats})
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "in.onnx"), Path(scratch, "out.onnx")
        onnx.save(model, source)
        for tool in args.tools:
            figures = tools.measure(tool, source, target, args)
            if "error" not in figures:
                left = running.count_ops(onnx.load(target))["Transpose"]
                figures["transposes"] = [before["Transpose"], left]
            results[tool] = {"nodes": before.total(), **figures}
    return results


def rows(name, tool, runs):
    """One row for each size, with its growth over the size before."""
    previous = None
    for figures in runs:
        label = [f"{name}, {tool}", f"{figures['nodes']:,}"]
        if "error" in figures:
            yield [*label, figures["error"], "", "", "", "", ""]
            continue
        now = (figures["mean_seconds"], max(figures["peak_bytes"] - figures["idle_bytes"], 1))
        growth = [f"{new / old:.1f}" for new, old in zip(now, previous)] if previous else ["", ""]
        counts = "{:,} to {:,}".format(*figures["transposes"])
        proven = {True: "yes", False: "no", None: ""}[figures.get("proven")]
        yield [*label, counts, proven, f"{now[0]:.2f}", growth[0], f"{now[1] / 1e6:.0f}", growth[1]]
        previous = now


def markdown(results):
    header = ["graph", "nodes", "Transposes", "proven", "s", "growth", "MB", "growth"]
    body = [
        row
        for name, by_tool in results.items()
        for tool, runs in by_tool.items()
        for row in rows(name, tool, runs)
    ]
    return common.table(header, body)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_only_argument(parser)
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000], metavar="NODES")
    tools.add_arguments(parser, default=["layoutopt"])
    common.add_output_argument(parser, "scaling")
    args = parser.parse_args()

    results = {}
    for name in common.select(list(GRAPHS), args.only):
        common.progress(name)
        runs = [measure(name, size, args) for size in args.sizes]
        results[name] = {tool: [run[tool] for run in runs] for tool in args.tools}
        common.save_results(args.output, results, markdown(results))
    print(markdown(results))


if __name__ == "__main__":
    main()

"""Each optimizer as a function from file to file, and a way to measure one in its own process."""

import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import common

# Each function imports its own tool, so that no other counts toward its memory.


def run_layoutopt(source, target, /, **options):
    import layoutopt

    result = layoutopt.optimize(source, **options)
    result.save(target)
    return {"proven": result.report.proven}


def run_layoutopt_rewrite(source, target):
    return run_layoutopt(source, target, rewrite_ops=True)


def run_layoutopt_probe(source, target):
    import layoutopt

    layoutopt.probe(source).save(target)


def run_layoutopt_explain(source, target):
    import layoutopt

    Path(target).write_text(str(layoutopt.explain(source)), encoding="utf-8")


def run_layoutopt_report(source, target):
    from layoutopt.cli.main import main

    status = main([str(source), "-o", str(target), "--quiet", "--report", f"{target}.html"])
    assert status == 0, status


def run_onnxruntime(source, target):
    """The basic level is the highest whose output is standard ONNX."""
    import running

    running.open_session(source, "ENABLE_BASIC", optimized_model_filepath=target)


def run_onnxsim(source, target):
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], target)


def run_onnxslim(source, target):
    import onnx
    import onnxslim

    onnx.save(onnxslim.slim(onnx.load(source)), target)


def run_tf2onnx(source, target):
    """As in its converter, a pass that fails is skipped."""
    import onnx
    from tf2onnx.graph import GraphUtil

    model = GraphUtil.optimize_model_proto(onnx.load(source))
    if model is None:
        raise RuntimeError("tf2onnx could not optimize the model")
    onnx.save(model, target)


TOOLS = {
    "layoutopt": run_layoutopt,
    "layoutopt-rewrite": run_layoutopt_rewrite,
    "onnxruntime": run_onnxruntime,
    "onnxsim": run_onnxsim,
    "onnxslim": run_onnxslim,
    "tf2onnx": run_tf2onnx,
}
VARIANTS = {
    "layoutopt-probe": run_layoutopt_probe,
    "layoutopt-explain": run_layoutopt_explain,
    "layoutopt-report": run_layoutopt_report,
    **{
        f"layoutopt-{name}": partial(run_layoutopt, target=name)
        for name in ("onnxruntime", "openvino", "qnn", "rknn", "tflite", "webgpu")
    },
}
"""Measured only when they are asked for."""
ALL_TOOLS = TOOLS | VARIANTS

TINY_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
tiny (float[1,2,3,4] x) => (float[1,2,3,4] y) {
    a = Transpose<perm = [0,2,3,1]>(x)
    b = Relu(a)
    y = Transpose<perm = [0,3,1,2]>(b)
}
"""


def add_arguments(parser, default):
    parser.add_argument("--tools", nargs="+", choices=ALL_TOOLS, default=default)
    parser.add_argument("--repeats", type=int, default=3, help="runs of each")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for all runs of one")
    parser.add_argument(
        "--max-memory",
        type=float,
        default=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2e9,
        metavar="GB",
        help="a tool that takes more is stopped (default: half of this machine's)",
    )


def write_tiny_model(folder):
    import onnx

    path = str(Path(folder, "tiny.onnx"))
    onnx.save(onnx.parser.parse_model(TINY_MODEL), path)
    return path


def measure(tool, source, target, args):
    """The time and memory that `tool` takes in a new process, or {"error": why}."""
    command = [
        sys.executable,
        __file__,
        tool,
        source,
        target,
        str(args.repeats),
        str(args.max_memory),
    ]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=args.timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"not done after {args.timeout:g} s"}
    if child.returncode < 0:
        return {"error": f"ended by signal {-child.returncode}"}
    if child.returncode:
        lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
        return {"error": lines[-1][:200]}
    return json.loads(child.stdout.splitlines()[-1])


def peak_bytes():
    # On Linux, ru_maxrss would start from the peak of the parent process.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes


def watch_memory(gigabytes):
    """End this process before it starves the machine; tf2onnx can take 50 times a file's size."""
    while peak_bytes() < gigabytes * 1e9:
        time.sleep(0.25)
    common.progress(f"stopped at {gigabytes:g} GB of memory")
    os._exit(1)


def measure_here(tool, source, target, repeats):
    """A tiny model goes first, so that imports and other one-off work are not timed."""
    run = ALL_TOOLS[tool]
    with tempfile.TemporaryDirectory() as scratch:
        run(write_tiny_model(scratch), f"{scratch}/out.onnx")
    figures = {"idle_bytes": peak_bytes()}
    wall, cpu = [], []
    for _ in range(repeats):
        start, cpu_start = time.perf_counter(), time.process_time()
        figures |= run(source, target) or {}
        wall.append(time.perf_counter() - start)
        cpu.append(time.process_time() - cpu_start)
        figures.setdefault("peak_bytes", peak_bytes())
    times = {"seconds": min(wall), "mean_seconds": sum(wall) / repeats, "cpu_seconds": min(cpu)}
    return times | figures


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    tool, source, target, repeats, gigabytes = sys.argv[1:]
    threading.Thread(target=watch_memory, args=[float(gigabytes)], daemon=True).start()
    try:
        print("\n" + json.dumps(measure_here(tool, source, target, int(repeats))))
    except Exception as error:  # a tool's failure is its result for this model
        sys.exit(common.describe(error))

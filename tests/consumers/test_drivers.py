"""Each driver does what the catalog says, against its real package.

The runtimes that are installed here are tested. To test them all, set LAYOUTOPT_CONSUMERS to the
folder that benchmarks/consumers/install filled.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from consumer import environment
from layoutopt import OptionError
from layoutopt.runtimes.catalog import RUNTIMES
from layoutopt.runtimes.runtime import Job, Runtime
from models import parse, run, signed

FOLDER = os.environ.get("LAYOUTOPT_CONSUMERS")
HOME = Path(FOLDER).resolve() if FOLDER else None
TEXT = """(float[n,3,12,20] x) => (float[n,6,12,8] y) {
    a = Conv <kernel_shape = [1, 1]> (x, w)  b = Transpose <perm = [0, 2, 1, 3]> (a)
    c = Conv <kernel_shape = [1, 1]> (b, v)  d = Transpose <perm = [0, 3, 1, 2]> (c)
    y = Conv <kernel_shape = [1, 1]> (d, u) }"""


@pytest.mark.parametrize("name", RUNTIMES)
def test_a_driver_has_the_abilities_that_it_claims(name, tmp_path):
    python, variables = environment(name, None if name == "openvino" else HOME)
    model = parse(TEXT, 17, w=signed(8, 3, 1, 1), v=signed(12, 12, 1, 1), u=signed(6, 20, 1, 1))
    onnx.save(model, tmp_path / "model.onnx")
    job = Job(tmp_path / "model.onnx", {"x": signed(1, 3, 12, 20)})
    (expected,) = run(model, job.feeds)
    try:
        runtime = Runtime(name, python=python, env=variables).__enter__()
    except OptionError:
        if python and python.exists():
            raise
        pytest.skip(f"needs {name}")
    with runtime:
        if "run" in runtime.abilities:
            actual = runtime.run(job, like={"y": expected})["y"]
            assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())
        if {"time", "estimate"} & {*runtime.abilities}:
            assert runtime.cost(job) > 0
        if "kernels" in runtime.abilities:
            found = runtime.inspect(job)
            assert found.transposes or found.reorders
        if "placement" in runtime.abilities:
            assert (found.cpu_ops, found.partitions) == (0, 1)

"""A runtime that has the faults which real ones have only now and then.

It is onnxruntime, but a node's name can make it misbehave.
"""

import os
import time
from pathlib import Path

import numpy as np
import onnx

from layoutopt.runtimes.drivers.ort import OnnxRuntime


class Fake(OnnxRuntime):
    is_corrupt = False

    def load(self):
        self.names = {node.name for node in onnx.load(self.path).graph.node}
        if "refuse" in self.names:
            raise ValueError("no such\nop " + "x" * 1000)
        super().load()

    def inspect(self):
        if "secret" in self.names:
            raise ValueError("no profiler")
        return super().inspect()

    def run(self, feeds):
        print("noise", flush=True)
        if "crash" in self.names or Fake.is_corrupt:
            os.abort()
        if "hang" in self.names:
            Path(os.environ["FAKE_PID"] + ".new").write_text(str(os.getpid()))
            os.rename(os.environ["FAKE_PID"] + ".new", os.environ["FAKE_PID"])
            time.sleep(600)
        Fake.is_corrupt = "corrupt" in self.names
        outputs = super().run(feeds)
        if "half" in self.names:
            return [each.astype(np.float16).squeeze() for each in outputs]
        return [each[..., ::-1] for each in outputs] if "wrong" in self.names else outputs

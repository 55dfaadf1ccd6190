"""tract, which runs a Transpose as one or more MoveAxis ops."""

import json
from typing import Any

import tract

from layoutopt.runtimes.drivers import Arrays, Driver, Inspection, Kernel


class Tract(Driver):
    version = tract.version()

    def load(self) -> None:
        parsed = tract.onnx().load(self.path)
        for index in range(len(self.outputs)):  # a declared symbolic dim would clash with the sizes
            parsed.set_output_fact(index, None)
        self.plan = parsed.into_model().into_runnable()

    def run(self, feeds: Arrays) -> Any:
        return [each.to_numpy().copy() for each in self.plan.run(list(feeds.values()))]

    def inspect(self) -> Inspection:
        nodes = json.loads(self.plan.profile_json(None))["nodes"]
        return Inspection.of([Kernel(n["op_name"], n["node_name"]) for n in nodes], "MoveAxis")

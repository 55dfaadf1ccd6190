"""Rockchip's compiler, for an rk3588 in float16. Nothing is run."""

import re
from importlib import metadata

from rknn.api import RKNN

from layoutopt.runtimes.drivers import Driver, Inspection, Kernel, printed

_LAYER = re.compile(
    r"\] \d+ +(?!\w+putOperator)(?P<op>\w+) +\w+ +(?P<unit>[CGN]PU) .*"
    r" \d+/\d+/(?P<cycles>\d+) +(?P<kb>\d+) +(?:\w+:)?(?P<name>\S*)"
)


class Rknn(Driver):
    version = metadata.version("rknn-toolkit2")

    def load(self) -> None:
        toolkit = RKNN(verbose=True)
        toolkit.config(target_platform="rk3588")
        failed = toolkit.load_onnx(self.path) or toolkit.build(do_quantization=False)
        toolkit.release()
        table = printed().split("Layer Information Table")[-1].split("Feature Tensor")[0]
        self.layers = list(_LAYER.finditer(table))
        if failed or not self.layers:
            raise RuntimeError(*re.findall("^E .*", printed(), re.MULTILINE)[:1])

    def inspect(self) -> Inspection:
        """The toolkit gives no cycles to Transposes, Reshapes and norms, so traffic is the cost."""
        kernels = [Kernel(at["op"], at["name"], cost=1024 * int(at["kb"])) for at in self.layers]
        found = Inspection.of(kernels, "Transpose", "Reshape")
        moves = [*(found.transposes or ()), *found.reorders]
        found.estimates = {
            "traffic_bytes": int(sum(kernel.cost or 0 for kernel in kernels)),
            "layout_bytes": int(sum(kernel.cost or 0 for kernel in moves)),
            "cycles": sum(int(layer["cycles"]) for layer in self.layers),
        }
        return found.place((layer["op"], layer["unit"] == "CPU") for layer in self.layers)

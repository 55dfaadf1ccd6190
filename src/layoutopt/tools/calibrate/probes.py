"""Builds the small graphs of `probes.toml`."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import permutations
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import numpy as np
import onnx

from layoutopt.optimizer import optimize
from layoutopt.rules.traits import ALL_REWRITES
from layoutopt.target.loader import load_target, read_toml
from layoutopt.target.model import Refusal

_REPEATS = 3
_AXES = (0, 1, -2, -1)
_CONSTANT = re.compile(r"(random|ints|floats|number)\[(.*?)\]")


class Probe(NamedTuple):
    name: str
    frame: str
    body: str
    size: int = 0
    """An index into the file's sizes."""
    repeats: int = 1

    @property
    def bytes(self) -> int:
        """The size of the data that the repeats of its body work on."""
        return 4 * self.repeats * int(math.prod(_file()["sizes"][self.size]))

    def model(self) -> onnx.ModelProto:
        frame, (c, h, w) = _file()["frames"][self.frame], _file()["sizes"][self.size]
        parts = [frame["start"], *[self.body] * self.repeats, frame["end"]]
        text = "\n".join(_numbered(part, index) for index, part in enumerate(parts))
        for word, meaning in _file()["words"].items():
            text = text.replace(f"{word}(", f"{meaning}(")
        text = f"probe (float[{frame['input']}] x0) => (float[] x{len(parts)}) {{ {text} }}"
        text = Template(text).substitute(C=c, H=h, W=w, T=h * w, D=2 * c, F=4 * c, Q=c // 4)
        constants: list[onnx.TensorProto] = []

        def store(match: re.Match[str]) -> str:
            array = _array(match[1], match[2].split(","), len(constants))
            constants.append(onnx.numpy_helper.from_array(array, f"constant{len(constants)}"))
            return constants[-1].name

        text = _CONSTANT.sub(store, text).replace(";", "\n")
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
        model.doc_string = f"{self.name}, in the frame for {self.frame}"
        model.graph.initializer.extend(constants)
        for node in model.graph.node:  # some converters need each name, and each Conv's kernel
            node.name = f"{node.op_type}_{node.output[0]}"
            if node.op_type.startswith("Conv"):
                window = next(each.dims[2:] for each in constants if each.name == node.input[1])
                node.attribute.append(onnx.helper.make_attribute("kernel_shape", window))
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


@cache
def _file() -> dict[str, Any]:
    return read_toml(Path(__file__).with_suffix(".toml"))


def _numbered(body: str, index: int) -> str:
    """Gives a body's tensors names of their own, and makes it read what the last one wrote."""
    names = {"x": f"x{index}", "y": f"x{index + 1}"}
    return re.sub(r"\b[a-z]\b", lambda name: names.get(name[0], f"{name[0]}{index}"), body)


def _array(kind: str, numbers: list[str], seed: int) -> Any:
    if kind != "random":
        array = np.array(numbers, float).astype(np.int64 if kind == "ints" else np.float32)
        return array.reshape(()) if kind == "number" else array
    shape = [*map(int, numbers)]
    # The signal neither dies nor explodes, since denormal numbers are slow.
    spread = math.prod(shape[1:] if len(shape) == 4 else shape[-2:-1]) ** -0.5
    return np.random.default_rng(seed).normal(0, spread, shape).astype(np.float32)


def cost_probes() -> list[list[Probe]]:
    """Passes that each have every body once. In one pass, the bodies have different sizes."""
    costs, sizes = _file()["costs"], len(_file()["sizes"])
    bodies = [Probe(*each, 0, _REPEATS) for f in costs for each in _framed(f, costs[f])]
    bodies += [Probe(*each) for f in ("image", "pixels") for each in _framed(f, _file()["ops"])]
    return [
        [probe._replace(size=(number + index) % sizes) for index, probe in enumerate(bodies)]
        for number in range(sizes)
    ]


def _framed(frame: str, bodies: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    return ((name, frame, body) for name, body in bodies.items())


def probed_ops() -> list[str]:
    return list(_file()["ops"])


def limit_probes() -> Iterator[tuple[Probe, Refusal]]:
    """Each with what it shows. An entry with `axes` names the one axis that it tries."""
    for each in _file()["limits"]:
        yield Probe("limit", "plain", each["body"]), Refusal(**each["refuses"])
    for op, body in _file()["axes"].items():
        for axis in _AXES:
            yield Probe(op, "plain", body.replace("$A", str(axis))), Refusal(op, axes=(axis,))
    for perm in list(permutations(range(4)))[1:]:
        body = f"a = Transpose <perm = {list(perm)}> (x); y = Reshape(a, ints[2,6,10,8])"
        yield Probe("Transpose", "plain", body), Refusal("Transpose", perm=perm)


def form_probes(size: int) -> Iterator[tuple[Probe, onnx.ModelProto]]:
    """Each is named after a rewrite or a trait, and comes with a version that has it."""
    for frame, bodies in _file()["forms"].items():
        for each in _framed(frame, bodies):
            probe = Probe(*each, size, _REPEATS)
            kinds = (probe.name,) if probe.name in ALL_REWRITES else ()
            target = replace(load_target("fewest"), rewrites=kinds, objective="count-first")
            yield probe, optimize(probe.model(), target=target).model

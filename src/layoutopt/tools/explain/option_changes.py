"""The changes of flags that are worth trying on a model."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import onnx

from layoutopt.files.load import Loaded
from layoutopt.interface.channels import IMAGE_RANKS, ChannelFinder
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ir.names import Perm
from layoutopt.ops.fixed import FIXED_DOMAINS
from layoutopt.ops.registry import OPS
from layoutopt.options import Options, listed, resolve_options
from layoutopt.shapes.declared import shared_names
from layoutopt.tools.explain.static_shapes import fixed_shapes

Keywords = Mapping[str, Any]

_LIMITS = (
    *("include", "exclude", "exclude_op", "keep", "max_rank", "skip_rewrite"),
    *("channels_first", "channels_last", "permute"),
)
"""The caller's own keywords that can cost a Transpose."""
_ATTENTION_OPSET = 23
_AXIS_OPSET = 13  # from which a Softmax works along one axis


@dataclass(frozen=True, eq=False)
class OptionChange:
    """A change to one keyword of `optimize`. A `setting` of None takes the keyword away."""

    keyword: str
    setting: bool | int | tuple[str, ...] | dict[str, Any] | None
    needs: str | None = None
    """The keyword of another change, without which this one can remove nothing."""

    def apply(self, keywords: Keywords) -> dict[str, Any]:
        """`keywords` with this change. Names and shapes add to those that are there."""
        changed, setting = dict(keywords), self.setting
        present = changed.pop(self.keyword, None)
        if self.keyword == "target" and isinstance(setting, tuple):
            changed[self.keyword] = setting[0]
        elif isinstance(setting, tuple):
            changed[self.keyword] = present is True or (*listed(present or ()), *setting)
        elif isinstance(setting, dict):
            changed[self.keyword] = {**(present or {}), **setting}
        elif setting is not None:
            changed[self.keyword] = setting
        return changed

    def __str__(self) -> str:
        flag, setting = f"--{self.keyword.replace('_', '-')}", self.setting
        if setting is None:
            return f"without {flag}"
        if setting is False:
            return f"--no-{flag[2:]}"
        if isinstance(setting, int):
            return flag if setting is True else f"{flag} {setting}"
        if isinstance(setting, dict):
            words = [
                f"{name}={size}" if isinstance(size, int) else f"{name}:{','.join(map(str, size))}"
                for name, size in setting.items()
            ]
            return " ".join(f"{flag} {shlex.quote(word)}" for word in words)
        return shlex.join([flag, *setting])

    def parts(self) -> list[OptionChange]:
        """A change for each tensor, if this one turns several."""
        setting = self.setting
        if isinstance(setting, tuple) and len(setting) > 1:
            return [OptionChange(self.keyword, (name,)) for name in setting]
        if isinstance(setting, dict) and len(setting) > 1 and self.keyword == "permute":
            return [OptionChange(self.keyword, {name: perm}) for name, perm in setting.items()]
        return []


def options_of(keywords: Keywords) -> Options:
    accepted = signature(resolve_options).parameters
    return resolve_options(**{key: value for key, value in keywords.items() if key in accepted})


def flags_of(changes: Sequence[OptionChange]) -> str:
    """The flags to add, and then those to leave out."""
    added = " ".join(str(change) for change in changes if change.setting is not None)
    return ", ".join(filter(None, [added, *(str(x) for x in changes if x.setting is None)]))


def changes_for(
    original: Loaded, keywords: Keywords, options: Options, optimized: Model
) -> Iterator[OptionChange]:
    """Every change that bears on the model, but for those that turn its inputs and outputs."""
    graph = optimized.graph
    yield from (OptionChange(keyword, None) for keyword in _LIMITS if keywords.get(keyword))
    if any(value in graph.initializers for value in graph.inputs):
        yield OptionChange("freeze_initializers", True)
    if shared_names(optimized):
        yield OptionChange("distinct_dims", False)
    if not keywords.get("rewrite_ops"):
        yield OptionChange("rewrite_ops", True)
        if keywords.get("target") is None:
            yield OptionChange("target", ("fewest",))
    if graph.opset < _ATTENTION_OPSET <= onnx.defs.onnx_opset_version() and _may_attend(optimized):
        has_own_use = graph.opset < _AXIS_OPSET or "attention" in options.rewrites
        yield OptionChange("opset", _ATTENTION_OPSET, None if has_own_use else "rewrite_ops")
    for sizes in fixed_shapes(original, keywords):
        by_name = all(isinstance(size, int) for size in sizes.values())
        yield OptionChange("dim" if by_name else "input_shape", sizes)
    ruled = {*OPS, *listed(keywords.get("elementwise", ())), *(keywords.get("rules") or ())}
    unfit = {node.op for node in optimized.nodes() if not _may_be_elementwise(node)}
    for op in dict.fromkeys(node.op for node in optimized.nodes() if node.op not in unfit):
        if op not in ruled and op.rpartition(".")[0] not in ("", "com.microsoft", *FIXED_DOMAINS):
            yield OptionChange("elementwise", (op,))


def _may_attend(model: Model) -> bool:
    softmaxes = (node.input(0) for node in model.nodes() if node.op == "Softmax")
    return any(scores and len(scores.shape or ()) == 4 for scores in softmaxes)


def _may_be_elementwise(node: Node) -> bool:
    """Whether nothing speaks against it. onnxruntime's elementwise ops all have rules already."""
    if node.callee or node.bodies or len(node.outputs) != 1 or not node.reads():
        return False
    shapes = [value.shape for value in node.reads() if not value.weight and value.shape]
    return len({len(shape) for shape in shapes}) <= 1


def turns(
    graph: Graph, wishes: Mapping[str, Perm | None], turned: Collection[str]
) -> list[OptionChange]:
    """Changes that turn inputs and outputs, but for those that the caller has `turned`.

    Those in `wishes` block a Transpose. Any other that is channels-last may lie behind a blocker.
    """
    finder = ChannelFinder(graph)
    first, last, behind = list[str](), list[str](), list[str]()
    perms: dict[str, Perm] = {}
    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        name = value.name
        if name in turned or value in graph.initializers:
            continue
        layout = finder.layout(value) if len(value.shape or ()) in IMAGE_RANKS else None
        to_first, to_last = (layout and layout.perm_to(front) for front in (True, False))
        if to_first:
            (first if name in wishes else behind).append(name)
        elif to_last and name in wishes:
            last.append(name)
        if (wish := wishes.get(name)) and wish != (to_first or to_last):
            perms[name] = wish
    changes = [
        OptionChange("channels_first", tuple(first)),
        OptionChange("channels_first", tuple(behind)),
        OptionChange("channels_last", tuple(last)),
        OptionChange("permute", perms),
    ]
    return [change for change in changes if change.setting]

"""Lists the changes to the caller's flags that are worth trying on a model."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from layoutopt.interface.channels import IMAGE_RANKS, ChannelFinder
from layoutopt.ir.model import Graph, Model, Node
from layoutopt.ir.names import Perm
from layoutopt.ops.fixed import FIXED_DOMAINS
from layoutopt.ops.registry import OPS
from layoutopt.options import listed
from layoutopt.shapes.declared import shared_names
from layoutopt.tools.explain.static_shapes import fixed_shapes

Keywords = Mapping[str, Any]

_LIMITS = (
    *("include", "exclude", "exclude_op", "keep", "max_rank", "skip_rewrite"),
    *("channels_first", "channels_last", "permute"),
)
"""These keywords can cost a Transpose, so a trial leaves out each one that the caller gave."""
_ATTENTION_OPSET = 23
_MOST_TURNS = 4
"""With more turns than this to try, all inputs turn in one trial and all outputs in another."""

Wish = dict[str, Perm | None]
"""The inputs and outputs that must turn to free a Transpose, each with its perm if it has one."""


@dataclass(frozen=True, eq=False)
class OptionChange:
    """A change to one keyword of `optimize`. A `setting` of None takes the keyword away."""

    keyword: str
    setting: bool | int | tuple[str, ...] | dict[str, Any] | None
    alone: bool = True
    """This is False if the change can help only once another one has removed a blocker."""
    combines: bool = True
    """This is False if the change is never tried together with others."""
    within: OptionChange | None = None
    """This other change allows all that this one does. If it removes nothing, neither will this."""

    @property
    def turns(self) -> bool:
        return self.keyword in ("channels_first", "channels_last")

    def apply(self, keywords: Keywords) -> dict[str, Any]:
        """Returns `keywords` with this change. Names and shapes add to those that are there."""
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


def flags_of(changes: Sequence[OptionChange]) -> str:
    """Spells out the flags to add, and then those to leave out."""
    added = " ".join(str(change) for change in changes if change.setting is not None)
    return ", ".join(filter(None, [added, *(str(x) for x in changes if x.setting is None)]))


def first_changes(
    optimized: Model, keywords: Keywords, blocking_ops: Collection[str | None]
) -> Iterator[OptionChange]:
    """Yields the changes that give the planner more freedom, and keep the inputs' sizes free."""
    graph = optimized.graph
    yield from (OptionChange(keyword, None) for keyword in _LIMITS if keywords.get(keyword))
    if any(value in graph.initializers for value in graph.inputs):
        yield OptionChange("freeze_initializers", True)
    if not keywords.get("rewrite_ops"):
        yield (rewrite_ops := OptionChange("rewrite_ops", True))
        if keywords.get("target") is None:
            yield OptionChange("target", ("fewest",), combines=False, within=rewrite_ops)
    if graph.opset < _ATTENTION_OPSET <= onnx.defs.onnx_opset_version():
        yield OptionChange("opset", _ATTENTION_OPSET, alone="Softmax" in blocking_ops)
    ruled = {*OPS, *listed(keywords.get("elementwise", ())), *(keywords.get("rules") or ())}
    unfit = {node.op for node in optimized.nodes() if not _may_be_elementwise(node)}
    for op in dict.fromkeys(node.op for node in optimized.nodes() if node.op not in unfit):
        if op not in ruled and op.rpartition(".")[0] not in ("", "com.microsoft", *FIXED_DOMAINS):
            yield OptionChange("elementwise", (op,), alone=op in blocking_ops)


def last_resorts(model: Model) -> Iterator[OptionChange]:
    """Yields the changes that rule out some sizes of input."""
    found, pins = list(fixed_shapes(model)), []
    for sizes in found:
        keyword = "dim" if all(isinstance(size, int) for size in sizes.values()) else "input_shape"
        pins.append(OptionChange(keyword, sizes, combines=sizes is found[-1]))
    if shared_names(model):
        yield OptionChange("distinct_dims", False, within=pins[-1] if pins else None)
    yield from pins


def _may_be_elementwise(node: Node) -> bool:
    """Tells whether the operands and results of a custom op would suit an elementwise one."""
    if node.callee or node.bodies or len(node.outputs) != 1 or not node.reads():
        return False
    shapes = [value.shape for value in node.reads() if not value.weight and value.shape]
    return len({len(shape) for shape in shapes}) <= 1


def turns(graph: Graph, wishes: Sequence[Wish], turned: Collection[str]) -> list[OptionChange]:
    """Lists changes that turn inputs and outputs, other than those that the caller has `turned`.

    Each wish gets a change. Any other image that is channels last may lie behind some blocker.
    """
    finder, inputs = ChannelFinder(graph), {value.name for value in graph.inputs}
    ends = {v.name: v for v in (*graph.inputs, *graph.outputs) if v not in graph.initializers}
    names = [name for name in ends if name not in turned]
    images = [name for name in names if len(ends[name].shape or ()) in IMAGE_RANKS]
    layouts = {name: layout for name in images if (layout := finder.layout(ends[name]))}
    to_first, to_last = (
        {name: perm for name, layout in layouts.items() if (perm := layout.perm_to(is_first))}
        for is_first in (True, False)
    )
    groups, are_many = defaultdict[object, Wish](dict), len({*map(frozenset, wishes)}) > _MOST_TURNS
    for wish in wishes:
        groups[frozenset(name in inputs if are_many else name for name in wish)].update(wish)
    changes = []
    for wish in groups.values():
        first = tuple(name for name in to_first if name in wish)
        last = tuple(name for name in to_last if name in wish and name not in first)
        usual = to_last | to_first
        perms = {
            name: wish[name] for name in names if wish.get(name) not in (None, usual.get(name))
        }
        changes += [OptionChange("channels_first", first), OptionChange("channels_last", last)]
        changes.append(OptionChange("permute", perms, combines=False))
    behind = tuple(name for name in to_first if not any(name in wish for wish in wishes))
    changes.append(OptionChange("channels_first", behind, alone=False))
    return [change for change in changes if change.setting]

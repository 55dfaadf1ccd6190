"""Lists the changes to the caller's flags that are worth trying on a model."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from layoutopt.interface.caches import Cache
from layoutopt.interface.channels import IMAGE_RANKS, ChannelFinder
from layoutopt.interface.declarations import declared_shape
from layoutopt.interface.sizes import candidate_shapes, token_inputs
from layoutopt.ir.model import Model, Node
from layoutopt.ir.names import Perm
from layoutopt.ops.fixed import FIXED_DOMAINS
from layoutopt.ops.registry import OPS
from layoutopt.options import listed

Keywords = Mapping[str, Any]
Wishes = dict[str, Perm | None]
"""The inputs and outputs that must turn to free a Transpose, each with its perm if it has one."""

_LIMITS = (
    *("include", "exclude", "exclude_op", "keep", "max_rank", "skip_rewrite"),
    *("channels_first", "channels_last", "permute"),
)
"""These keywords can cost a Transpose, so a trial leaves out each one that the caller gave."""
_MOST_SIZES = 24


@dataclass(frozen=True, eq=False)
class OptionChange:
    """A change to one keyword of `optimize`. A `setting` of None takes the keyword away."""

    keyword: str
    setting: bool | int | str | tuple[str, ...] | dict[str, Any] | None
    premise: str = ""
    """What must be true of the caller's use of the model. It completes "if ..."."""

    def apply(self, keywords: Keywords) -> dict[str, Any]:
        """Returns `keywords` with this change. Names and shapes add to those that are there."""
        changed, setting = dict(keywords), self.setting
        present = changed.pop(self.keyword, None)
        if isinstance(setting, tuple):
            changed[self.keyword] = present is True or (*listed(present or ()), *setting)
        elif isinstance(setting, dict):
            changed[self.keyword] = {**(present or {}), **setting}
        elif setting is not None:
            changed[self.keyword] = setting
        return changed

    def __str__(self) -> str:
        flag = f"--{self.keyword.replace('_', '-')}"
        match self.setting:
            case None:
                return f"without {flag}"
            case bool(is_on):
                return flag if is_on else f"--no-{flag[2:]}"
            case tuple(names) if self.keyword.startswith("channels"):
                return shlex.join([flag, *names])
            case tuple(names):
                words = [*names]
            case dict(sizes):
                words = [_named(name, size) for name, size in sizes.items()]
            case word:
                words = [str(word)]
        return " ".join(shlex.join([flag, word]) for word in words)


Changes = tuple[OptionChange, ...]


def _named(name: str, size: int | Sequence[int | None]) -> str:
    if isinstance(size, int):
        return f"{name}={size}"
    return f"{name}:{','.join('_' if each is None else str(each) for each in size)}"


def freedoms(
    model: Model, keywords: Keywords, blocking_ops: Collection[str | None]
) -> Iterator[OptionChange]:
    """Yields the changes that let the planner do more within the model."""
    graph = model.graph
    yield from (OptionChange(keyword, None) for keyword in _LIMITS if keywords.get(keyword))
    if not graph.initializers.keys().isdisjoint(graph.inputs):
        yield OptionChange("freeze_initializers", True, "you never override an initializer")
    ruled = {*OPS, *listed(keywords.get("elementwise", ())), *(keywords.get("rules") or ())}
    unfit = {node.op for node in model.nodes() if not _may_be_elementwise(node)}
    custom = [
        op
        for op in dict.fromkeys(node.op for node in model.nodes() if node.op in blocking_ops)
        if op not in ruled | unfit
        if op.rpartition(".")[0] not in ("", "com.microsoft", *FIXED_DOMAINS)
    ]
    if custom:
        yield OptionChange("elementwise", tuple(custom), "that op works element by element")


def _may_be_elementwise(node: Node) -> bool:
    """Tells whether the operands and results of a custom op would suit an elementwise one."""
    if node.callee or node.bodies or len(node.outputs) != 1 or not node.reads():
        return False
    shapes = [value.shape for value in node.reads() if not value.weight and value.shape]
    return len({len(shape) for shape in shapes}) <= 1


def turns(model: Model, wishes: Wishes, held: Collection[str]) -> tuple[Changes, Changes]:
    """Returns the changes that turn the images among `wishes`, and those that turn the rest.

    The inputs and outputs that are `held` stay as they are.
    """
    graph, finder = model.graph, ChannelFinder(model)
    first, last, perms = [], [], {}
    for value in dict.fromkeys((*graph.inputs, *graph.outputs)):
        if value.name not in wishes or value.name in held or value in graph.initializers:
            continue
        layout = finder.layout(value) if len(value.shape or ()) in IMAGE_RANKS else None
        wish = wishes[value.name]
        if layout and (perm := layout.perm_to(True)) and wish in (None, perm):
            first.append(value.name)
        elif layout and (perm := layout.perm_to(False)) and wish in (None, perm):
            last.append(value.name)
        elif wish:
            perms[value.name] = wish
    images = OptionChange("channels_first", (*first,)), OptionChange("channels_last", (*last,))
    others = (
        (OptionChange("permute", perms, "no other model shares those tensors"),) if perms else ()
    )
    return tuple(change for change in images if change.setting), others


def pins(model: Model, caches: Sequence[Cache]) -> Iterator[OptionChange]:
    """Yields ways to pin the dynamic dims, the likeliest first.

    A decoder gets only its step pinned, since its cache must be free to grow.
    """
    infos = [info for info in model.graph.input_types if declared_shape(info) is not None]
    declared = {info.name: declared_shape(info) or () for info in infos}
    growing = {declared[cache.past][cache.axis] for cache in caches if cache.axis is not None}
    dynamic = [name for name, dims in declared.items() if not all(type(d) is int for d in dims)]
    if growing:
        tokens = [name for name in token_inputs(declared, caches) if name in dynamic]
        growing |= {declared[name][-1] for name in dynamic if "mask" in name.lower()}
        free = {dim for name in tokens for dim in declared[name][:2] if type(dim) is not int}
        step = {name: (1, 1, *[None] * (len(declared[name]) - 2)) for name in tokens}
        premise = "this copy of the model takes one new token of one sequence"
        if None in free and growing.isdisjoint(free - {None}):
            yield OptionChange("input_shape", step, premise)
        elif free and growing.isdisjoint(free):
            yield OptionChange("dim", dict.fromkeys(sorted(map(str, free)), 1), premise)
    elif dynamic:
        for each in (model.typical, *islice(candidate_shapes(infos, {}, caches), 1, _MOST_SIZES)):
            shapes = {name: each[name] for name in dynamic}
            if all(
                shapes[name][0] <= model.typical[name][0] for name in dynamic
            ):  # no larger batch
                yield OptionChange("input_shape", shapes, "you feed only these sizes")

"""Checks the keywords of `optimize`, and settles them into `Options`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from layoutopt.errors import OptionError
from layoutopt.graph.ir import Model
from layoutopt.options import REWRITES, AxisRule, Options
from layoutopt.selection import Selection

Names = str | Iterable[str]
"""Several names, or one on its own."""


def listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def settle(
    *,
    rewrite_ops: bool = False,
    skip_rewrite: Names = (),
    max_rank: int | None = None,
    include: Names = (),
    exclude: Names = (),
    exclude_op: Names = (),
    keep: Names = (),
    elementwise: Names = (),
    rules: Mapping[str, AxisRule] | None = None,
) -> Options:
    """Raises OptionError for a keyword that makes no sense for any model."""
    skipped, pointwise = listed(skip_rewrite), frozenset(listed(elementwise))
    for name in skipped:
        if name not in REWRITES:
            raise OptionError(f"no rewrite is named {name!r}; the names are {', '.join(REWRITES)}")
    if max_rank is not None and (not isinstance(max_rank, int) or max_rank < 1):
        raise OptionError(f"the highest rank must be a positive integer, not {max_rank!r}")
    for op, rule in (rules or {}).items():
        if not isinstance(op, str):
            raise OptionError(f"name a custom op as DOMAIN.OP, not {op!r}")
        if not isinstance(rule, AxisRule) or not rule.inputs or not rule.outputs:
            raise OptionError(f"the rule for {op!r} must be an AxisRule with inputs and outputs")
    for op in sorted({*pointwise, *(rules or {})}):
        if op.rpartition(".")[0] in ("", "ai.onnx"):
            raise OptionError(f"{op!r} is not a custom op: name one as DOMAIN.OP")
    return Options(
        rewrites=frozenset(REWRITES).difference(skipped) if rewrite_ops else frozenset(),
        max_rank=max_rank,
        selection=Selection(listed(include), listed(exclude)),
        excluded_ops=frozenset(listed(exclude_op)),
        keep=frozenset(listed(keep)),
        elementwise=pointwise,
        rules=dict(rules or {}),
    )


def unmatched(options: Options, model: Model) -> list[str]:
    """A warning for each pattern, op type or name that matches nothing in the model."""
    warnings = []
    if options.keep:
        names = {value.name for graph in model.scopes() for value in graph.values()}
        warnings += [
            f"no tensor to keep is named {name!r}" for name in sorted(options.keep - names)
        ]
    if options.selection != Selection():
        patterns = options.selection.unmatched(node.label for node in model.nodes())
        warnings += [f"the pattern {pattern!r} matches no node" for pattern in patterns]
    if named := {*options.excluded_ops, *options.elementwise, *options.rules}:
        ops = {node.op for node in model.nodes()}
        named -= ops | (options.excluded_ops & {op.rpartition(".")[2] for op in ops})
        warnings += [f"the model has no {op!r} node" for op in sorted(named)]
    return warnings

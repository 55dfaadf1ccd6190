"""What a caller can ask of the pass."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from layoutopt.errors import OptionError
from layoutopt.rules.rule import AxisRule
from layoutopt.rules.traits import ALL_REWRITES, REWRITES
from layoutopt.target.loader import TargetSource, load_target
from layoutopt.target.model import Target
from layoutopt.util.selection import Selection

if TYPE_CHECKING:
    from layoutopt.ir.model import Model


@dataclass(frozen=True)
class Options:
    """The resolved options that planning reads. `optimize` documents them."""

    target: Target = field(default_factory=lambda: load_target("portable"))
    rewrites: frozenset[str] = frozenset()
    count_first: bool = False
    """The count outranks speed, as it does under ``--rewrite-ops``."""
    max_rank: int | None = None
    distinct_dims: bool = True
    selection: Selection = field(default_factory=Selection)
    excluded_ops: frozenset[str] = frozenset()
    keep: frozenset[str] = frozenset()
    elementwise: frozenset[str] = frozenset()
    rules: Mapping[str, AxisRule] = field(default_factory=dict)

    @property
    def holds_nodes(self) -> bool:
        """Whether the caller holds part of the graph fixed."""
        return bool(self.selection != Selection() or self.excluded_ops or self.keep)


Names = str | Iterable[str]
"""Several names, or one on its own."""


def listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def resolve_options(
    *,
    target: TargetSource | Target | None = None,
    rewrite_ops: bool = False,
    skip_rewrite: Names = (),
    max_rank: int | None = None,
    distinct_dims: bool = True,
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
        if name not in ALL_REWRITES:
            raise OptionError(
                f"no rewrite is named {name!r}; the names are {', '.join(ALL_REWRITES)}"
            )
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
    chosen = load_target(("fewest" if rewrite_ops else "portable") if target is None else target)
    if chosen.is_blocked and (rewrite_ops or chosen.objective != "cost"):  # no count has reorders
        chosen = replace(chosen, kernel_layout="channels-first", pushes_through=())
    wanted = {*chosen.rewrites, *(REWRITES if rewrite_ops else ())}
    return Options(
        target=chosen,
        rewrites=frozenset(kind for kind in wanted - {*skipped} if not chosen.forbids(kind)),
        count_first=rewrite_ops or chosen.objective == "count-first",
        max_rank=max_rank or chosen.max_rank,
        distinct_dims=distinct_dims,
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

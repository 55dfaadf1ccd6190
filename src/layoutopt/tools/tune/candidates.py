"""The targets that `tune` tries: the built-in ones, then single changes to the best."""

from collections.abc import Iterator
from dataclasses import replace

from layoutopt.rules.traits import ALL_REWRITES, REWRITES, TRAITS
from layoutopt.target.loader import builtin_names, load_target
from layoutopt.target.model import FORBIDDEN, Target


def with_rewrite_ops(target: Target) -> Target:
    """The target that plans alone as `target` does with ``--rewrite-ops``."""
    return replace(
        target,
        name=f"{target.name} --rewrite-ops",
        objective="count-first",
        rewrites=tuple(sorted({*target.rewrites, *REWRITES})),
    )


def starting_points(given: Target | None, own: str) -> list[Target]:
    """The likeliest winners come first, in case the budget is short. `own` is the runtime's."""
    if given:
        return [given, with_rewrite_ops(given)]
    first, *others = map(load_target, dict.fromkeys([own, "portable", *builtin_names()]))
    return [first, with_rewrite_ops(load_target("fewest")), *others]


def single_changes(target: Target, keep_prohibitions: bool) -> Iterator[Target]:
    """`target` with one kind of rewrite switched, or with one trait forbidden or free."""
    used = {*target.rewrites}
    for kind in sorted(ALL_REWRITES, key=lambda kind: kind not in used):
        if not target.forbids(kind):
            name = f"{target.name}, {'without' if kind in used else 'with'} {kind}"
            yield replace(target, name=name, rewrites=tuple(sorted(used ^ {kind})))
    for word, price in (("forbidden", FORBIDDEN), ("free", 0.0)):
        for trait in TRAITS:
            held = trait in target.mishandles or (keep_prohibitions and target.forbids(trait))
            if not held and target.price(trait) != price:
                name = f"{target.name}, {trait} {word}"
                yield replace(target, name=name, traits={**target.traits, trait: price})

"""Makes docs/traits.md from the lists of traits and rewrites, and from the built-in targets."""

from layoutopt.rules.traits import ABSORBED, PUSHES, REWRITES, TARGET_REWRITES, TRAITS, WORKAROUNDS
from layoutopt.target.features import FEATURES
from layoutopt.target.limits import CONDITIONS
from layoutopt.target.loader import builtin_names, load_target

INTRO = """\
# Built-in targets, rewrites and traits

<!-- Generated from the source by `python docs/make_pages.py`. -->

These are the names that `--target`, `--skip-rewrite` and
[a target file](targets.md#the-file-format) take. `layoutopt targets NAME` prints all of a
target's settings, its prices included.
"""


def section(title, headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join([f"## {title}", "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def page():
    targets = list(map(load_target, builtin_names()))

    def rows(descriptions, *tests):
        for name, text in descriptions.items():
            columns = [", ".join(t.name for t in targets if test(t, name)) for test in tests]
            yield f"`{name}`", f"{text[0].upper()}{text[1:]}.", *columns

    def uses(target, name):
        return name in (
            *target.rewrites,
            *target.absorbs,
            *target.workarounds,
        ) and not target.forbids(name)

    def forbids(target, name):
        return target.forbids(name)

    summaries = [
        (f"`{t.name}`", t.description, t.objective, t.kernel_layout, t.measured_with)
        for t in targets
    ]
    conditions = {name: each.reason for name, each in CONDITIONS.items()}
    kinds = ["Kind", "What changes", "Used by", "Forbidden by"]
    return "\n".join(
        [
            INTRO,
            section("Targets", ["Name", "For", "Objective", "Kernels", "Measured with"], summaries),
            section("Rewrites under `--rewrite-ops`", kinds, rows(REWRITES, uses, forbids)),
            section("Rewrites for targets only", kinds, rows(TARGET_REWRITES, uses, forbids)),
            section("Traits", ["Trait", "Meaning", "Forbidden by"], rows(TRAITS, forbids)),
            section("Workarounds", ["Name", "Meaning", "Used by"], rows(WORKAROUNDS, uses)),
            section("Absorbed Transposes", ["Name", "Meaning", "Used by"], rows(ABSORBED, uses)),
            section("Pushes", ["Name", "Meaning"], rows(PUSHES)),
            section("Conditions", ["Name", "It holds for a node if"], rows(conditions)),
            section("Rates", ["Name", "It is charged for"], rows(FEATURES)),
        ]
    )

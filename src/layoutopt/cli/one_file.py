"""The main job on one file: optimize, check, write, and hold the result to the gates."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from layoutopt.cli import arguments, check, terminal

if TYPE_CHECKING:
    from layoutopt.files.folder import Folder
    from layoutopt.files.load import Loaded
    from layoutopt.report import Report

_MOST_NODES_TRIED = 1000
"""Up to this size, a second plan to see what ``--rewrite-ops`` would leave takes a moment."""


@dataclass(frozen=True)
class Done:
    report: Report
    check: check.Outcome | None
    output: str | None = None
    """None if no model was written."""
    data_file: Path | None = None
    failure: str | None = None
    exit_code: int = 0

    def to_dict(self) -> dict[str, Any]:
        files = {"output": self.output, "data_file": self.data_file and str(self.data_file)}
        return {**self.report.to_dict(), **files, "check": self.check and self.check.to_dict()}


def optimize_file(
    args: argparse.Namespace, path: str, output: str | None, keywords: dict[str, Any], alone: bool
) -> Done:
    """Prints nothing but progress. Unless quiet, it also tries what another flag would do.

    A file that is `alone` must have every dim of ``--dim``. Any other needs ``args.others``.
    """
    from layoutopt.files.atomic import write_bytes
    from layoutopt.files.load import load
    from layoutopt.files.save import check_destination, save
    from layoutopt.optimizer import optimize

    page = None
    with terminal.progress(not args.quiet) as say:
        say(f"reading {path}")
        original = load(path, lazy=not args.check)  # a runtime needs the whole proto
        if not alone:
            cast("Folder", original.folder).others = args.others
        if output is not None:
            check_destination(output, original.folder)
        arguments.check_distinct(args, path, output, ("--report", args.report))
        if args.report is not None:
            check_destination(args.report, original.folder)
        keywords, absent = (keywords, []) if alone else _with_own_dims(original, keywords)
        result = optimize(original, progress=say, **keywords)
        report = replace(result.report, warnings=(*absent, *result.report.warnings))
        if args.report:
            from layoutopt.tools.html.page import render_html

            say("drawing the report")
            page = render_html(original, result, keywords)
        if not args.quiet and (hint := _rewrite_hint(original, report, keywords)):
            report = replace(report, hints=(*report.hints, hint))

    outcome = check.check_before_saving(args, original, result._draft)
    if outcome and outcome.exit_code:
        failure = f"the check did not pass ({outcome.status}), so nothing was written"
        return Done(report, outcome, failure=failure, exit_code=outcome.exit_code)
    with terminal.progress(not args.quiet) as say:
        say(f"writing {output}")
        data_file = save(result._draft, output) if output else None
    if page:
        write_bytes(args.report, page.encode())
    missed = _missed_gate(args, report)
    return Done(report, outcome, output, data_file, missed, int(missed is not None))


def _with_own_dims(original: Loaded, keywords: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The keywords less the dims that the model lacks, and a warning for each of those."""
    shapes = (info.type.tensor_type.shape for info in original.proto.graph.input)
    names, sizes = {dim.dim_param for shape in shapes for dim in shape.dim}, keywords["dim"] or {}
    absent = [f"it has no dim {name!r}" for name in sizes if name not in names]
    return {**keywords, "dim": {name: sizes[name] for name in sizes if name in names}}, absent


def _missed_gate(args: argparse.Namespace, report: Report) -> str | None:
    left = report.transposes_run
    if args.max_transposes is not None and left > args.max_transposes:
        which = f"run by {report.target.name}" if report.target else "left"
        return (
            f"Transposes {which}: {left}, more than --max-transposes {args.max_transposes} allows; "
            "'layoutopt explain' says why"
        )
    if args.fail_if_improvable and report.changed:
        return "the model can be improved; run layoutopt on it without --fail-if-improvable"
    return None


def _rewrite_hint(original: Loaded, report: Report, keywords: dict[str, Any]) -> str | None:
    from layoutopt.optimizer import optimize

    left, has_chosen = report.after.transposes, keywords["target"] or keywords["rewrite_ops"]
    if has_chosen or not left or report.after.nodes > _MOST_NODES_TRIED:
        return None
    keywords = {**keywords, "rewrite_ops": True}
    fewer = left - optimize(original, **keywords).report.after.transposes
    if fewer <= 0:
        return None
    return f"--rewrite-ops would remove {fewer:,} of the {left:,} left; time it before you ship it"

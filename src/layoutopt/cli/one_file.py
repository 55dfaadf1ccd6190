"""The main command on one file: it optimizes, checks, writes, and applies the gates."""

import argparse
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import layoutopt
from layoutopt.cli import arguments, check, runtimes, terminal
from layoutopt.errors import RunError
from layoutopt.files.atomic import write_bytes
from layoutopt.files.load import Loaded, load
from layoutopt.files.save import save
from layoutopt.report import Report
from layoutopt.runtimes.catalog import RUNTIMES


@dataclass(frozen=True)
class FileResult:
    """What the command did with one file. `output` is None if it wrote no model."""

    report: Report
    checked: "layoutopt.CheckResult | check.CouldNotRun | None"
    output: str | None = None
    data_file: Path | None = None
    error: str | None = None
    exit_code: int = 0
    profile: "layoutopt.Profile | None" = None

    def to_dict(self) -> dict[str, Any]:
        files = {"output": self.output, "data_file": self.data_file and str(self.data_file)}
        checked = None if self.checked is None else self.checked.to_dict()
        profile = None if self.profile is None else self.profile.to_dict()
        return {**self.report.to_dict(), **files, "check": checked, "profile": profile}


def optimize_file(
    args: argparse.Namespace,
    path: str,
    output: str | None,
    keywords: dict[str, Any],
    others: Collection[str] | None = None,
) -> FileResult:
    """Does all the work on one file, and prints nothing but progress.

    In a run on several models, `others` holds the real paths of the files that the other models
    use. The model then need not have every dim that ``--dim`` names.
    """
    profile, page, checked, absent = None, None, None, list[str]()
    with terminal.progress(not args.quiet) as say:
        say(f"reading {path}")
        original = load(path, lazy=not args.check)  # a runtime needs the whole proto
        if others is not None:
            original.folder.others = others
            keywords, absent = _with_own_dims(original, keywords)
        arguments.check_outputs(args, path, original.folder, output, "--report")
        result = layoutopt.optimize(original, progress=say, **keywords)
        report = replace(result.report, warnings=(*absent, *result.report.warnings))

    can = RUNTIMES[args.runtime].abilities if args.runtime else ()
    if args.check or args.runtime:  # on a saved copy, so that they cover the writing too
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            result.save(copy := Path(folder, "the result"))
            # A compiler runs nothing, so onnxruntime takes its place.
            instead = {} if "run" in can else {"runtime": None, "python": None}
            if args.check:
                checked = check.run_check(args, original, copy, args.quiet, **instead)
            if checked is not None and (code := check.EXIT_CODES[checked.status]):
                error = f"the check did not pass ({checked.status}), so nothing was written"
                return FileResult(report, checked, error=error, exit_code=code)
            try:
                profile = _profile(args, original, copy) if "kernels" in can else None
            except RunError as refusal:
                error = f"{refusal}; nothing was written"
                return FileResult(report, checked, error=error, exit_code=3)
    if profile:
        report = replace(report, measured=profile.counts())
        if not keywords["target"] and profile.target != "portable":
            hint = f"--target {profile.target} plans for this runtime"
            report = replace(report, hints=(*report.hints, hint))
    with terminal.progress(not args.quiet) as say:
        if args.report:
            from layoutopt.tools.html.page import render_html

            say("drawing the report")
            sides = [profile, profile.other] if profile and profile.other else []
            page = render_html(original, keywords, sides)
        say(f"writing {output}")
        data_file = save(result._draft, output) if output else None
    if page:
        write_bytes(args.report, page.encode())
    missed = _missed_gate(args, report)
    return FileResult(report, checked, output, data_file, missed, 1 if missed else 0, profile)


def _profile(args: argparse.Namespace, original: Loaded, result: Path) -> "layoutopt.Profile":
    """Raises RunError if the runtime fails on the result."""
    keywords = runtimes.chosen(args, "threads", "budget")
    with terminal.progress(not args.quiet, in_pipe=True) as say:
        found = layoutopt.profile(original, result, explain=False, progress=say, **keywords)
    if found.other and found.other.error:
        raise RunError(f"could not profile the result: {found.other.error}")
    return found


def _with_own_dims(original: Loaded, keywords: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the keywords without the dims that the model lacks, and a warning for each."""
    shapes = (info.type.tensor_type.shape for info in original.proto.graph.input)
    names, sizes = {dim.dim_param for shape in shapes for dim in shape.dim}, keywords["dim"] or {}
    absent = [f"it has no dim {name!r}" for name in sizes if name not in names]
    return {**keywords, "dim": {name: sizes[name] for name in sizes if name in names}}, absent


def _missed_gate(args: argparse.Namespace, report: Report) -> str | None:
    left = report.transposes_run
    if args.max_transposes is not None and left > args.max_transposes:
        which = f"run by {report.target.name} (estimate)" if report.target else "left"
        which = f"run by {args.runtime} (measured)" if report.measured else which
        return (
            f"Transposes {which}: {left}, more than --max-transposes {args.max_transposes} allows; "
            "'layoutopt explain' says why"
        )
    if args.fail_if_improvable and report.changed:
        return "the model can be improved; run layoutopt on it without --fail-if-improvable"
    return None

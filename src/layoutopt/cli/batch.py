"""The main command on several files or a folder: in parallel, with one table."""

from __future__ import annotations

import argparse
import os
import signal
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

from layoutopt.cli import arguments, terminal
from layoutopt.cli.main import COMMANDS, error_and_exit_code
from layoutopt.cli.one_file import Done, optimize_file
from layoutopt.errors import OptionError
from layoutopt.files.atomic import writing
from layoutopt.options import settle
from layoutopt.report import Report
from layoutopt.util.serializing import versioned
from layoutopt.util.text import human_bytes

_MOST_WORKERS = 8  # each holds a whole model in memory


class _Job(NamedTuple):
    path: str
    output: str | None


class _Row(NamedTuple):
    done: Done | None
    error: str | None
    exit_code: int


def run(args: argparse.Namespace, paths: list[str], keywords: dict[str, Any]) -> int:
    """The exit code is the highest of any file's."""
    jobs = _jobs(args, paths)
    settle(target=keywords["target"])  # a bad target is one error, and not one for each file
    quietly = argparse.Namespace(**vars(args) | {"quiet": True})
    rows: list[_Row] = []
    with terminal.progress(not args.quiet) as say:
        workers = min(os.cpu_count() or 1, _MOST_WORKERS)
        while waiting := jobs[len(rows) :]:
            pool = ProcessPoolExecutor(min(workers, len(waiting)), initializer=_end_on_interrupt)
            try:
                for future in [pool.submit(_attempt, quietly, job, keywords) for job in waiting]:
                    say(f"{len(rows)} of {len(jobs)} done: {jobs[len(rows)].path}")
                    rows.append(future.result())
            except BrokenProcessPool:  # only a worker that ran alone is known to be the culprit
                if workers == 1:
                    rows.append(_Row(None, "its process was killed, perhaps for memory", 2))
                workers = 1
            finally:
                pool.shutdown(cancel_futures=True)
    _show(args, jobs, rows)
    return max(row.exit_code for row in rows)


def _end_on_interrupt() -> None:
    """A worker ends in silence. What it was writing never had the output's name."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _attempt(args: argparse.Namespace, job: _Job, keywords: dict[str, Any]) -> _Row:
    try:
        if job.output:
            with writing(job.output):
                Path(job.output).parent.mkdir(parents=True, exist_ok=True)
        done = optimize_file(args, job.path, job.output, keywords, alone=False)
    except Exception as error:  # one bad file stops no other
        return _Row(None, *error_and_exit_code(error))
    return _Row(done, done.failure, done.exit_code)


def _jobs(args: argparse.Namespace, paths: list[str]) -> list[_Job]:
    """Raises OptionError, before any work, if the files cannot all be written as asked."""
    folder = args.output
    if args.report is not None:
        raise OptionError("--report draws one model, so it cannot be used with several")
    if "-" in (*paths, folder):
        raise OptionError("several models cannot come from stdin or go to stdout")
    missing = [path for path in paths if not os.path.exists(path)]
    if missing and (missing[0] in COMMANDS or (folder is None and len(paths) == 2)):
        advice = "a command comes first, and the output follows -o"
        raise OptionError(f"there is no file {missing[0]}; {advice}")
    names_a_file = folder == "" or os.path.exists(folder or "") or str(folder).endswith(".onnx")
    if names_a_file and not os.path.isdir(folder):
        raise OptionError(f"with several models, -o names a folder, and {folder!r} is none")
    jobs = {}
    for given in map(Path, paths):
        for path in _models_in(given, folder) if given.is_dir() else [given]:
            name = path.relative_to(given) if given.is_dir() else path.name
            beside = arguments.output_path(None, str(path), "opt")
            output = beside if folder is None else str(Path(folder, name))
            jobs[os.path.abspath(path)] = _Job(str(path), None if args.dry_run else output)
    inputs = {os.path.realpath(job.path): job for job in jobs.values()}
    outputs = Counter(os.path.abspath(job.output) for job in jobs.values() if job.output)
    for job in jobs.values():
        if job.output and outputs[os.path.abspath(job.output)] > 1:
            raise OptionError(f"several models would be written to {job.output}")
        other = inputs.get(os.path.realpath(job.output), job) if job.output else job
        if other is not job and not arguments.is_same(other.path, job.path):
            raise OptionError(f"the result for {job.path} would overwrite {other.path}")
    return list(jobs.values())


def _models_in(folder: Path, output: str | None) -> list[Path]:
    """Those in its subfolders too, but for hidden ones and the results of an earlier run."""
    written = Path(output).resolve() if output and not arguments.is_same(folder, output) else None
    if written and not written.is_relative_to(folder.resolve()):
        written = None
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() == ".onnx" and not path.is_dir()
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        if not (written and path.parent.resolve().is_relative_to(written))
    ]
    results = {arguments.output_path(None, str(path), "opt") for path in found}
    if not found:
        raise OptionError(f"{folder} is a folder with no .onnx file in it")
    return [path for path in found if str(path) not in results]


def _show(args: argparse.Namespace, jobs: list[_Job], rows: list[_Row]) -> None:
    if args.json:
        models = [
            {
                "input": job.path,
                **(done.to_dict() if done else {}),
                "error": error,
                "exit_code": code,
            }
            for job, (done, error, code) in zip(jobs, rows)
        ]
        terminal.print_json(versioned({"models": models}))
    elif not args.quiet:
        counted = "Transposes run" if args.target else "Transposes"
        headers = ("model", counted, "after", "bytes moved", "after", "")
        terminal.print_table(headers, map(_cells, jobs, rows), right=headers[1:-1])
        for job, (done, _, _) in zip(jobs, rows):
            told = _remarks(done.report) if done else []
            terminal.print_lines(*(f"{job.path}: {line}" for line in told))
    for job, (done, error, _) in zip(jobs, rows):
        warnings = done.report.warnings if done else ()
        terminal.print_warnings(f"{job.path}: {warning}" for warning in warnings)
        if error:
            terminal.print_error(error if job.path in error else f"{job.path}: {error}")


def _remarks(report: Report) -> list[str]:
    leaving = Counter(each.op for each in report.target.off_accelerator) if report.target else {}
    kinds = ", ".join(f"{count:,} {op}" for op, count in leaving.items())
    return [
        *map(str, report.interface),
        *[f"off the accelerator: {kinds}"] * bool(kinds),
        *(f"risk: {risk}" for risk in report.risks),
    ]


def _cells(job: _Job, row: _Row) -> tuple[str, ...]:
    if row.done is None:
        return job.path, "", "", "", "", "failed"
    figures = row.done.report.target or row.done.report
    sides = (figures.before, figures.after)
    checked = f"check: {row.done.check.status}" if row.done.check else ""
    written = f"wrote {row.done.output}" if row.done.output else ""
    return (
        job.path,
        *(f"{side.transposes:,}" for side in sides),
        *(human_bytes(side.bytes_transposed) for side in sides),
        "; ".join(filter(None, ("failed" * bool(row.error), checked, written))),
    )

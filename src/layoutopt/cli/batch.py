"""The main command on several files or a folder: in parallel, with one table."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from multiprocessing import Pipe, Process, connection, parent_process
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple, cast

from layoutopt.cli import arguments, terminal
from layoutopt.cli.main import COMMANDS, error_and_exit_code
from layoutopt.cli.one_file import Done, optimize_file
from layoutopt.errors import OptionError
from layoutopt.files.atomic import writing
from layoutopt.files.load import files_of
from layoutopt.options import settle
from layoutopt.report import Report
from layoutopt.util.serializing import versioned
from layoutopt.util.text import human_bytes

_MOST_WORKERS = 8  # each holds a whole model in memory
_MARK = ".layoutopt-results"


class _Job(NamedTuple):
    path: str
    output: str | None
    files: frozenset[str]  # the real paths of the model and its weights


class _Row(NamedTuple):
    done: Done | None
    error: str | None
    exit_code: int


def run(args: argparse.Namespace, paths: list[str], keywords: dict[str, Any]) -> int:
    """The exit code is the highest of any file's."""
    jobs = _jobs(args, paths)
    settle(target=keywords["target"])  # a bad target is one error, and not one for each file
    if args.output and not args.dry_run:
        _claim(args.output, paths)
    rows = _in_workers(args, jobs, keywords)
    _show(args, jobs, rows)
    return max(row.exit_code for row in rows)


def _in_workers(args: argparse.Namespace, jobs: list[_Job], keywords: dict[str, Any]) -> list[_Row]:
    """A worker holds one job at a time, so its death fails that job alone. No job is run twice."""
    rows = dict.fromkeys(jobs, _Row(None, "its process was killed, perhaps for memory", 2))
    waiting, workers, idle, busy = [*jobs], [], list[Any](), dict[Any, _Job]()
    try:
        with terminal.progress(not args.quiet) as say:
            while waiting or busy:
                while waiting and len(busy) < min(os.cpu_count() or 1, _MOST_WORKERS):
                    pipe, theirs = (idle.pop(), None) if idle else Pipe()
                    if theirs:
                        workers.append(Process(target=_serve, args=(theirs, args, jobs, keywords)))
                        workers[-1].start()
                        theirs.close()
                    busy[pipe] = waiting.pop(0)
                    with suppress(OSError):  # a dead worker shows when its answer is read
                        pipe.send(busy[pipe])
                say(f"{len(jobs) - len(waiting) - len(busy)} of {len(jobs)} done")
                job = busy.pop(pipe := cast(Any, connection.wait(busy)[0]))
                with suppress(EOFError, OSError):
                    rows[job] = pipe.recv()
                    idle.append(pipe)
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join(timeout=1)  # time to remove a half-written file
            worker.kill()
    return [*rows.values()]


def _serve(pipe: Any, args: argparse.Namespace, jobs: list[_Job], keywords: dict[str, Any]) -> None:
    """A worker. It ends in silence on Ctrl-C, on SIGTERM, and when the command has died."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))
    Thread(target=_end_after, args=[parent_process()], daemon=True).start()
    users = Counter(file for job in jobs for file in job.files)
    users.update(os.path.realpath(job.output) for job in jobs if job.output)
    with suppress(EOFError, OSError):
        while job := pipe.recv():
            args.quiet, args.others = True, users - Counter(job.files)
            pipe.send(_attempt(args, job, keywords))


def _end_after(command: Process) -> None:
    command.join()
    os.kill(os.getpid(), signal.SIGTERM)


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
    homes = (path if os.path.isdir(path) else Path(path).parent for path in paths)
    in_place = folder is not None and all(arguments.is_same(home, folder) for home in homes)
    jobs = {}
    for given in map(Path, paths):
        for path in _models_in(given, folder) if given.is_dir() else [given]:
            name = path.relative_to(given) if given.is_dir() else path.name
            beside = arguments.output_path(None, str(path), "opt")
            output = beside if folder is None else str(Path(folder, name))
            job = _Job(str(path), None if args.dry_run else output, files_of(path))
            jobs[os.path.realpath(path.parent), path.name] = job  # once, however it is reached
    return _without_clashes([*jobs.values()], in_place)


def _without_clashes(jobs: list[_Job], in_place: bool) -> list[_Job]:
    writers: dict[str, _Job] = {}
    for job in jobs:
        if job.output and writers.setdefault(real := os.path.realpath(job.output), job) is not job:
            raise OptionError(f"several models would be written to {real}")
    for job in jobs:
        for file in sorted(job.files & writers.keys()):
            if writers[file] is not job or not in_place:
                what = job.path if arguments.is_same(file, job.path) else f"{job.path}'s weights"
                raise OptionError(f"the result for {writers[file].path} would overwrite {what}")
    return jobs


def _claim(folder: str, paths: list[str]) -> None:
    """An output folder within an input folder may hold originals, unless a run has marked it."""
    output, *given = (Path(os.path.realpath(path)) for path in (folder, *paths))
    if output not in given and any(path in output.parents for path in given):
        if not os.path.exists(output / _MARK) and any(output.rglob("*.[oO][nN][nN][xX]")):
            raise OptionError(f"{folder} holds models that may be originals; -o needs a new folder")
        with writing(folder):
            output.mkdir(parents=True, exist_ok=True)
            (output / _MARK).touch()


def _models_in(folder: Path, output: str | None) -> list[Path]:
    """Those in its subfolders too, but for hidden ones and the results of an earlier run."""
    found, skipped = [], list[OSError]()
    for parent, folders, names in os.walk(folder, onerror=skipped.append):
        inner = [Path(parent, name) for name in sorted(folders) if not name.startswith(".")]
        inner = [path for path in inner if not (output and arguments.is_same(path, output))]
        skipped += [OSError(0, "it is a link", path) for path in inner if path.is_symlink()]
        folders[:] = [path.name for path in inner]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    terminal.print_warnings(f"skipped {each.filename}: {each.strerror}" for each in skipped)
    found = [path for path in sorted(found) if path.suffix.lower() == ".onnx"]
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

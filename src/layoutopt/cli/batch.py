"""The main command on several files or a folder: in parallel, with one table."""

import argparse
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe, Process, connection, parent_process
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple, cast

from layoutopt.cli import arguments, terminal
from layoutopt.cli.main import COMMANDS, error_and_exit_code
from layoutopt.cli.one_file import FileResult, optimize_file
from layoutopt.errors import OptionError
from layoutopt.files.atomic import writing
from layoutopt.files.load import files_of
from layoutopt.options import resolve_options
from layoutopt.report import Report
from layoutopt.tools.tables import Table
from layoutopt.util.serializing import versioned
from layoutopt.util.text import human_bytes

_MOST_WORKERS = 8  # each holds a whole model in memory
_MARK = ".layoutopt-results"
_KILLED = "its process was killed, perhaps for memory"


class _Job(NamedTuple):
    path: str
    output: str | None
    files: frozenset[str]  # the real paths of the model and its weights


class _Failure(NamedTuple):
    error: str
    exit_code: int


_Results = dict[_Job, FileResult | _Failure]


def run(args: argparse.Namespace, paths: list[str], keywords: dict[str, Any]) -> int:
    """Optimizes every model under `paths`, and returns the highest of their exit codes."""
    jobs = _jobs(args, paths)
    resolve_options(
        target=keywords["target"]
    )  # a bad target is one error, and not one for each file
    if args.output and not args.dry_run:
        _claim(args.output, paths)
    results = _in_workers(args, jobs, keywords)
    _show(args, results)
    return max(result.exit_code for result in results.values())


def _in_workers(args: argparse.Namespace, jobs: list[_Job], keywords: dict[str, Any]) -> _Results:
    """Runs each job once. A worker holds one job at a time, so its death fails only that job."""
    results: _Results = dict.fromkeys(jobs, _Failure(_KILLED, 2))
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
                    results[job] = pipe.recv()
                    idle.append(pipe)
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join(timeout=1)  # time to remove a half-written file
            worker.kill()
    return results


def _serve(pipe: Any, args: argparse.Namespace, jobs: list[_Job], keywords: dict[str, Any]) -> None:
    """Runs a worker, which ends in silence on Ctrl-C, on SIGTERM, or when the command dies."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(1))
    Thread(target=_end_after, args=[parent_process()], daemon=True).start()
    args.quiet = True
    users = Counter(file for job in jobs for file in job.files)
    users.update(os.path.realpath(job.output) for job in jobs if job.output)
    with suppress(EOFError, OSError):
        while job := pipe.recv():
            try:
                if job.output:
                    with writing(job.output):
                        Path(job.output).parent.mkdir(parents=True, exist_ok=True)
                others = users - Counter(job.files)
                pipe.send(optimize_file(args, job.path, job.output, keywords, others))
            except Exception as error:  # one bad file stops no other
                pipe.send(_Failure(*error_and_exit_code(error)))


def _end_after(command: Process) -> None:
    command.join()
    while True:  # a signal that comes just before a blocking call does not interrupt it
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)


def _jobs(args: argparse.Namespace, paths: list[str]) -> list[_Job]:
    """Lists the jobs. Raises OptionError if their results cannot all be written as asked."""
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
            beside = arguments.default_output(str(path), "opt")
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
    """Marks an output folder inside an input folder as ours, unless it may hold originals."""
    output, *given = (Path(os.path.realpath(path)) for path in (folder, *paths))
    if output not in given and any(path in output.parents for path in given):
        if not os.path.exists(output / _MARK) and any(output.rglob("*.[oO][nN][nN][xX]")):
            raise OptionError(f"{folder} holds models that may be originals; -o needs a new folder")
        with writing(folder):
            output.mkdir(parents=True, exist_ok=True)
            (output / _MARK).touch()


def _models_in(folder: Path, output: str | None) -> list[Path]:
    """Finds the models at any depth, except hidden ones and the results of an earlier run."""
    found, skipped = [], list[OSError]()
    for parent, folders, names in os.walk(folder, onerror=skipped.append):
        inner = [Path(parent, name) for name in sorted(folders) if not name.startswith(".")]
        inner = [path for path in inner if not (output and arguments.is_same(path, output))]
        skipped += [OSError(0, "it is a link", path) for path in inner if path.is_symlink()]
        folders[:] = [path.name for path in inner]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    terminal.print_warnings(f"skipped {each.filename}: {each.strerror}" for each in skipped)
    found = [path for path in sorted(found) if path.suffix.lower() == ".onnx"]
    results = {arguments.default_output(str(path), "opt") for path in found}
    if not found:
        raise OptionError(f"{folder} is a folder with no .onnx file in it")
    return [path for path in found if str(path) not in results]


def _show(args: argparse.Namespace, results: _Results) -> None:
    done = {job: result for job, result in results.items() if isinstance(result, FileResult)}
    if args.json:
        models = []
        for job, result in results.items():
            fields = {"input": job.path, **(done[job].to_dict() if job in done else {})}
            models.append({**fields, "error": result.error, "exit_code": result.exit_code})
        terminal.print_json(versioned({"models": models}))
    elif not args.quiet:
        counted = "Transposes run (estimate)" if args.target else "Transposes"
        headers = ("model", counted, "after", "bytes moved", "after", "")
        rows = [(job.path, *_cells(result)) for job, result in results.items()]
        notes = (f"{job.path}: {line}" for job in done for line in _remarks(done[job].report))
        terminal.print_tables([Table(headers, rows, headers[1:-1])], notes)
    for job, result in results.items():
        if job in done:
            terminal.print_warnings(f"{job.path}: {each}" for each in done[job].report.warnings)
        if error := result.error:
            terminal.print_error(error if job.path in error else f"{job.path}: {error}")


def _remarks(report: Report) -> Iterator[str]:
    yield from map(str, report.interface)
    if report.measured:
        yield "{}: {} before, {} after".format(*report.rows()[-1])
    if report.target and (leaving := Counter(each.op for each in report.target.off_accelerator)):
        yield "off the accelerator: " + ", ".join(f"{n:,} {op}" for op, n in leaving.items())
    yield from (f"risk: {risk}" for risk in report.risks)


def _cells(result: FileResult | _Failure) -> tuple[str, ...]:
    if isinstance(result, _Failure):
        return "", "", "", "", "failed"
    figures = result.report.target or result.report
    sides = (figures.before, figures.after)
    failed = "failed" if result.error else ""
    checked = "" if result.checked is None else f"check: {result.checked.status}"
    written = f"wrote {result.output}" if result.output else ""
    return (
        *(f"{side.transposes:,}" for side in sides),
        *(human_bytes(side.bytes_transposed) for side in sides),
        "; ".join(filter(None, (failed, checked, written))),
    )

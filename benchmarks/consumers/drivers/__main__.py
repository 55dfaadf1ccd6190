"""Serves one consumer: reads a folder a line, runs the job in it, and answers with an exit code.

Each job runs in a fork. So a crash ends only that job, and the slow imports are made only once.
"""

import json
import os
import signal
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

import numpy as np

from drivers import FIGURES, INPUTS, JOB, LOG, OUTPUTS


def work(driver):
    job = json.loads(Path(JOB).read_text())
    signal.alarm(job["timeout"])
    feeds = dict(zip(job["inputs"], np.load(INPUTS).values(), strict=True))
    outputs, figures = driver.run(feeds, job["outputs"])
    if outputs is not None:
        np.savez(OUTPUTS, *outputs)
    Path(FIGURES).write_text(json.dumps(figures))


def work_and_exit(driver, folder):
    try:
        os.chdir(folder)
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        log = os.open(LOG, os.O_CREAT | os.O_WRONLY)
        for stream in sys.stdout, sys.stderr:
            os.dup2(log, stream.fileno())
        work(driver)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve(name):
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # some print when imported
    driver = import_module(f"drivers.{name}")
    for line in sys.stdin:
        child = os.fork() or work_and_exit(driver, line.rstrip("\n"))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


serve(sys.argv[1])

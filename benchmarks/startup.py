"""Time the whole command on a small model, against importing the libraries that it needs."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common

SMALL_MODEL = common.HERE.parent / "fixtures" / "exports" / "tf2onnx_raw.onnx"
BASELINE = 'python -c "import onnx, networkx"'


def wall_seconds(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=20)
    common.add_output_argument(parser, "startup")
    args = parser.parse_args()

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as scratch:
        commands = {
            BASELINE: ["-c", "import onnx, networkx"],
            "layoutopt IN -o OUT": ["-m", "layoutopt", args.model, "-o", Path(scratch, "out.onnx")],
            "layoutopt --help": ["-m", "layoutopt", "--help"],
            "layoutopt --version": ["-m", "layoutopt", "--version"],
        }
        rounds = [
            {name: wall_seconds(arguments) for name, arguments in commands.items()}
            for _ in range(args.rounds + 1)
        ][1:]  # the first round fills the caches

    results = {
        name: {
            "ms": 1000 * statistics.median(times[name] for times in rounds),
            "ratio": statistics.median(times[name] / times[BASELINE] for times in rounds),
        }
        for name in commands
    }
    rows = [[f"`{name}`", f"{r['ms']:.0f}", f"{r['ratio']:.2f}"] for name, r in results.items()]
    markdown = common.table(["command", "median ms", "ratio"], rows)
    common.save_results(args.output, results, markdown)
    print(markdown)


if __name__ == "__main__":
    main()

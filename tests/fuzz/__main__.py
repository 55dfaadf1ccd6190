"""The fuzzer's command line: ``python -m tests.fuzz --help``. docs/fuzzing.md explains it."""

import argparse
import itertools
import sys
import time
from collections import Counter
from pathlib import Path

from layoutopt.ir import invariants

from .campaign import Sandbox, verdict_on, verdict_with_lost_gains
from .case import REGRESSIONS
from .generate import generate
from .generators import GENERATORS
from .sabotage import hunt, targets
from .shrink import shrink


def run(sandbox, args):
    judge = verdict_with_lost_gains if args.lost_gains else verdict_on
    outcomes, rewrites, kinds = Counter(), Counter(), Counter()
    deadline = time.monotonic() + 60 * args.minutes
    seeds = itertools.islice(itertools.count(args.seed), args.count)
    try:
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
            verdict = sandbox.judge_seed(seed, args.op, judge)
            outcomes[verdict.outcome] += 1
            rewrites.update(verdict.rewrites)
            if verdict.failure:
                case, failure = generate(seed, args.op), verdict.failure
                kinds[failure.kind] += 1
                if kinds[failure.kind] <= args.shrink:
                    case, failure = shrink(case, failure, sandbox, judge)
                path = args.output / f"seed_{seed}.txt"
                args.output.mkdir(parents=True, exist_ok=True)
                path.write_text(case.to_text(f"seed {seed}: {failure}"))
                print(f"{path}: {failure}", flush=True)
            if outcomes.total() % 5000 == 0:
                print(_tally(outcomes), flush=True)
    except KeyboardInterrupt:
        pass
    print(f"{_tally(outcomes)}\nrewrites: {_listed(rewrites)}\nfailures: {_listed(kinds)}")
    return outcomes["failed"]


def _tally(outcomes):
    return f"{outcomes.total():,} graphs: {_listed(outcomes)}"


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"


def sabotage(sandbox, args):
    outcomes = Counter()
    for fault, ops in targets():
        caught = hunt(sandbox, fault, ops, args.count)
        outcomes["caught" if caught else "missed"] += 1
        how = f"caught by graph {caught[0]} ({caught[1].kind})" if caught else "MISSED"
        print(f"{fault.__name__} {', '.join(ops)}: {how}", flush=True)
    print(_listed(outcomes))
    return outcomes["missed"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    commands = parser.add_subparsers(required=True)
    fuzz = commands.add_parser("run", help="check random graphs, and shrink each failure")
    fuzz.set_defaults(command=run)
    fuzz.add_argument("--seed", type=int, default=0, help="the first seed")
    fuzz.add_argument("--count", type=int, help="stop after so many graphs")
    fuzz.add_argument("--minutes", type=float, default=float("inf"), help="stop after so long")
    fuzz.add_argument("--op", choices=sorted(GENERATORS), metavar="OP", help="the op under test")
    fuzz.add_argument("--lost-gains", action="store_true", help="also fail on a dropped plan")
    fuzz.add_argument(
        "--shrink", type=int, default=10, help="the most failures of a kind to shrink"
    )
    fuzz.add_argument("--output", type=Path, default=REGRESSIONS, help="the folder for fixtures")
    breaking = commands.add_parser("sabotage", help="break each rule in turn, and see it caught")
    breaking.set_defaults(command=sabotage)
    breaking.add_argument("--count", type=int, default=500, help="the most graphs for one fault")
    args = parser.parse_args()
    invariants.enabled = True
    with Sandbox() as sandbox:
        return bool(args.command(sandbox, args))


if __name__ == "__main__":
    sys.exit(main())

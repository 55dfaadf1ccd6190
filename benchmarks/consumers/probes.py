"""Ask the consumers again about each hazard, which is a form that one of them mishandles.

A line says what a consumer does with the form, and whether its target forbids it. Exits with 1 if
a consumer mishandles a form that its target allows. `layoutopt calibrate` measures costs.
"""

import argparse
import sys

import command
import common
from consumer import CONSUMERS, consume
from hazards import HAZARDS, tempted
from layoutopt.target.loader import load_target


def probe(trait, samples, name, home):
    """Prints a line, and returns whether the target is safe."""
    old, new = (consume(name, *sample, home) for sample in samples)
    forbidden = load_target(CONSUMERS[name].target).forbids(trait)
    more_on_cpu = len(new.figures.get("on_cpu", ())) > len(old.figures.get("on_cpu", ()))
    if old.fault:
        verdict = f"fails without the form too ({old.fault})"
    elif new.fault:
        verdict = f"MISHANDLED ({new.fault})"
    else:
        verdict = f"ON THE CPU ({', '.join(new.figures['on_cpu'])})" if more_on_cpu else "handled"
    print(f"  {name:8} {'forbidden' if forbidden else 'allowed':10} {verdict}", flush=True)
    return forbidden or bool(old.fault) or not (new.fault or more_on_cpu)


def main():
    args = command.parse(argparse.ArgumentParser(description=__doc__))
    safe = True
    for trait in common.select(list(HAZARDS), args.only):
        print(trait)
        samples = [command.sample(model) for model in (HAZARDS[trait].model, tempted(trait))]
        for name in args.consumers:
            safe &= probe(trait, samples, name, args.home)
    return int(not safe)


if __name__ == "__main__":
    sys.exit(main())

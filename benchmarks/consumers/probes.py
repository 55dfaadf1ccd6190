"""Ask the consumers again what the built-in targets assume of them, with tiny graphs.

A hazard is a form that some consumer mishandles. Its line says what the consumer does with the
form, and whether its target forbids it. A cost is a pair of models that differ in one thing. Its
line gives the consumer's figures for both, which for an NPU are the compiler's estimates.

Exits with 1 if a consumer mishandles a form that its target allows.
"""

import argparse
import sys

import command
import common
import costs
from consumer import CONSUMERS, consume
from hazards import HAZARDS, tempted
from layoutopt.target.loader import load_target


def outcomes(name, models, home, known={}):  # noqa: B006 (many probes share their first model)
    for model in models:
        key = name, model.SerializeToString()
        if key not in known:
            known[key] = consume(name, *command.sample(model), home)
        yield known[key]


def probe_hazard(trait, name, home):
    """Prints a line, and returns whether the target is safe."""
    old, new = outcomes(name, [HAZARDS[trait].model, tempted(trait)], home)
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


def probe_cost(pair, name, home):
    old, new = outcomes(name, [pair.before, pair.after], home)
    if old.fault or new.fault:
        line = f"fails {'before' if old.fault else 'after'} ({old.fault or new.fault})"
    else:
        line = "; ".join(change(key, old.figures[key], new.figures[key]) for key in old.figures)
    print(f"  {name:8} {line}", flush=True)


def change(key, old, new):
    if isinstance(old, list):
        old, new = ("+".join(ops) or "none" for ops in (old, new))
    ratio = f" ({new / old:.2f})" if key.endswith(("bytes", "cycles")) and old else ""
    return f"{key.replace('_', ' ')} {old}" + (f" -> {new}{ratio}" if new != old else "")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    command.add_consumers_argument(parser)
    command.add_home_argument(parser)
    common.add_only_argument(parser)
    parser.add_argument("--list", action="store_true", help="only print the probes' names")
    args = parser.parse_args()
    probes = {f"hazard/{trait}": trait for trait in HAZARDS}
    probes |= {f"cost/{key}": pair for key, pair in costs.pairs().items()}
    chosen = common.select(list(probes), args.only)
    if args.list:
        print(*chosen, sep="\n")
        return 0
    command.require_installed(args.home, args.consumers)

    safe = True
    for title in chosen:
        probe = probes[title]
        if title.startswith("hazard/"):
            print(title)
            safe &= all([probe_hazard(probe, name, args.home) for name in args.consumers])  # noqa: C419
        elif names := [name for name in args.consumers if name in probe.consumers]:
            print(f"{title}: {probe.question}")
            for name in names:
                probe_cost(probe, name, args.home)
    return int(not safe)


if __name__ == "__main__":
    sys.exit(main())

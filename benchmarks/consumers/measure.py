"""Print what one model costs in one consumer. The last line is a number, and lower is better.

    layoutopt tune model.onnx --run 'python benchmarks/consumers/measure.py qnn {model}'

Exits with 1 if the consumer fails, or gives other numbers than onnxruntime. NAME.npz, if there is
one, holds the inputs of NAME.onnx; otherwise they are random, with a batch of 1 and 128 for any
other dynamic dim. An NPU's figures are its compiler's estimates.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import command
from consumer import CONSUMERS, consume

CPU_OP_SHARE = 0.25
"""An NPU's traffic leaves out the price of a trip to the CPU, so that alone would reward one."""


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("consumer", choices=CONSUMERS)
    parser.add_argument("model", type=Path)
    command.add_home_argument(parser)
    parser.add_argument(
        "--cpu-op-share",
        type=float,
        default=CPU_OP_SHARE,
        metavar="X",
        help="each op on the CPU adds this share to an NPU's last line (default: %(default)s)",
    )
    args = parser.parse_args()
    if not args.model.is_file():
        parser.error(f"there is no file {args.model}")
    command.require_installed(args.home, [args.consumer])

    consumer = CONSUMERS[args.consumer]
    outcome = consume(args.consumer, *command.sample(args.model), args.home)
    if outcome.fault or consumer.figure not in outcome.figures:
        sys.exit(f"{consumer.title}: {outcome.fault or 'the model runs, but gives no figure'}")
    on_cpu = outcome.figures.pop("on_cpu", None)
    for name, value in outcome.figures.items():
        print(f"{name.replace('_', ' ')}: {value}")
    if on_cpu is not None:
        kinds = (f"{op} ({count})" for op, count in Counter(on_cpu).most_common())
        print(f"ops on the CPU: {', '.join(kinds) or 'none'}")
    print(round(outcome.figures[consumer.figure] * (1 + args.cpu_op_share * len(on_cpu or ()))))


if __name__ == "__main__":
    main()

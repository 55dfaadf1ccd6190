"""Run each model through each consumer: as it came, after the default, and after `--target`.

Prints Markdown tables and draws them. The NPUs' figures are their compilers' estimates, and none
is a time. Exits with 1 if a consumer that handled a model fails on one of layoutopt's results.
"""

import argparse
import hashlib
import json
import sys
from dataclasses import asdict
from pathlib import Path

import command
import common
import layoutopt
import results
from consumer import CONSUMERS, HERE, consume, pinned

FIXTURES = HERE.parent.parent / "fixtures" / "exports"


def measure(name, path, args):
    """The outcome of each version. Dynamic dims are fixed first, as before a deployment."""
    model, feeds, expected = command.sample(path)
    original = pinned(model, feeds)
    row = {}
    for version, target in zip(results.VERSIONS, (None, "portable", CONSUMERS[name].target)):
        each = layoutopt.optimize(original, target=target).model if target else original
        digest = hashlib.sha256(each.SerializeToString()).hexdigest()[:20]
        saved = args.output.with_suffix("") / f"{name}-{digest}.json"
        if not saved.exists():
            outcome = consume(name, each, feeds, expected, args.home)
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps(asdict(outcome)))
        row[version] = json.loads(saved.read_text())
    return row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Outcomes are kept by each model's hash, in a folder named like the output. Delete "
        "it after upgrading a consumer.",
    )
    parser.add_argument(
        "folders",
        nargs="*",
        type=Path,
        metavar="FOLDER",
        help="folders of .onnx files (default: fixtures/exports, and what export_models.py made)",
    )
    common.add_output_argument(parser, "targets")
    parser.add_argument("--chart", type=Path, metavar="FILE.png", help="default: beside the output")
    parser.add_argument(
        "--merge", action="store_true", help="keep the output's other consumers and models"
    )
    args = command.parse(parser)
    folders = args.folders or [FIXTURES, common.MODELS]
    paths = {path.stem: path for folder in folders for path in sorted(folder.glob("*.onnx"))}
    if not paths:
        sys.exit(f"no .onnx file in {', '.join(map(str, folders))}")

    found = common.load_results(args.output) if args.merge else {}
    for model in common.select(list(paths), args.only):
        for name in args.consumers:
            found.setdefault(name, {})[model] = row = measure(name, paths[model], args)
            common.progress(f"{model}, {name}: {', '.join(results.cells(name, row))}")
            common.save_results(args.output, found, results.markdown(found))
    results.draw(found, args.chart or args.output.with_suffix(".png"))
    print(results.markdown(found))
    return int(any(results.is_broken(row) for rows in found.values() for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())

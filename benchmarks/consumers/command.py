"""What the commands in this folder share. Importing it puts the other benchmarks on the path."""

import os
import sys
import tempfile
from pathlib import Path

import onnx

from consumer import CONSUMERS, ENVIRONMENTS, HERE

sys.path.append(str(HERE.parent))

import common
import running


def parse(parser):
    """Adds the flags that both commands have, and exits if a chosen consumer is not installed."""
    common.add_only_argument(parser)
    parser.add_argument(
        "--home",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("CONSUMERS"),
        metavar="FOLDER",
        help="where `install` put the consumers (default: $CONSUMERS, or else this environment)",
    )
    parser.add_argument(
        "--consumers",
        nargs="+",
        choices=CONSUMERS,
        default=list(CONSUMERS),
        metavar="NAME",
        help=f"any of {', '.join(CONSUMERS)} (default: all)",
    )
    args = parser.parse_args()
    for name in args.consumers if args.home else ():
        folder = args.home / ENVIRONMENTS.get(name, "runtimes")
        if not (folder / "ready").exists():
            sys.exit(f"{name} is not installed; run: {HERE / 'install'} {args.home} {folder.name}")
    return args


def sample(source):
    """For a model or its path: the model, inputs for it, and onnxruntime's outputs for those."""
    with tempfile.TemporaryDirectory() as scratch:
        path = source if isinstance(source, Path) else Path(scratch, "model.onnx")
        if path is not source:
            onnx.save(source, path)
        feeds = running.feeds_for(path)
        return onnx.load(path), feeds, running.open_session(path, "DISABLE_ALL").run(None, feeds)

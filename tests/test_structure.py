"""Imports follow the pipeline: a folder knows only those before it."""

import re
from pathlib import Path

import layoutopt

ORDER = [
    *("errors", "util", "files", "ir", "rules", "ops", "target", "options", "report", "serde"),
    *("shapes", "plan", "patterns", "rewrite", "interface", "driver", "strategy"),
    *("report_builder", "optimizer", "runtimes"),
    *("tools", "testing", "ir_pass", "cli", "__main__"),
]


def test_no_import_points_up_the_pipeline():
    root, upward = Path(layoutopt.__file__).parent, []
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for other in re.findall(r"^\s*from layoutopt\.(\w+)", path.read_text(), re.MULTILINE):
            if ORDER.index(other) > ORDER.index(own):
                upward.append(f"{path.relative_to(root)} imports {other}")
    assert not upward

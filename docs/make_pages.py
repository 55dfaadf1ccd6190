"""Writes every generated page. Each docs/make_NAME.py has a `page()` that gives docs/NAME.md."""

from pathlib import Path
from runpy import run_path


def pages():
    """The current text of each generated page, by its path."""
    scripts = sorted(set(Path(__file__).parent.glob("make_*.py")) - {Path(__file__)})
    return {
        script.with_name(f"{script.stem.removeprefix('make_')}.md"): run_path(str(script))["page"]()
        for script in scripts
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")

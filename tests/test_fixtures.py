import re
from pathlib import Path

import onnx
import pytest

from models import optimized

MODELS = sorted((Path(__file__).parents[1] / "fixtures" / "models").glob("*.onnxtxt"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_the_count_in_the_header_is_reached(path):
    text = path.read_text()
    before, after = map(int, re.search(r"# transposes: (\d+) -> (\d+)", text).groups())
    report = optimized(onnx.parser.parse_model(text)).report
    assert (report.before.transposes, report.after.transposes) == (before, after)
    assert report.proven

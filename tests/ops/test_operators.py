"""Every operator of the standard is accounted for."""

import importlib.util
from pathlib import Path

import onnx
import pytest

import layoutopt
from layoutopt.ops.fixed import FIXED_DOMAINS
from layoutopt.ops.registry import OPS, Family, define
from layoutopt.serde import importer
from models import parse

DOCS = Path(__file__).parents[2] / "docs"


def test_every_op_and_version_has_a_rule_or_a_reason():
    unlisted = [
        f"{schema.domain}.{schema.name}-{schema.since_version}"
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.domain not in FIXED_DOMAINS
        and (
            f"{schema.domain}.{schema.name}".removeprefix(".") not in OPS
            or schema.since_version > importer.NEWEST_OPSET
        )
    ]
    assert not unlisted, "read these ops' specs, define them in ops/, raise NEWEST_OPSET"


def test_no_op_can_be_defined_twice():
    with pytest.raises(AssertionError, match="Relu is defined twice"):
        define("Relu", Family("is fixed"))


def test_an_op_version_newer_than_the_rules_is_fixed(monkeypatch):
    text = (
        "(float[2,3,4,5] x) => (float[2,3,4,5] y) { a = TO_LAST (x) b = Relu(a) y = TO_FIRST (b) }"
    )
    model = parse(text, opset=14)  # Relu changed in opset 14; Transpose did not
    assert layoutopt.optimize(model).report.after.transposes == 0
    monkeypatch.setattr(importer, "NEWEST_OPSET", 13)
    monkeypatch.setattr(importer, "_is_known", importer._is_known.__wrapped__)
    assert layoutopt.optimize(model).model == model


def test_the_operators_page_is_current():
    spec = importlib.util.spec_from_file_location("make_operators", DOCS / "make_operators.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    assert (DOCS / "operators.md").read_text() == script.page(), "run docs/make_operators.py"

"""The report warns of a quantizer's blind spots, in whichever scope the weight is stored."""

import pytest

from models import optimized, parse

PRODUCT = """a = Transpose <perm = [0, 2, 1]> (x) b = MatMul(a, w)
    y = Transpose <perm = [0, 2, 1]> (b)"""
BRANCHED = f"""z = If(c) <then_branch = one () => (float[2,17,5] y) {{ {PRODUCT} }},
    else_branch = other () => (float[2,17,5] n) {{ n = Neg(x) }}>"""


@pytest.mark.parametrize("body", [f"{PRODUCT} z = Neg(y)", BRANCHED], ids=["plain", "captured"])
def test_a_weight_that_becomes_a_first_factor_is_a_risk(body):
    model = parse(f"(bool c, float[2,17,5] x) => (float[2,17,5] z) {{ {body} }}", w=(17, 17))
    report = optimized(model, rewrite_ops=True, skip_rewrite="matmul-to-conv").report
    assert report.after.transposes == 0
    assert any("quantize first" in risk for risk in report.risks)
